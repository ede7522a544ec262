//! Shortcuts, which save an old lease from walking past the versions that newer leases retain. A
//! lease's shortcuts are an index from an id straight to the version that the lease sees.
//!
//! An id gets a shortcut when the version just in front of the one that the lease sees is freed. So
//! only ids that keep changing get one, and those are the ids with long chains. The version that a
//! lease sees stays for as long as the lease does, so a shortcut never changes.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::iter;

use crate::embedding::versions::index::IndexWriter;
use crate::embedding::versions::memory::Link;
use crate::embedding::versions::read::RowMap;
use crate::embedding::versions::step::Step;
use crate::error::Result;

/// The shortcuts of each lease that has any, by the lease's step.
#[derive(Default)]
pub(super) struct Shortcuts(BTreeMap<Step, IndexWriter>);

impl Shortcuts {
    pub(super) fn bytes(&self) -> usize {
        self.0.values().map(IndexWriter::bytes).sum()
    }

    /// Returns the shortcuts of the lease on `step`, after publishing an empty index if it has
    /// none.
    pub(super) fn of(&mut self, map: &RowMap, step: Step) -> Result<LeaseShortcuts<'_>> {
        if let Entry::Vacant(entry) = self.0.entry(step) {
            entry.insert(IndexWriter::new()?);
            self.publish(map);
        }
        let index = self.0.get_mut(&step).expect("it has been added");
        index.free_replaced();
        Ok(LeaseShortcuts(index))
    }

    /// Drops the shortcuts of a lease that has ended. This comes before any version that they lead
    /// to is freed. A reader with an older lease may still be following one of them, which is then
    /// like any other link to a slot that has left its chain.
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

/// The writer's access to the shortcuts of one lease.
pub(super) struct LeaseShortcuts<'a>(&'a mut IndexWriter);

impl LeaseShortcuts<'_> {
    /// Records that the lease sees the version `link` for `id`. If memory runs out, the shortcut is
    /// left out, which only makes walks longer.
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
