//! Screens 8-bit rows against a few queries in integer arithmetic, without decoding any weight. A
//! row gets its exact score only if its approximate score, plus a bound on the rounding error,
//! reaches the query's floor.

use bytemuck::cast_slice;
use pulp::Simd;

use super::best::WHAT;
use super::scoring::{Queries, prefetch_beyond};
use crate::error::Result;
use crate::rows::room;

/// A query whose values are rounded to integer `multiples` of a `unit`.
pub(super) struct Rounded {
    multiples: Vec<i16>,
    unit: f32,
    /// The sum of the query's values, which a row's bias is multiplied by.
    sum: f32,
    /// A bound on the error of an approximate score, per unit of the largest weight that the row's
    /// scale and bias allow.
    slack: f32,
    /// A row whose weights could be larger than this could make a score overflow.
    largest: f32,
}

impl Rounded {
    pub(super) fn of(query: &[f32]) -> Result<Self> {
        let (values, dim) = (query.iter().copied().map(f64::from), query.len() as f64);
        // Limit the multiples so that their dot product with 8-bit codes cannot overflow an `i32`.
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
            // An approximate score is multiplied by the row's scale last, so a very large query
            // could overflow it for any row. A limit of 0 then gives every row its exact score.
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
        // The tiny constant in each of the next two lines covers any error from underflow.
        let largest = scale.mul_add(255.0, bias.abs() + 1e-18);
        let rough = (product as f32 * self.unit).mul_add(scale, bias.mul_add(self.sum, 1e-30));
        largest.mul_add(self.slack, rough) >= floor || largest > self.largest
    }
}

/// Ranks 8-bit `rows` by their dot products with the queries. `DIM` is the rows' width, or 0 if
/// that is known only at run time. `id` maps a position in `rows` to its id.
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
