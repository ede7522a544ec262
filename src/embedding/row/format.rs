//! The layout of a row's weights and optimiser state in its 32-bit words.

use std::slice;

use bytemuck::{cast_slice, cast_slice_mut};

use super::precision::Precision;
use crate::embedding::versions::{Row, RowMut};

/// The layout of a table's rows. The weights come first, and the optimiser state follows them. A
/// state of just one float is instead kept in the row's `extra` word, which is stored apart. If
/// rows are evicted by frequency, the last word is the row's frequency count.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Format {
    pub(crate) dim: usize,
    pub(crate) precision: Precision,
    /// The number of words that the weights take.
    pub(crate) weights: usize,
    /// The number of floats of optimiser state.
    pub(crate) state: usize,
    /// The number of words in the whole row, not counting the `extra` word.
    pub(crate) words: usize,
    /// Whether the row ends with a frequency count.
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

    /// The frequency count in a row's `words`, if this format has one.
    #[inline(always)]
    pub(crate) fn count(&self, words: &[u32]) -> Option<u32> {
        words.last().copied().filter(|_| self.has_count)
    }

    #[inline(always)]
    pub(crate) fn count_mut<'a>(&self, words: &'a mut [u32]) -> Option<&'a mut u32> {
        words.last_mut().filter(|_| self.has_count)
    }

    /// The size of the weights in bytes, without the half word that may pad them.
    #[cfg(feature = "checkpoint")]
    pub(crate) fn weight_bytes(&self) -> usize {
        self.precision.bytes(self.dim).0
    }

    /// Splits a row into its stored weights and its optimiser state.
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
