//! A few queries are screened against 8-bit rows in integers, which decodes no weight. A row gets its exact score only if its
//! rough one, plus the most that rounding could have cost, reaches the query's floor.

use bytemuck::cast_slice;
use pulp::Simd;

use super::best::WHAT;
use super::scoring::{Queries, prefetch_beyond};
use crate::error::Result;
use crate::rows::room;

/// A query as multiples of a `unit`.
pub(super) struct Rounded {
    multiples: Vec<i16>,
    unit: f32,
    sum: f32,
    /// The most that a rough score errs by, for each unit of the largest weight that a row could have.
    slack: f32,
    /// A row whose weights could be larger than this could make a score overflow.
    largest: f32,
}

impl Rounded {
    pub(super) fn of(query: &[f32]) -> Result<Self> {
        let (values, dim) = (query.iter().copied().map(f64::from), query.len() as f64);
        // No sum of products with codes then overflows.
        let most = (f64::from(i32::MAX) / (255.0 * dim)).min(32_767.0).floor() - 1.0;
        let unit = (values
            .clone()
            .fold(1e-30, |largest, value| value.abs().max(largest))
            / most) as f32;
        let mut multiples = Vec::new();
        room::extend(
            &mut multiples,
            values
                .clone()
                .map(|value| (value / f64::from(unit)).round() as i16),
            WHAT,
        )?;
        let size: f64 = values.clone().map(f64::abs).sum();
        let slack = dim * f64::from(unit) + size * (2.0 * dim + 32.0) * f64::from(f32::EPSILON);
        Ok(Self {
            multiples,
            unit,
            sum: values.sum::<f64>() as f32,
            slack: slack as f32,
            // A rough score meets the row's scale last, so for a query this large it could overflow whatever the row. All rows then pass.
            largest: if size < 1e35 {
                (1e36 / size.max(1.0)) as f32
            } else {
                0.0
            },
        })
    }

    /// Whether the row's exact score could be `floor` or more, or could overflow.
    #[inline(always)]
    fn may_reach(&self, floor: f32, dim: usize, row: &[u32]) -> bool {
        let ends = &row[dim.div_ceil(4)..][..2];
        let (codes, scale, bias) = (
            &cast_slice::<_, u8>(row)[..dim],
            f32::from_bits(ends[0]),
            f32::from_bits(ends[1]),
        );
        let mut product = 0_i32;
        for (&code, &multiple) in codes.iter().zip(&self.multiples[..dim]) {
            product += i32::from(code) * i32::from(multiple);
        }
        // The last term of each covers whatever has underflowed.
        let largest = scale.mul_add(255.0, bias.abs() + 1e-18);
        let rough = (product as f32 * self.unit).mul_add(scale, bias.mul_add(self.sum, 1e-30));
        largest.mul_add(self.slack, rough) >= floor || largest > self.largest
    }
}

/// Ranks 8-bit `rows` by their dot products. `DIM` is their width, or else 0.
#[inline(always)]
pub(super) fn screen_all<S: Simd, const DIM: usize>(
    simd: S,
    rounded: &[Rounded],
    queries: &mut Queries,
    rows: &[&[u32]],
    id: &dyn Fn(usize) -> Option<u64>,
) {
    let dim = if DIM == 0 { queries.dim } else { DIM };
    for (number, query) in rounded.iter().enumerate() {
        let mut floor = queries.best[number].floor;
        for (position, row) in rows.iter().enumerate() {
            let row = &row[..dim.div_ceil(4) + 2];
            prefetch_beyond(row);
            if query.may_reach(floor, dim, row) {
                queries.score_one(simd, number, row, || id(position));
                floor = queries.best[number].floor;
            }
        }
    }
}
