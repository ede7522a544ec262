//! Where a row's weights and its optimiser's state lie among its words.

use std::slice;

use bytemuck::{cast_slice, cast_slice_mut};

use super::precision::Precision;
use crate::embedding::versions::{Row, RowMut};

/// The weights come first. A state of one float is the row's extra word, and any other follows the weights. If rows
/// are evicted by frequency, the last word is the row's count.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Format {
    pub(crate) dim: usize,
    pub(crate) precision: Precision,
    /// The words of the weights, of the state, and of the row without its extra word.
    pub(crate) weights: usize,
    pub(crate) state: usize,
    pub(crate) words: usize,
    pub(crate) has_count: bool,
}

impl Format {
    #[inline(always)]
    pub(crate) fn new(dim: usize, precision: Precision, state: usize, has_count: bool) -> Self {
        let weights = precision.words(dim);
        let words = weights + if state == 1 { 0 } else { state } + usize::from(has_count);
        Self {
            dim,
            precision,
            weights,
            state,
            words,
            has_count,
        }
    }

    #[inline(always)]
    pub(crate) fn count(&self, words: &[u32]) -> Option<u32> {
        words.last().copied().filter(|_| self.has_count)
    }

    #[inline(always)]
    pub(crate) fn count_mut<'a>(&self, words: &'a mut [u32]) -> Option<&'a mut u32> {
        words.last_mut().filter(|_| self.has_count)
    }

    /// The bytes of the weights, without the half word that may pad them.
    #[cfg(feature = "checkpoint")]
    pub(crate) fn weight_bytes(&self) -> usize {
        self.precision.bytes(self.dim).0
    }

    #[inline(always)]
    pub(crate) fn split<'a>(&self, Row { words, extra }: Row<'a>) -> (&'a [u32], &'a [f32]) {
        let (weights, rest) = words.split_at(self.weights);
        (
            weights,
            cast_slice(if self.state == 1 {
                slice::from_ref(extra)
            } else {
                &rest[..self.state]
            }),
        )
    }

    #[inline(always)]
    pub(crate) fn split_mut<'a>(
        &self,
        RowMut { words, extra }: RowMut<'a>,
    ) -> (&'a mut [u32], &'a mut [f32]) {
        let (weights, rest) = words.split_at_mut(self.weights);
        (
            weights,
            cast_slice_mut(if self.state == 1 {
                slice::from_mut(extra)
            } else {
                &mut rest[..self.state]
            }),
        )
    }
}
