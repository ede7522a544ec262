//! Screens rows against many queries with a matrix product.
//!
//! The matrix product adds in a different order from the exact score, so its scores are only
//! approximate. A row gets its exact score if its approximate score, plus a bound on the rounding
//! error, reaches the query's floor. That bound is the row's length times the query's *slack*.

use pulp::Simd;

use super::best::WHAT;
use super::scoring::{Metric, Queries, prefetch_beyond};
use crate::error::Result;
use crate::rows::room::Floats;
use crate::rows::vector::sum_of_squares;

/// The number of rows in a tile. A tile's sums against part of a panel stay in registers.
const TILE: usize = 6;
/// The number of rows that are decoded at a time. They stay in the cache while every panel is
/// multiplied with them.
const BLOCK: usize = 16 * TILE;
/// The number of queries in a panel. A processor with too few registers for a whole panel takes it
/// in parts.
const PANEL: usize = 64;

/// The queries, rearranged for the matrix product, and a buffer for the rows.
pub(super) struct Screen {
    /// The panels, one after another. A panel has `dim + 2` lines with one float for each query:
    /// first the floors, then the slacks, and then a line for each column of the queries.
    panels: Floats,
    /// One block of rows, decoded to `f32`.
    decoded: Floats,
    /// The largest Euclidean length of any query.
    longest: f32,
}

impl Screen {
    pub(super) fn new(queries: &Queries) -> Result<Self> {
        let (dim, mut panels, mut decoded) = (queries.dim, Floats::default(), Floats::default());
        decoded.resize(BLOCK * dim, WHAT)?;
        let floats = panels.resize(queries.best.len().div_ceil(PANEL) * PANEL * (dim + 2), WHAT)?;
        let mut longest = 0.0_f32;
        for (number, query) in queries.values.chunks_exact(dim).enumerate() {
            let length = query
                .iter()
                .map(|&value| f64::from(value).powi(2))
                .sum::<f64>()
                .sqrt() as f32;
            longest = longest.max(length);
            // Each of the two orders of summation, including the floor as a term, errs by under
            // `dim` units in the last place of the product of the two lengths. The second factor
            // below is less than 1, so the slack is finite whenever any row is screened. That
            // matters because a NaN would hide the other margins of its tile.
            let slack = (length + 1e-18) * ((2 * dim + 32) as f32 * f32::EPSILON);
            let lane = floats[number / PANEL * PANEL * (dim + 2) + number % PANEL..]
                .iter_mut()
                .step_by(PANEL);
            lane.zip([f32::NEG_INFINITY, slack].iter().chain(query))
                .for_each(|(place, &value)| *place = value);
        }
        // Give the unused lanes after the last query an infinite floor, so that no row passes them.
        let (last, used) = (
            floats.len() - PANEL * (dim + 2),
            (queries.best.len() - 1) % PANEL + 1,
        );
        floats[last + used..last + PANEL].fill(f32::INFINITY);
        Ok(Self {
            panels,
            decoded,
            longest,
        })
    }

    /// Screens `rows` against all queries, and gives an exact score to each pair that passes. `id`
    /// maps a position in `rows` to its id.
    #[inline(always)]
    pub(super) fn run<S: Simd>(
        &mut self,
        simd: S,
        queries: &mut Queries,
        rows: &[&[u32]],
        id: &dyn Fn(usize) -> Option<u64>,
    ) {
        let (dim, decoded, panels) = (queries.dim, self.decoded.get_mut(), self.panels.get_mut());
        for (first, block) in (0..).step_by(BLOCK).zip(rows.chunks(BLOCK)) {
            // A row that is too large or too small to screen is scored exactly at once, and its
            // length stays `None`.
            let mut lengths = [None; BLOCK];
            for (position, (row, floats)) in
                block.iter().zip(decoded.chunks_exact_mut(dim)).enumerate()
            {
                prefetch_beyond(&row[..queries.words]);
                queries.precision.load(&row[..queries.words], floats);
                let length = sum_of_squares(simd, floats).sqrt();
                lengths[position] = match queries.metric {
                    Metric::Dot if length * self.longest < 1e36 => Some(length + 1e-18),
                    Metric::Cosine if (1e-15..1e18).contains(&length) => {
                        floats.iter_mut().for_each(|value| *value *= length.recip());
                        Some(1.0)
                    }
                    _ => {
                        floats.fill(0.0);
                        (0..queries.best.len()).for_each(
                            #[inline(always)]
                            |number| queries.score_one(simd, number, row, || id(first + position)),
                        );
                        None
                    }
                };
            }
            for (start, panel) in (0..)
                .step_by(PANEL)
                .zip(panels.chunks_exact_mut(PANEL * (dim + 2)))
            {
                for tile in (0..block.len()).step_by(TILE) {
                    let (floats, mut margins) =
                        (&decoded[tile * dim..][..TILE * dim], [[0.0; PANEL]; TILE]);
                    let lengths: &[_; TILE] = lengths[tile..]
                        .first_chunk()
                        .expect("a block has whole tiles");
                    let passes = match S::REGISTER_COUNT >= 32 && S::F32_LANES >= 4 {
                        true => screen::<S, 4>(simd, panel, floats, lengths, &mut margins),
                        false => screen::<S, 2>(simd, panel, floats, lengths, &mut margins),
                    };
                    for position in (tile..tile + TILE)
                        .filter(|position| passes && lengths[position - tile].is_some())
                    {
                        let passed = margins[position - tile]
                            .iter()
                            .enumerate()
                            .filter(|&(_, &margin)| margin >= 0.0);
                        for (lane, _) in passed {
                            queries.score_one(simd, start + lane, block[position], || {
                                id(first + position)
                            });
                            panel[lane] = queries.best[start + lane].floor;
                        }
                    }
                }
            }
        }
    }
}

/// Computes the *margin* of each of a tile's `rows` for each query of a `panel`: the approximate
/// score, plus the error bound, minus the floor. It handles `VECTORS` SIMD vectors of queries at a
/// time. Returns whether any margin is at least 0.
#[inline(always)]
#[expect(
    clippy::needless_range_loop,
    reason = "constant indices keep the sums in registers"
)]
fn screen<S: Simd, const VECTORS: usize>(
    simd: S,
    panel: &[f32],
    rows: &[f32],
    lengths: &[Option<f32>; TILE],
    margins: &mut [[f32; PANEL]; TILE],
) -> bool {
    let (dim, lines) = (rows.len() / TILE, panel.as_chunks::<PANEL>().0);
    let rows: [&[f32]; TILE] = std::array::from_fn(|row| &rows[row * dim..][..dim]);
    let mut highest = simd.splat_f32s(f32::NEG_INFINITY);
    for part in (0..PANEL / S::F32_LANES).step_by(VECTORS) {
        let (floors, slacks) = (S::as_simd_f32s(&lines[0]).0, S::as_simd_f32s(&lines[1]).0);
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; TILE];
        for row in 0..TILE {
            let length = simd.splat_f32s(lengths[row].unwrap_or(0.0));
            for vector in 0..VECTORS {
                sums[row][vector] = simd.sub_f32s(
                    simd.mul_f32s(length, slacks[part + vector]),
                    floors[part + vector],
                );
            }
        }
        for (column, line) in lines[2..][..dim].iter().enumerate() {
            let line = &S::as_simd_f32s(line).0[part..][..VECTORS];
            for row in 0..TILE {
                let weight = simd.splat_f32s(rows[row][column]);
                for vector in 0..VECTORS {
                    sums[row][vector] =
                        simd.mul_add_e_f32s(weight, line[vector], sums[row][vector]);
                }
            }
        }
        for row in 0..TILE {
            for vector in 0..VECTORS {
                highest = simd.max_f32s(highest, sums[row][vector]);
                S::as_mut_simd_f32s(&mut margins[row]).0[part + vector] = sums[row][vector];
            }
        }
    }
    simd.reduce_max_f32s(highest) >= 0.0
}
