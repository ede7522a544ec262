//! Copies and pools rows out of one step of a table.

use ndarray::{Array2, ArrayViewMut2};
use pulp::{Arch, Simd, WithSimd};

use crate::embedding::bags::Bags;
use crate::embedding::placement::Placement;
use crate::embedding::row::{ANY, Format, Kernel};
use crate::embedding::state::State;
use crate::embedding::table::Table;
use crate::embedding::versions::{Rings, View};
use crate::error::{Error, Result};
use crate::rows::kernel::dispatch;
use crate::rows::vector::add_scaled;

/// What an id with no row reads as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unknown {
    Zeros,
    InitialRow,
}

#[derive(Clone, Copy)]
pub(crate) struct Lookup<'a> {
    state: &'a State,
    table: &'a Table,
    unknown: Unknown,
}

impl<'a> Lookup<'a> {
    pub(in crate::embedding) fn new(
        state: &'a State,
        table: &'a Table,
        unknown: Unknown,
    ) -> Result<Self> {
        table.check(&state.lease)?;
        Ok(Self {
            state,
            table,
            unknown,
        })
    }

    pub(crate) fn rows(self, ids: &[u64]) -> Result<Array2<f32>> {
        let mut out = self.zeros(ids.len())?;
        self.rows_into(ids, out.view_mut()).map(|()| out)
    }

    pub(crate) fn pooled(self, bags: &Bags<'_>) -> Result<Array2<f32>> {
        let mut out = self.zeros(bags.len())?;
        self.pooled_into(bags, out.view_mut()).map(|()| out)
    }

    pub(crate) fn rows_into(self, ids: &[u64], out: ArrayViewMut2<'_, f32>) -> Result<()> {
        self.fill(out, ids.len(), |view, out| {
            if self.state.placement != Placement::WHOLE {
                return self.on_a_rank(view, ids, |rows| {
                    let mut rows = rows.iter();
                    self.copy(ids, || *rows.next()?, out);
                });
            }
            dispatch(
                Arch::new(),
                #[inline(always)]
                || {
                    let mut rings = Rings::default();
                    let mut found = view.get_all(ids, self.table.0.format.weights.end, &mut rings);
                    self.copy(
                        ids,
                        #[inline(always)]
                        || found.next(),
                        out,
                    );
                },
            );
            Ok(())
        })
    }

    pub(crate) fn pooled_into(self, bags: &Bags<'_>, out: ArrayViewMut2<'_, f32>) -> Result<()> {
        self.fill(out, bags.len(), |view, out| {
            let pooling = Pooling {
                lookup: self,
                bags: *bags,
                out,
            };
            if self.state.placement != Placement::WHOLE {
                return self.on_a_rank(view, bags.ids, |rows| {
                    Arch::new().dispatch(OfRows(pooling, rows))
                });
            }
            self.table
                .0
                .format
                .dispatch(Arch::new(), InView(pooling, view));
            Ok(())
        })
    }

    /// Calls `work` with the row of each of `ids`, from this rank's shards or from those that it has fetched.
    fn on_a_rank(
        self,
        view: View<'_>,
        ids: &[u64],
        work: impl FnOnce(&[Option<&[u32]>]),
    ) -> Result<()> {
        let placement = self.state.placement;
        let (mut ours, mut rows) = (Vec::new(), Vec::new());
        (ours.try_reserve_exact(ids.len()))
            .and_then(|()| rows.try_reserve_exact(ids.len()))
            .map_err(|_| {
                Error::out_of_memory(&format!("a read of table `{}`", self.table.name()))
            })?;
        ours.extend(ids.iter().copied().filter(|&id| placement.holds(id)));
        let mut rings = Rings::default();
        let mut found = view.get_all(&ours, self.table.0.format.weights.end, &mut rings);
        for &id in ids {
            rows.push(match placement.holds(id) {
                true => found.next(),
                false => self.state.fetched(self.table, id)?,
            });
        }
        work(&rows);
        Ok(())
    }

    /// `next` gives the row of each of `ids` in turn.
    #[inline(always)]
    fn copy<'row>(
        self,
        ids: &[u64],
        mut next: impl FnMut() -> Option<&'row [u32]>,
        out: &mut [f32],
    ) {
        let format = &self.table.0.format;
        for (&id, out) in ids.iter().zip(out.chunks_exact_mut(format.dim)) {
            match (next(), self.unknown) {
                (Some(row), _) => format.precision.load(&row[format.weights.clone()], out),
                (None, Unknown::Zeros) => out.fill(0.0),
                (None, Unknown::InitialRow) => self.table.initial_row(id, out),
            }
        }
    }

    /// Has `work` fill `out`, which must have so many `rows`, as one slice.
    fn fill(
        self,
        mut out: ArrayViewMut2<'_, f32>,
        rows: usize,
        work: impl FnOnce(View<'_>, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        self.table.check_shape("output", out.dim(), rows)?;
        let work = |out: &mut [f32]| {
            self.table
                .0
                .rows
                .read(&self.state.lease, |view| work(view, out))
        };
        if let Some(values) = out.as_slice_mut() {
            return work(values);
        }
        let mut contiguous = self.zeros(rows)?;
        work(contiguous.as_slice_mut().expect("it is contiguous"))?;
        out.assign(&contiguous);
        Ok(())
    }

    fn zeros(self, rows: usize) -> Result<Array2<f32>> {
        let (dim, name) = (self.table.dim(), self.table.name());
        let values = (rows.checked_mul(dim)).and_then(|len| bytemuck::try_zeroed_vec(len).ok());
        let values = values
            .ok_or_else(|| Error::out_of_memory(&format!("{rows} rows of table `{name}`")))?;
        Ok(Array2::from_shape_vec((rows, dim), values)?)
    }
}

/// The loop over bags, which is compiled for each instruction set.
struct Pooling<'a> {
    lookup: Lookup<'a>,
    bags: Bags<'a>,
    out: &'a mut [f32],
}

/// Pools rows as it finds them.
struct InView<'a>(Pooling<'a>, View<'a>);

impl Kernel for InView<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const DIM: usize>(self, simd: S) {
        let (Self(pooling, view), mut rings) = (self, Rings::default());
        let words = pooling.lookup.table.0.format.known::<DIM>().weights.end;
        let mut found = view.get_all(pooling.bags.ids, words, &mut rings);
        pooling.run::<S, DIM>(
            simd,
            #[inline(always)]
            || found.next(),
        );
    }
}

/// Pools rows that have been found already.
struct OfRows<'a>(Pooling<'a>, &'a [Option<&'a [u32]>]);

impl WithSimd for OfRows<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let mut rows = self.1.iter();
        self.0.run::<S, ANY>(simd, || *rows.next()?);
    }
}

impl Pooling<'_> {
    /// `next` gives the row of each id in turn.
    #[inline(always)]
    fn run<'row, S: Simd, const DIM: usize>(
        self,
        simd: S,
        mut next: impl FnMut() -> Option<&'row [u32]>,
    ) {
        let Self {
            lookup: Lookup { table, unknown, .. },
            bags,
            out,
        } = self;
        let Format {
            dim,
            precision,
            weights,
            ..
        } = table.0.format.known::<DIM>();
        let mut initial = Vec::new();
        for (bag, out) in out.chunks_exact_mut(dim).enumerate() {
            let mut registers = [0.0; DIM];
            let sum = if DIM == ANY {
                &mut *out
            } else {
                &mut registers
            };
            sum.fill(0.0);
            for position in bags.positions(bag) {
                match (next(), unknown) {
                    (Some(row), _) => {
                        precision.add(simd, bags.weight(position), &row[weights.clone()], sum)
                    }
                    (None, Unknown::Zeros) => {}
                    (None, Unknown::InitialRow) => {
                        initial.resize(dim, 0.0);
                        table.initial_row(bags.ids[position], &mut initial[..dim]);
                        add_scaled(simd, sum, bags.weight(position), &initial);
                    }
                }
            }
            for (out, &sum) in S::as_mut_simd_f32s(&mut out[..DIM])
                .0
                .iter_mut()
                .zip(S::as_simd_f32s(&registers).0)
            {
                *out = sum;
            }
            bags.average(bag, out);
        }
    }
}
