//! The layout of a message: numbers, strings of bytes and slabs, each a whole number of words.
//!
//! Ranks run one program on one kind of machine, so values travel as they lie in memory, and a
//! slab is read where it arrived.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::wire::Word;
use crate::rows::Slab;

/// A message that is being written. Its memory is kept from one exchange to the next.
#[derive(Default)]
pub(super) struct Message {
    /// Only ever grows, so that no word is zeroed twice.
    words: Vec<Word>,
    len: usize,
}

fn words_for<T>(count: usize) -> usize {
    (count * size_of::<T>()).div_ceil(size_of::<Word>())
}

impl Message {
    pub(super) fn clear(&mut self) {
        self.len = 0;
    }

    pub(super) fn words(&self) -> &[Word] {
        &self.words[..self.len]
    }

    /// Appends `count` words, which the caller must fill.
    pub(super) fn push_words(&mut self, count: usize) -> &mut [Word] {
        let start = self.len;
        self.len += count;
        if self.words.len() < self.len {
            self.words.resize(self.len, 0);
        }
        &mut self.words[start..self.len]
    }

    pub(super) fn push_number(&mut self, number: usize) {
        self.push_words(1)[0] = number as Word;
    }

    pub(super) fn push_bytes(&mut self, bytes: &[u8]) {
        self.push_number(bytes.len());
        let words = self.push_words(words_for::<u8>(bytes.len()));
        cast_slice_mut(words)[..bytes.len()].copy_from_slice(bytes);
    }

    /// Appends a slab of `count` copies, and lends its rows and its elements to be filled.
    pub(super) fn push_slab<T: Pod>(
        &mut self,
        count: usize,
        width: usize,
    ) -> (&mut [usize], &mut [T]) {
        self.push_number(count);
        let (rows, elements) = (words_for::<usize>(count), words_for::<T>(count * width));
        let (rows, elements) = self.push_words(rows + elements).split_at_mut(rows);
        (
            &mut cast_slice_mut(rows)[..count],
            &mut cast_slice_mut(elements)[..count * width],
        )
    }
}

/// What is left of a message that is being read.
pub(super) struct MessageReader<'a>(pub(super) &'a [Word]);

impl<'a> MessageReader<'a> {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn take<T: Pod>(&mut self, count: usize) -> &'a [T] {
        let taken;
        (taken, self.0) = self.0.split_at(words_for::<T>(count));
        &cast_slice(taken)[..count]
    }

    pub(super) fn number(&mut self) -> usize {
        self.take::<Word>(1)[0] as usize
    }

    pub(super) fn bytes(&mut self) -> &'a [u8] {
        let len = self.number();
        self.take(len)
    }

    pub(super) fn text(&mut self) -> String {
        String::from_utf8_lossy(self.bytes()).into_owned()
    }

    pub(super) fn slab<T: Pod>(&mut self, width: usize) -> Slab<'a, T> {
        let count = self.number();
        Slab {
            rows: self.take(count),
            elements: self.take(count * width),
            width,
            stride: width,
        }
    }
}
