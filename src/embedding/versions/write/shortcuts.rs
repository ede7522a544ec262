//! For a lease that has outlived newer ones, an index from an id to the version that the lease sees.
//!
//! An id gets its entry when a version just above that one leaves the chain. So only ids that keep changing get one,
//! and those are the ids with long chains. A lease's version stays while the lease does, so no entry ever changes.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::iter;

use crate::embedding::versions::index::IndexWriter;
use crate::embedding::versions::memory::Link;
use crate::embedding::versions::read::RowMap;
use crate::embedding::versions::step::Step;
use crate::error::Result;

/// By the lease's step.
#[derive(Default)]
pub(super) struct Shortcuts(BTreeMap<Step, IndexWriter>);

impl Shortcuts {
    pub(super) fn bytes(&self) -> usize {
        self.0.values().map(IndexWriter::bytes).sum()
    }

    /// The shortcuts of the lease on `step`, which are begun if it has none.
    pub(super) fn of(&mut self, map: &RowMap, step: Step) -> Result<LeaseShortcuts<'_>> {
        if let Entry::Vacant(entry) = self.0.entry(step) {
            entry.insert(IndexWriter::new()?);
            self.publish(map);
        }
        let index = self.0.get_mut(&step).expect("it has been added");
        index.free_replaced();
        Ok(LeaseShortcuts(index))
    }

    /// Drops the shortcuts of a lease that has ended, before any of their versions is freed. An older lease may still
    /// be following one, which is then like any other link to a slot that has left its chain.
    pub(super) fn end(&mut self, map: &RowMap, step: Step) {
        if self.0.remove(&step).is_some() {
            self.publish(map);
        }
    }

    fn publish(&self, map: &RowMap) {
        map.shortcuts.swap(
            self.0
                .iter()
                .map(|(&step, index)| (step, index.published()))
                .collect(),
        );
    }
}

pub(super) struct LeaseShortcuts<'a>(&'a mut IndexWriter);

impl LeaseShortcuts<'_> {
    /// Notes that the lease sees `link` for `id`. Without the memory for that, its walks only stay long.
    pub(super) fn add(&mut self, id: u64, link: Link) {
        if self.0.directory().find(id).1 == Link::NONE && self.0.reserve(1, iter::once(id)).is_ok()
        {
            let (entry, _) = self.0.entry(id);
            self.0.set_link(
                entry,
                if link == Link::NONE {
                    Link::ABSENT
                } else {
                    link
                },
            );
        }
    }
}
