//! Copies and pools rows out of one step of a table.

use ndarray::{Array2, ArrayViewMut2};
use pulp::{Arch, Simd};

use crate::embedding::bags::Bags;
use crate::embedding::row::{ANY, Format, Kernel};
use crate::embedding::table::Table;
use crate::embedding::versions::{Lease, Rings, View};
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
    lease: &'a Lease,
    table: &'a Table,
    unknown: Unknown,
}

impl<'a> Lookup<'a> {
    pub(crate) fn new(lease: &'a Lease, table: &'a Table, unknown: Unknown) -> Result<Self> {
        table.check(lease)?;
        Ok(Self {
            lease,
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
            let format = &self.table.0.format;
            dispatch(
                Arch::new(),
                #[inline(always)]
                || {
                    let mut rings = Rings::default();
                    let mut found = view.get_all(ids, format.weights.end, &mut rings);
                    for (&id, out) in ids.iter().zip(out.chunks_exact_mut(format.dim)) {
                        match (found.next(), self.unknown) {
                            (Some(row), _) => {
                                format.precision.load(&row[format.weights.clone()], out)
                            }
                            (None, Unknown::Zeros) => out.fill(0.0),
                            (None, Unknown::InitialRow) => self.table.initial_row(id, out),
                        }
                    }
                },
            );
        })
    }

    pub(crate) fn pooled_into(self, bags: &Bags<'_>, out: ArrayViewMut2<'_, f32>) -> Result<()> {
        self.fill(out, bags.len(), |view, out| {
            self.table.0.format.dispatch(
                Arch::new(),
                Pooling {
                    lookup: self,
                    view,
                    bags: *bags,
                    out,
                },
            )
        })
    }

    /// Has `work` fill `out`, which must have so many `rows`, as one slice.
    fn fill(
        self,
        mut out: ArrayViewMut2<'_, f32>,
        rows: usize,
        work: impl FnOnce(View<'_>, &mut [f32]),
    ) -> Result<()> {
        self.table.check_shape("output", out.dim(), rows)?;
        let work = |out: &mut [f32]| self.table.0.rows.read(self.lease, |view| work(view, out));
        if let Some(values) = out.as_slice_mut() {
            work(values);
        } else {
            let mut contiguous = self.zeros(rows)?;
            work(contiguous.as_slice_mut().expect("it is contiguous"));
            out.assign(&contiguous);
        }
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
    view: View<'a>,
    bags: Bags<'a>,
    out: &'a mut [f32],
}

impl Kernel for Pooling<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const DIM: usize>(self, simd: S) {
        let Self {
            lookup: Lookup { table, unknown, .. },
            view,
            bags,
            out,
        } = self;
        let Format {
            dim,
            precision,
            weights,
            ..
        } = table.0.format.known::<DIM>();
        let (mut rings, mut initial) = (Rings::default(), Vec::new());
        let mut found = view.get_all(bags.ids, weights.end, &mut rings);
        for (bag, out) in out.chunks_exact_mut(dim).enumerate() {
            let mut registers = [0.0; DIM];
            let sum = if DIM == ANY {
                &mut *out
            } else {
                &mut registers
            };
            sum.fill(0.0);
            for position in bags.positions(bag) {
                match (found.next(), unknown) {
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
