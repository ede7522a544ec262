//! A row's exact score. It is one fixed order of operations, so it has the same bits on any instruction set, and beside any other queries.

use super::best::Best;
use crate::embedding::row::{Precision, with_precision};
use crate::rows::kernel::{LANES, add_lanes, prefetch};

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

/// How many rows ahead are prefetched.
pub(super) const LOOKAHEAD: usize = 24;

/// Some queries, and their best rows so far.
pub(super) struct Queries {
    pub(super) precision: Precision,
    pub(super) dim: usize,
    /// The words of a row's weights.
    pub(super) words: usize,
    pub(super) metric: Metric,
    /// One after another. For the cosine they have a length of 1.
    pub(super) values: Vec<f32>,
    pub(super) best: Vec<Best>,
    /// The lowest id whose score is not finite.
    pub(super) not_finite: Option<u64>,
}

#[inline(always)]
fn score(precision: Precision, metric: Metric, query: &[f32], row: &[u32]) -> f32 {
    let ((chunks, tail), decoder) = (query.as_chunks::<LANES>(), precision.decoder(row));
    let (mut products, mut squares) = ([0.0; LANES], [0.0; LANES]);
    for (number, chunk) in chunks.iter().enumerate() {
        let weights = decoder.columns::<LANES>(number * LANES);
        for lane in 0..LANES {
            products[lane] = weights[lane].mul_add(chunk[lane], products[lane]);
            if metric == Metric::Cosine {
                squares[lane] = weights[lane].mul_add(weights[lane], squares[lane]);
            }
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

/// For a row whose squares are too small or too large for an `f32`.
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
    /// Scores all `rows` against all queries.
    #[inline(always)]
    pub(super) fn score_all(&mut self, rows: &[&[u32]], id: &dyn Fn(usize) -> Option<u64>) {
        let Self {
            dim,
            words,
            values,
            best,
            not_finite,
            ..
        } = self;
        macro_rules! by {
            ($metric:expr) => {
                with_precision!(self.precision, |precision| {
                    for (number, (query, best)) in
                        values.chunks_exact(*dim).zip(&mut *best).enumerate()
                    {
                        rows.iter()
                            .take(LOOKAHEAD)
                            .for_each(|row| prefetch(&row[..*words]));
                        for (position, row) in rows.iter().enumerate() {
                            if let Some(later) =
                                rows.get(position + LOOKAHEAD).filter(|_| number == 0)
                            {
                                prefetch(&later[..*words]);
                            }
                            let score = score(precision, $metric, query, &row[..*words]);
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

    /// Scores one `row` against the query of this `number`.
    #[inline(always)]
    pub(super) fn score_one(
        &mut self,
        number: usize,
        row: &[u32],
        id: impl FnOnce() -> Option<u64>,
    ) {
        let query = &self.values[number * self.dim..][..self.dim];
        let score = score(self.precision, self.metric, query, &row[..self.words]);
        consider(&mut self.best[number], score, id, &mut self.not_finite);
    }
}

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
