//! A shard's rows in the order of eviction: a doubly linked list of its index's entries.

use super::index::{Entry, Index};
use crate::error::{Error, Result};

/// Stands before the oldest entry and after the newest.
const END: Entry = Entry(u32::MAX);

#[derive(Clone, Copy)]
struct Neighbours {
    older: Entry,
    newer: Entry,
}

const EMPTY: Neighbours = Neighbours {
    older: END,
    newer: END,
};

pub(super) struct Recency {
    /// By the entry's number. Those of an entry that is not in the list mean nothing.
    entries: Vec<Neighbours>,
    end: Neighbours,
}

pub(super) fn out_of_memory() -> Error {
    Error::out_of_memory("a table's order of eviction")
}

impl Recency {
    pub(super) fn new() -> Self {
        let (entries, end) = (Vec::new(), EMPTY);
        Self { entries, end }
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.entries)
    }

    /// An empty list for the entries of `index`.
    pub(super) fn with_room_for(index: &Index) -> Result<Self> {
        let mut list = Self::new();
        list.entries
            .try_reserve_exact(index.capacity())
            .map_err(|_| out_of_memory())?;
        list.entries.resize(index.capacity(), EMPTY);
        Ok(list)
    }

    /// The same order among the entries of `new`, which was rebuilt from `old`.
    pub(super) fn moved(&self, old: &Index, new: &Index) -> Result<Self> {
        let (mut moved, mut places) = (Self::with_room_for(new)?, Vec::new());
        places
            .try_reserve_exact(old.capacity())
            .map_err(|_| out_of_memory())?;
        places.resize(old.capacity(), END);

        // By the order of the index, since following the list would miss the cache at every entry.
        let rows = || {
            old.linked()
                .filter(|(_, link)| link.is_row())
                .map(|(entry, _)| entry)
        };
        for entry in rows() {
            places[entry.number()] = new.find(old.id(entry)).expect("a rebuild keeps every row");
        }
        let place = |entry: Entry| {
            if entry == END {
                END
            } else {
                places[entry.number()]
            }
        };
        for entry in rows().chain([END]) {
            let Neighbours { older, newer } = self.get(entry);
            let (older, newer) = (place(older), place(newer));
            *moved.get_mut(place(entry)) = Neighbours { older, newer };
        }
        Ok(moved)
    }

    /// The entry that is next newer than `entry`, or the oldest for `None`.
    pub(super) fn after(&self, entry: Option<Entry>) -> Option<Entry> {
        Some(self.get(entry.unwrap_or(END)).newer).filter(|&newer| newer != END)
    }

    /// Makes `entry`, which is not in the list, the newest.
    pub(super) fn push(&mut self, entry: Entry) {
        let older = self.end.older;
        *self.get_mut(entry) = Neighbours { older, newer: END };
        self.get_mut(older).newer = entry;
        self.end.older = entry;
    }

    pub(super) fn remove(&mut self, entry: Entry) {
        let Neighbours { older, newer } = self.get(entry);
        self.get_mut(older).newer = newer;
        self.get_mut(newer).older = older;
    }

    fn get(&self, entry: Entry) -> Neighbours {
        if entry == END {
            self.end
        } else {
            self.entries[entry.number()]
        }
    }

    fn get_mut(&mut self, entry: Entry) -> &mut Neighbours {
        if entry == END {
            &mut self.end
        } else {
            &mut self.entries[entry.number()]
        }
    }
}
