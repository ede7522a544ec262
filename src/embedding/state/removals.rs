//! The ids that a table's recent steps removed, for a delta to list.
//!
//! Each published state has its own view of the log, so a save reads it with no protocol. The log is two
//! immutable lists, newest step first. When the newer is full, the older is dropped and a new one begins.

use std::mem;
use std::sync::Arc;

use crate::embedding::versions::Step;
use crate::error::{Error, Result};

/// A list is full at a quarter of the table's ids, or at this many words if that is more.
const LEAST_WORDS: usize = if cfg!(fuzzing) { 16 } else { 1 << 14 };

/// What a step's entry takes beside its ids.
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
    words: usize,
}

struct Entry {
    step: Step,
    #[cfg_attr(not(feature = "checkpoint"), expect(dead_code))]
    ids: Box<[u64]>,
    earlier: Option<Arc<Entry>>,
}

impl Removals {
    /// Records what `step` removed from a table of `len` rows and waiting ids.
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

    /// A log that reaches back only to `step`, so that no delta can rest on an earlier save.
    pub(in crate::embedding) fn starting_at(step: Step) -> Self {
        Self {
            forgotten: step,
            ..Self::default()
        }
    }

    /// The ids that the steps after `step` removed, some perhaps twice, unless the log has lost any.
    #[cfg(feature = "checkpoint")]
    pub(in crate::embedding) fn since(&self, step: Step) -> Option<impl Iterator<Item = u64>> {
        let entries = [&self.newer, &self.older].into_iter().flat_map(|list| {
            std::iter::successors(list.newest.as_deref(), |entry| entry.earlier.as_deref())
        });
        let recent = entries.take_while(move |entry| entry.step > step);
        (self.forgotten <= step).then(|| recent.flat_map(|entry| entry.ids.iter().copied()))
    }

    /// The earliest step that [`since`](Self::since) takes.
    #[cfg(feature = "checkpoint")]
    pub(in crate::embedding) fn reach(&self) -> Step {
        self.forgotten
    }

    pub(in crate::embedding) fn bytes(&self) -> usize {
        size_of::<u64>() * (self.newer.words + self.older.words)
    }
}

/// Without recursion, which a long list would overflow the stack with.
impl Drop for Entry {
    fn drop(&mut self) {
        let mut earlier = self.earlier.take();
        while let Some(mut entry) = earlier.and_then(Arc::into_inner) {
            earlier = entry.earlier.take();
        }
    }
}
