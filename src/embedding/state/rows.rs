//! One table's rows at one step, wherever they are: in a multi-version map, or in the immutable
//! files of a follower's cache.

use std::any::Any;
use std::panic::RefUnwindSafe;

use crate::embedding::versions::{Addresses, Found, Heads, View};
use crate::error::Result;

/// A callback that is given ids, one at a time.
pub(crate) type Visitor<'a> = &'a mut dyn FnMut(u64) -> Result<()>;

/// A callback that is given a batch of rows, and a function from a position in the batch to that
/// row's id. The function returns `None` for a row that has been replaced, which the callback must
/// skip.
pub(crate) type Scanner<'a> =
    &'a mut dyn FnMut(&[&[u32]], &dyn Fn(usize) -> Option<u64>) -> Result<()>;

/// A scan passes on about this many rows at a time.
pub(crate) const SCANNED: usize = if cfg!(fuzzing) { 3 } else { 960 };

/// Rows that never change. A method with no description here does the same as the one of that name
/// on [`Rows`].
pub(crate) trait FixedRows: Any + Send + Sync + RefUnwindSafe {
    fn find<'a>(&'a self, ids: &[u64], memory: &'a mut Addresses) -> Result<Found<'a>>;
    fn prefetch_entries(&self, ids: &[u64]);
    fn prefetch_rows(&self, ids: &[u64]);
    fn contains(&self, id: u64) -> bool;
    fn for_each_id(&self, visit: Visitor<'_>) -> Result<()>;
    fn scan(&self, visit: Scanner<'_>) -> Result<()>;
    /// Visits each id whose row may differ from its row in `older`. An id may be visited more than
    /// once.
    fn for_each_difference(&self, older: &dyn FixedRows, visit: Visitor<'_>) -> Result<()>;
}

/// Read access to one table's rows at one step.
#[derive(Clone, Copy)]
pub(crate) enum Rows<'a> {
    Versioned(View<'a>),
    Fixed(&'a dyn FixedRows),
}

impl<'a> Rows<'a> {
    /// Finds the rows of the ids in `heads`, and gives access to at least the first `words` words
    /// of each.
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

    /// Prefetches the index entries of a few `ids`.
    #[inline(always)]
    pub(crate) fn prefetch_entries(self, ids: &[u64]) {
        match self {
            Self::Versioned(view) => view.prefetch_entries(ids),
            Self::Fixed(rows) => rows.prefetch_entries(ids),
        }
    }

    /// Prefetches the rows of a few `ids`.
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
