//! Copies and pools rows out of one step of a table.

use ndarray::{Array2, ArrayViewMut2};
use pulp::Arch;

use crate::embedding::bags::Bags;
use crate::embedding::table::Table;
use crate::embedding::versions::{Found, Lease};
use crate::error::{Error, Result};
use crate::rows::kernel::{dispatch, zip};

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
        let format = &self.table.0.format;
        self.fill(
            ids,
            ids.len(),
            out,
            #[inline(always)]
            |found, _, out| match (found.next(), self.unknown) {
                ((_, Some(row)), _) => format.precision.zip(out, format.weights(row), |_, w| w),
                ((_, None), Unknown::Zeros) => out.fill(0.0),
                ((id, None), Unknown::InitialRow) => self.table.initial_row(id, out),
            },
        )
    }

    pub(crate) fn pooled_into(self, bags: &Bags<'_>, out: ArrayViewMut2<'_, f32>) -> Result<()> {
        let (format, mut initial) = (&self.table.0.format, Vec::new());
        self.fill(
            bags.ids,
            bags.len(),
            out,
            #[inline(always)]
            |found, bag, out| {
                out.fill(0.0);
                for position in bags.positions(bag) {
                    let weight = bags.weight(position);
                    let add = |sum, value| sum + weight * value;
                    match (found.next(), self.unknown) {
                        ((_, Some(row)), _) => format.precision.zip(out, format.weights(row), add),
                        ((_, None), Unknown::Zeros) => {}
                        ((id, None), Unknown::InitialRow) => {
                            initial.resize(format.dim, 0.0);
                            self.table.initial_row(id, &mut initial);
                            zip(out, &initial, add);
                        }
                    }
                }
                bags.average(bag, out);
            },
        )
    }

    /// Has `fill_row` fill each of the so many `rows` of `out`, from the rows of `ids`.
    fn fill(
        self,
        ids: &[u64],
        rows: usize,
        mut out: ArrayViewMut2<'_, f32>,
        mut fill_row: impl FnMut(&mut Found<'_>, usize, &mut [f32]),
    ) -> Result<()> {
        self.table.check_shape("output", out.dim(), rows)?;
        let (format, mut contiguous) = (&self.table.0.format, None);
        let values = match out.as_slice_mut() {
            Some(values) => values,
            None => {
                (contiguous.insert(self.zeros(rows)?).as_slice_mut()).expect("it is contiguous")
            }
        };
        self.table.0.rows.read(self.lease, |view| {
            dispatch(
                Arch::new(),
                #[inline(always)]
                || {
                    let mut found = view.get_all(ids, format.words_to_read());
                    for (number, row) in values.chunks_exact_mut(format.dim).enumerate() {
                        fill_row(&mut found, number, row);
                    }
                },
            );
        });
        if let Some(contiguous) = contiguous {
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
