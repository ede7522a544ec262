//! Where a row's weights and its optimiser's state lie among a slot's words.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::precision::Precision;
use crate::embedding::versions::HEADER_WORDS;

/// The words of a 256-bit vector.
const VECTOR: usize = 8;

#[derive(Clone)]
pub(crate) struct Format {
    pub(crate) dim: usize,
    pub(crate) precision: Precision,
    pub(crate) weights: Range<usize>,
    pub(crate) state: Range<usize>,
    pub(crate) words: usize,
}

impl Format {
    /// Weights that are whole vectors are aligned. A `state` of few words goes in the gap that this
    /// leaves after the header, and any other after the weights, where readers do not load it.
    #[inline(always)]
    pub(crate) fn new(dim: usize, precision: Precision, state: usize) -> Self {
        let weights = precision.words(dim);
        let alignment = if weights.is_multiple_of(VECTOR) {
            VECTOR
        } else {
            1
        };
        let align =
            |words: usize| (HEADER_WORDS + words).next_multiple_of(alignment) - HEADER_WORDS;
        let weights = align(0)..align(0) + weights;
        let start = if state <= weights.start {
            0
        } else {
            weights.end
        };
        let words = align(weights.end.max(start + state));
        let state = start..start + state;
        Self {
            dim,
            precision,
            weights,
            state,
            words,
        }
    }

    #[inline(always)]
    pub(super) fn state_len(&self) -> usize {
        self.state.end - self.state.start
    }

    /// Where the weights lie among a slot's bytes, without the half word that may pad them.
    #[cfg(feature = "checkpoint")]
    pub(crate) fn weight_bytes(&self) -> Range<usize> {
        let width = if self.precision == Precision::F32 {
            4
        } else {
            2
        };
        4 * self.weights.start..4 * self.weights.start + width * self.dim
    }

    #[cfg(feature = "checkpoint")]
    pub(crate) fn state_bytes(&self) -> Range<usize> {
        4 * self.state.start..4 * self.state.end
    }

    #[inline(always)]
    pub(crate) fn split<'a>(&self, row: &'a [u32]) -> (&'a [u32], &'a [f32]) {
        (
            &row[self.weights.clone()],
            cast_slice(&row[self.state.clone()]),
        )
    }

    #[inline(always)]
    pub(crate) fn split_mut<'a>(&self, row: &'a mut [u32]) -> (&'a mut [u32], &'a mut [f32]) {
        let parts = row.get_disjoint_mut([self.weights.clone(), self.state.clone()]);
        let [weights, state] = parts.expect("the parts lie apart in the row");
        (weights, cast_slice_mut(state))
    }
}
