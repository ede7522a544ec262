//! Computes a row's exact score. The order of operations is fixed, so the score has the same bits
//! on any instruction set, and whatever other queries are in the call.

use pulp::Simd;

use super::best::Best;
use crate::embedding::row::{Precision, with_precision};
use crate::rows::kernel::{LANES, add_lanes, prefetch_line};

/// How [`top_k`](crate::embedding::StoreSnapshot::top_k) scores a row against a query.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Metric {
    /// Their dot product.
    #[default]
    Dot,
    /// The cosine of their angle, or 0 if either is all zeros.
    Cosine,
}

/// Prefetches the memory 8 KiB past `row`, which holds the rows that the scan will reach soon.
#[inline(always)]
pub(super) fn prefetch_beyond(row: &[u32]) {
    for word in (0..row.len()).step_by(16) {
        prefetch_line(row.as_ptr().wrapping_add(2048 + word));
    }
}

/// Some queries, and their best rows so far.
pub(super) struct Queries {
    pub(super) precision: Precision,
    pub(super) dim: usize,
    /// The number of words that a row's weights take.
    pub(super) words: usize,
    pub(super) metric: Metric,
    /// The queries' values, one query after another. For the cosine, each query has been normalised
    /// to length 1.
    pub(super) values: Vec<f32>,
    pub(super) best: Vec<Best>,
    /// The lowest id whose score is not finite.
    pub(super) not_finite: Option<u64>,
}

/// Returns the exact score of a stored `row` against one `query`.
#[inline(always)]
fn score<S: Simd>(
    simd: S,
    precision: Precision,
    metric: Metric,
    query: &[f32],
    row: &[u32],
) -> f32 {
    /// Adds `a·b` to `sums` lane by lane. It uses explicit SIMD because the compiler would
    /// otherwise see how the lanes are summed later, and use vectors of only two floats.
    #[inline(always)]
    fn add_products<S: Simd>(simd: S, sums: &mut [f32; LANES], a: &[f32; LANES], b: &[f32; LANES]) {
        let (a, b) = (S::as_simd_f32s(a).0, S::as_simd_f32s(b).0);
        for (vector, sum) in S::as_mut_simd_f32s(sums).0.iter_mut().enumerate() {
            *sum = simd.mul_add_f32s(a[vector], b[vector], *sum);
        }
    }
    let ((chunks, tail), decoder) = (query.as_chunks::<LANES>(), precision.decoder(row));
    let (mut products, mut squares) = ([0.0; LANES], [0.0; LANES]);
    for (number, chunk) in chunks.iter().enumerate() {
        let weights = decoder.columns::<LANES>(number * LANES);
        add_products(simd, &mut products, &weights, chunk);
        if metric == Metric::Cosine {
            add_products(simd, &mut squares, &weights, &weights);
        }
    }
    let (mut product, mut square) = (add_lanes(&products), add_lanes(&squares));
    for (column, &value) in (chunks.len() * LANES..).zip(tail) {
        let [weight] = decoder.columns(column);
        (product, square) = (
            weight.mul_add(value, product),
            weight.mul_add(weight, square),
        );
    }
    match metric {
        Metric::Dot => product,
        Metric::Cosine if (1e-30..1e36).contains(&square) => product / square.sqrt(),
        Metric::Cosine => cosine_in_f64(precision, query, row),
    }
}

/// Computes the cosine in `f64`, for a row whose sum of squares is too small or too large for an
/// `f32`.
#[cold]
fn cosine_in_f64(precision: Precision, query: &[f32], row: &[u32]) -> f32 {
    let (decoder, mut product, mut square) = (precision.decoder(row), 0.0, 0.0);
    for (column, &value) in query.iter().enumerate() {
        let [weight] = decoder.columns(column).map(f64::from);
        (product, square) = (
            product + weight * f64::from(value),
            square + weight * weight,
        );
    }
    if square == 0.0 {
        0.0
    } else {
        (product / square.sqrt()) as f32
    }
}

impl Queries {
    /// Scores all `rows` against all queries. `DIM` is the rows' width, or 0 if that is known only
    /// at run time. `id` maps a position in `rows` to its id.
    #[inline(always)]
    pub(super) fn score_all<S: Simd, const DIM: usize>(
        &mut self,
        simd: S,
        rows: &[&[u32]],
        id: &dyn Fn(usize) -> Option<u64>,
    ) {
        let Self {
            values,
            best,
            not_finite,
            ..
        } = self;
        let dim = if DIM == 0 { self.dim } else { DIM };
        macro_rules! by {
            ($metric:expr) => {
                with_precision!(self.precision, |precision| {
                    let words = precision.words(dim);
                    for (query, best) in values.chunks_exact(dim).zip(&mut *best) {
                        for (position, row) in rows.iter().enumerate() {
                            prefetch_beyond(&row[..words]);
                            let score = score(simd, precision, $metric, query, &row[..words]);
                            consider(best, score, || id(position), not_finite);
                        }
                    }
                })
            };
        }
        match self.metric {
            Metric::Dot => by!(Metric::Dot),
            Metric::Cosine => by!(Metric::Cosine),
        }
    }

    /// Scores one `row` against the query at index `number`.
    #[inline(always)]
    pub(super) fn score_one<S: Simd>(
        &mut self,
        simd: S,
        number: usize,
        row: &[u32],
        id: impl FnOnce() -> Option<u64>,
    ) {
        let query = &self.values[number * self.dim..][..self.dim];
        let score = score(simd, self.precision, self.metric, query, &row[..self.words]);
        consider(&mut self.best[number], score, id, &mut self.not_finite);
    }
}

/// Offers a row to `best` if its score reaches the floor, and records its id in `not_finite` if the
/// score overflowed. The id is looked up only in those two cases. It is `None` for a row of a
/// follower's cache that has since been replaced or removed, and such a row is skipped.
#[inline(always)]
fn consider(
    best: &mut Best,
    score: f32,
    id: impl FnOnce() -> Option<u64>,
    not_finite: &mut Option<u64>,
) {
    if (score >= best.floor || !score.is_finite())
        && let Some(id) = id()
        && !best.offer(score, id)
    {
        *not_finite = Some(not_finite.map_or(id, |lowest| lowest.min(id)));
    }
}
