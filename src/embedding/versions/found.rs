//! The rows that a reader has found for a list of ids.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::{ptr, slice};

use super::memory::for_each_line;
use crate::error::Result;
use crate::rows::kernel::prefetch_line;
use crate::rows::room;

/// A pointer to the first word of a row.
#[derive(Clone, Copy)]
struct Address(*const u32);

// SAFETY: an address is followed only through a `Found`, which borrows what it points to.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}

impl Default for Address {
    fn default() -> Self {
        Self(ptr::null())
    }
}

/// The buffers behind a [`Found`]. They are reused from one lookup to the next.
#[derive(Default)]
pub(crate) struct Addresses {
    rows: Vec<Address>,
    missing: Vec<u32>,
}

/// For each id of a lookup, a borrow of the first `words` words of its row. All rows share that
/// length, so this takes half the memory of a list of slices.
pub(crate) struct Found<'a> {
    /// One address for each id. Each points to at least `words` words, which are borrowed for `'a`.
    rows: &'a mut [Address],
    words: usize,
    missing: &'a [u32],
    borrowed: PhantomData<&'a [u32]>,
}

impl<'a> Found<'a> {
    /// Calls `row` for each of `len` positions in turn. A position for which it returns `None` is
    /// listed as missing, and reads as `zeros`. No row may be shorter than `zeros`.
    #[inline(always)]
    pub(crate) fn new(
        memory: &'a mut Addresses,
        len: usize,
        zeros: &'a [u32],
        mut row: impl FnMut(usize) -> Option<&'a [u32]>,
    ) -> Result<Self> {
        let Addresses { rows, missing } = memory;
        room::resize(rows, len, "a lookup's rows")?;
        missing.clear();
        for (position, address) in rows.iter_mut().enumerate() {
            *address = Address(match row(position) {
                Some(row) => row[..zeros.len()].as_ptr(),
                None => room::push(missing, position as u32, "a lookup's rows")
                    .map(|()| zeros.as_ptr())?,
            });
        }
        Ok(Self {
            rows,
            words: zeros.len(),
            missing,
            borrowed: PhantomData,
        })
    }

    /// The positions of the ids that have no row in the map, in order.
    pub(crate) fn missing(&self) -> &'a [u32] {
        self.missing
    }

    /// Makes `row` the row of the id at `position`.
    #[inline(always)]
    pub(crate) fn set(&mut self, position: usize, row: &'a [u32]) {
        self.rows[position] = Address(row[..self.words].as_ptr());
    }

    /// The first `words` words of the row at `position`.
    #[inline(always)]
    pub(crate) fn get(&self, position: usize, words: usize) -> &'a [u32] {
        // SAFETY: each address was taken from a slice of at least `self.words` words that is
        // borrowed for `'a`.
        unsafe { &slice::from_raw_parts(self.rows[position].0, self.words)[..words] }
    }

    /// Prefetches the first `words` words of the row at `position`.
    #[inline(always)]
    pub(crate) fn prefetch(&self, position: usize, words: usize) {
        for_each_line(self.rows[position].0, words, prefetch_line);
    }
}
