//! A log of the ids that a table's recent steps removed, which a delta save has to list.
//!
//! Each published state has its own view of the log, so a save reads it with no synchronisation.
//! The log is two immutable linked lists, each with its newest step first. When the newer list is
//! full, the older one is dropped, the newer takes its place, and an empty one is started.

use std::mem;
use std::sync::Arc;

use crate::embedding::versions::Step;
use crate::error::{Error, Result};

/// A list is full when its size in 64-bit words reaches a quarter of the table's number of ids, or
/// this number if that is more.
const LEAST_WORDS: usize = if cfg!(fuzzing) { 16 } else { 1 << 14 };

/// The overhead of one entry, in 64-bit words.
const ENTRY_WORDS: usize = 8;

#[derive(Clone, Default)]
pub(crate) struct Removals {
    newer: List,
    older: List,
    /// The newest step whose entry has been dropped.
    forgotten: Step,
}

#[derive(Clone, Default)]
struct List {
    newest: Option<Arc<Entry>>,
    /// The size of the list's entries, in 64-bit words.
    words: usize,
}

/// The ids that one step removed.
struct Entry {
    step: Step,
    #[cfg_attr(not(feature = "checkpoint"), expect(dead_code))]
    ids: Box<[u64]>,
    earlier: Option<Arc<Entry>>,
}

impl Removals {
    /// Records the ids that `step` removed from the table's rows and from its waiting ids. `len` is
    /// the number of rows and waiting ids that the table has.
    pub(in crate::embedding) fn record(
        &mut self,
        step: Step,
        removed: [&[u64]; 2],
        len: usize,
    ) -> Result<()> {
        let (mut ids, count) = (Vec::new(), removed[0].len() + removed[1].len());
        if count == 0 {
            return Ok(());
        }
        ids.try_reserve_exact(count)
            .map_err(|_| Error::out_of_memory("a table's log of removed ids"))?;
        ids.extend(removed.into_iter().flatten());
        if self.newer.words >= LEAST_WORDS.max(len / 4) {
            let dropped = mem::replace(&mut self.older, mem::take(&mut self.newer));
            self.forgotten = dropped.newest.map_or(self.forgotten, |entry| entry.step);
        }
        self.newer.words += ENTRY_WORDS + ids.len();
        let (ids, earlier) = (ids.into(), self.newer.newest.take());
        self.newer.newest = Some(Arc::new(Entry { step, ids, earlier }));
        Ok(())
    }

    /// A log that reaches back only to `step`, so that no delta can be based on an earlier save.
    pub(in crate::embedding) fn starting_at(step: Step) -> Self {
        Self {
            forgotten: step,
            ..Self::default()
        }
    }

    /// The ids that the steps after `step` removed, possibly with repeats. Returns `None` if the
    /// log no longer reaches back that far.
    #[cfg(feature = "checkpoint")]
    pub(in crate::embedding) fn since(&self, step: Step) -> Option<impl Iterator<Item = u64>> {
        let entries = [&self.newer, &self.older].into_iter().flat_map(|list| {
            std::iter::successors(list.newest.as_deref(), |entry| entry.earlier.as_deref())
        });
        let recent = entries.take_while(move |entry| entry.step > step);
        (self.forgotten <= step).then(|| recent.flat_map(|entry| entry.ids.iter().copied()))
    }

    /// The earliest step for which [`since`](Self::since) has an answer.
    #[cfg(feature = "checkpoint")]
    pub(in crate::embedding) fn reach(&self) -> Step {
        self.forgotten
    }

    pub(in crate::embedding) fn bytes(&self) -> usize {
        size_of::<u64>() * (self.newer.words + self.older.words)
    }
}

/// Drops the earlier entries in a loop, because recursing over a long list would overflow the
/// stack.
impl Drop for Entry {
    fn drop(&mut self) {
        let mut earlier = self.earlier.take();
        while let Some(mut entry) = earlier.and_then(Arc::into_inner) {
            earlier = entry.earlier.take();
        }
    }
}
