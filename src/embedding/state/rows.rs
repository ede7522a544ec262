//! One table's rows at one step, wherever they are: in a map of versions, or in files that never change.

use std::any::Any;
use std::panic::RefUnwindSafe;

use crate::embedding::versions::{Addresses, Found, Heads, View};
use crate::error::Result;

/// Gets ids, one at a time.
pub(crate) type Visitor<'a> = &'a mut dyn FnMut(u64) -> Result<()>;

/// Gets some rows, and a function from a position among them to an id. That gives nothing for a row that has been replaced.
pub(crate) type Scanner<'a> =
    &'a mut dyn FnMut(&[&[u32]], &dyn Fn(usize) -> Option<u64>) -> Result<()>;

/// A scan passes on about this many rows at a time.
pub(crate) const SCANNED: usize = if cfg!(fuzzing) { 3 } else { 960 };

/// Rows that never change. Each method is described at its namesake in [`Rows`].
pub(crate) trait FixedRows: Any + Send + Sync + RefUnwindSafe {
    fn find<'a>(&'a self, ids: &[u64], memory: &'a mut Addresses) -> Result<Found<'a>>;
    fn prefetch_entries(&self, ids: &[u64]);
    fn prefetch_rows(&self, ids: &[u64]);
    fn contains(&self, id: u64) -> bool;
    fn for_each_id(&self, visit: Visitor<'_>) -> Result<()>;
    fn scan(&self, visit: Scanner<'_>) -> Result<()>;
    /// Visits each id whose row may not be as it is in `older`, and some perhaps twice.
    fn for_each_difference(&self, older: &dyn FixedRows, visit: Visitor<'_>) -> Result<()>;
}

#[derive(Clone, Copy)]
pub(crate) enum Rows<'a> {
    Versioned(View<'a>),
    Fixed(&'a dyn FixedRows),
}

impl<'a> Rows<'a> {
    /// Finds at least the first so many `words` of the rows of the ids in `heads`.
    #[inline(always)]
    pub(crate) fn find<'b>(
        self,
        heads: &mut Heads,
        words: usize,
        memory: &'b mut Addresses,
    ) -> Result<Found<'b>>
    where
        'a: 'b,
    {
        match self {
            Self::Versioned(view) => view.find(heads, words, memory),
            Self::Fixed(rows) => rows.find(heads.ids(), memory),
        }
    }

    /// Starts loading the index's entries of a few `ids`.
    #[inline(always)]
    pub(crate) fn prefetch_entries(self, ids: &[u64]) {
        match self {
            Self::Versioned(view) => view.prefetch_entries(ids),
            Self::Fixed(rows) => rows.prefetch_entries(ids),
        }
    }

    /// Starts loading their rows.
    #[inline(always)]
    pub(crate) fn prefetch_rows(self, ids: &[u64]) {
        match self {
            Self::Versioned(view) => view.prefetch_rows(ids),
            Self::Fixed(rows) => rows.prefetch_rows(ids),
        }
    }

    pub(crate) fn contains(self, id: u64) -> bool {
        match self {
            Self::Versioned(view) => view.get(id).is_some(),
            Self::Fixed(rows) => rows.contains(id),
        }
    }

    /// Visits the ids that have rows, in no meaningful order.
    pub(crate) fn for_each_id(self, mut visit: impl FnMut(u64) -> Result<()>) -> Result<()> {
        match self {
            Self::Versioned(view) => view.for_each_id(visit),
            Self::Fixed(rows) => rows.for_each_id(&mut visit),
        }
    }

    /// Visits all rows, in the order of their memory.
    pub(crate) fn scan(self, visit: Scanner<'_>) -> Result<()> {
        match self {
            Self::Versioned(view) => view.scan(SCANNED, |rows, id| {
                visit(rows, &|position| Some(id(position)))
            }),
            Self::Fixed(rows) => rows.scan(visit),
        }
    }
}
