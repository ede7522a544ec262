//! Many queries are scored as a product of matrices, which adds in another order than the exact score does. So that product only
//! *screens* the rows: a row gets its exact score if its rough one, plus the most that rounding could have cost, reaches the query's floor.

use pulp::Simd;

use super::best::WHAT;
use super::scoring::{Metric, Queries, prefetch_beyond};
use crate::error::Result;
use crate::rows::room::Floats;
use crate::rows::vector::sum_of_squares;

/// So many rows share the registers with one panel of queries.
const TILE: usize = 6;
/// So many rows are decoded at a time, and stay in the cache while all panels pass them.
const BLOCK: usize = 16 * TILE;
/// A panel has this many queries, of which a processor with fewer registers takes a part at a time.
const PANEL: usize = 64;

pub(super) struct Screen {
    /// For each panel: a row with each query's floor, one with its slack, and one for each column.
    panels: Floats,
    decoded: Floats,
    /// The length of the longest query.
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
            // Each order of adding, and the floor among the terms, errs by under `dim` units in the last place of the product of the lengths.
            // The second factor is below 1, so the slack is finite if any row is screened. A NaN would hide a tile's other margins.
            let slack = (length + 1e-18) * ((2 * dim + 32) as f32 * f32::EPSILON);
            let lane = floats[number / PANEL * PANEL * (dim + 2) + number % PANEL..]
                .iter_mut()
                .step_by(PANEL);
            lane.zip([f32::NEG_INFINITY, slack].iter().chain(query))
                .for_each(|(place, &value)| *place = value);
        }
        // The lanes after the last query pass no row.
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
            // A row that is not screened has no length.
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

/// Finds by how much each of a tile's `rows` could pass the floor of each query of a `panel`, so many `VECTORS` of queries at a time. Says whether any does.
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
