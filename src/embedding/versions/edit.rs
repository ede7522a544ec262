//! One step's access to a shard.
//!
//! A step logs its changes, and alters nothing else that decides a later result. The next attempt
//! finds the log. If that step was published, it brings the order of eviction up to date and retires
//! what was replaced. If not, it undoes the changes.

#![allow(unsafe_code)]

use std::sync::Arc;

use super::index::Entry;
use super::read::Versions;
use super::recency::Recency;
use super::reclaim::{Change, Replaced, Retained, undo};
use super::shard::Shard;
use super::slots::Link;
use super::timeline::{Attempt, Lease};
use crate::error::{Error, Result};

/// How many ids a step works ahead in the index, and in the slots.
const INDEX_LOOKAHEAD: usize = 16;
const SLOT_LOOKAHEAD: usize = 4;
/// The versions that a step may release in a shard, beyond as many as the last one replaced.
const RELEASE_BUDGET: usize = if cfg!(any(tensorhold_model, fuzzing)) {
    1
} else {
    128
};

/// When a shard evicts a row.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Limits {
    /// Once this many steps have not written it.
    pub(crate) idle: u64,
    /// While the shard has more rows than this.
    pub(crate) rows: usize,
}

impl Limits {
    pub(crate) const NONE: Self = Self {
        idle: u64::MAX,
        rows: usize::MAX,
    };
}

/// What a map's readers use, and what the writer of each shard does.
pub(crate) type Map = (Arc<Versions>, Vec<Versioned>);

/// The part of a map that the writer of one shard uses.
pub(crate) struct Versioned {
    shard: Shard,
    retained: Retained,
    limits: Limits,
    /// Absent if nothing is ever evicted.
    recency: Option<Recency>,
    /// What the last attempt changed, in order, and the step that it was making.
    changes: Vec<Change>,
    step: u64,
}

impl Versioned {
    /// An empty map of rows of so many `words`, on the timeline of `lease`, and its shards.
    pub(crate) fn new(lease: &Lease, words: usize, limits: Limits) -> Map {
        let (versions, empty) = Versions::new(lease, words);
        let versions = Arc::new(versions);
        let recency = || (limits != Limits::NONE).then(Recency::new);
        let shards = Shard::all(&versions, &empty).map(|shard| Self::of(shard, limits, recency()));
        (versions.clone(), shards.collect())
    }

    /// Takes over a `shard` in which no id has more than one version.
    pub(super) fn of(shard: Shard, limits: Limits, recency: Option<Recency>) -> Self {
        Self {
            shard,
            retained: Retained::default(),
            limits,
            recency,
            changes: Vec::new(),
            step: 0,
        }
    }

    /// The ids that the last attempt removed or evicted.
    pub(crate) fn removed(&self) -> impl Iterator<Item = u64> {
        let changes = if self.shard.has_tombstones() {
            &self.changes[..]
        } else {
            &[]
        };
        changes
            .iter()
            .filter(|change| change.new.is_tombstone())
            .map(|change| change.old.id)
    }

    pub(crate) fn rows(&self) -> usize {
        self.shard.rows()
    }

    /// The slots that are in use, other than for those rows.
    pub(crate) fn retained(&self) -> usize {
        self.shard.retained()
    }

    /// The bytes of everything but the slots.
    pub(crate) fn bytes(&self) -> usize {
        let recency = self.recency.as_ref().map_or(0, Recency::bytes);
        let changes = self.changes.capacity() * size_of::<Change>();
        self.shard.bytes() + self.retained.bytes() + recency + changes
    }

    /// Begins `attempt` on this shard. It must not have been begun here already.
    ///
    /// # Panics
    ///
    /// If it is of another timeline.
    pub(crate) fn begin<'a>(&'a mut self, attempt: &'a Attempt<'_>) -> Result<Editor<'a>> {
        assert_eq!(
            attempt.timeline(),
            self.shard.timeline(),
            "a step of another store"
        );
        self.retained.note_ended_leases(attempt);
        let count = self.changes.len();
        let has_failed = self.step == attempt.step();
        if has_failed {
            undo(&mut self.shard, &self.changes)?;
        } else if count > 0 {
            self.settle(attempt)?;
        }
        self.changes.clear();
        self.step = attempt.step();
        self.retained
            .release(&mut self.shard, attempt, count + RELEASE_BUDGET)?;
        Ok(Editor(self))
    }

    fn settle(&mut self, attempt: &Attempt<'_>) -> Result<()> {
        self.retained
            .retire(&mut self.shard, attempt, self.step, &self.changes)?;
        if let Some(recency) = &mut self.recency {
            self.changes.sort_unstable_by_key(Change::order);
            for change in &self.changes {
                if change.old.link.is_row() {
                    recency.remove(change.entry);
                }
                if change.new.is_row() {
                    recency.push(change.entry);
                }
            }
        }
        Ok(())
    }

    /// Starts the chain of `id` with a new row or `tombstone`.
    #[inline(always)]
    fn change(&mut self, entry: Entry, id: u64, tombstone: bool) -> Result<[Link; 2]> {
        (self.changes.try_reserve(1)).map_err(|_| Error::out_of_memory("a step's changes"))?;
        let [link, new] = self.shard.push(entry, id, self.step, tombstone)?;
        let made = if link == Link::NONE {
            0
        } else {
            self.shard.version(link).step()
        };
        let is_first = made < self.step;
        assert!(
            is_first || tombstone,
            "a step may only remove what it has written"
        );
        let old = Replaced { id, made, link };
        self.changes.push(Change { old, new, entry });
        Ok([link, new])
    }
}

/// A shard during an attempt. It borrows the attempt, which so cannot be published under it.
pub(crate) struct Editor<'a>(&'a mut Versioned);

impl Editor<'_> {
    /// Makes room for `count` new ids. It comes before any change.
    pub(crate) fn reserve(&mut self, count: usize) -> Result<()> {
        let Versioned {
            shard,
            recency,
            changes,
            ..
        } = &mut *self.0;
        assert!(changes.is_empty(), "the log has entries of this index");
        // A log that one huge step left behind is given back.
        if changes.capacity() > 4 * count + 1024 {
            *changes = Vec::new();
        }
        if let Some(index) = shard.rebuilt_for(count)? {
            if let Some(recency) = recency {
                *recency = recency.moved(shard.index(), &index)?;
            }
            shard.replace_index(index);
        }
        Ok(())
    }

    /// Starts loading the bucket at which a search for `id` starts, and returns its number.
    #[inline(always)]
    pub(crate) fn prefetch(&self, id: u64) -> usize {
        let index = self.0.shard.index();
        let home = index.home(id);
        index.prefetch(home);
        home
    }

    #[inline(always)]
    pub(crate) fn cursor(&mut self, id: u64) -> Cursor<'_> {
        let entry = self.0.shard.index().find(id).ok();
        Cursor {
            map: self.0,
            id,
            entry,
        }
    }

    /// Calls `visit` with the position of each of the distinct `ids`, and a cursor on it.
    ///
    /// As in a lookup, each id passes through three stages: its bucket is prefetched, then so many
    /// `words` of its row and of the slot that will replace that, and then it is visited.
    #[inline(always)]
    pub(crate) fn for_each<E>(
        &mut self,
        ids: &[u64],
        words: usize,
        mut visit: impl FnMut(usize, Cursor<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut homes, mut entries) = ([0; INDEX_LOOKAHEAD], [None; SLOT_LOOKAHEAD]);
        for (home, &id) in homes.iter_mut().zip(ids) {
            *home = self.prefetch(id);
        }
        for ahead in 0..ids.len() + SLOT_LOOKAHEAD {
            let (home, entry) = (
                homes[ahead % INDEX_LOOKAHEAD],
                entries[ahead % SLOT_LOOKAHEAD],
            );
            if let Some(&id) = ids.get(ahead + INDEX_LOOKAHEAD) {
                homes[ahead % INDEX_LOOKAHEAD] = self.prefetch(id);
            }
            if let Some(&id) = ids.get(ahead) {
                let shard = &self.0.shard;
                let entry = shard.index().find_from(home, id).ok();
                let link = entry.map_or(Link::NONE, |entry| shard.index().link(entry));
                if link.is_row() {
                    shard.version(link).prefetch(words);
                }
                entries[ahead % SLOT_LOOKAHEAD] = entry;
            }
            if let Some(position) = ahead.checked_sub(SLOT_LOOKAHEAD) {
                let (map, id) = (&mut *self.0, ids[position]);
                visit(position, Cursor { map, id, entry })?;
            }
            if let Some(link) = self.0.shard.upcoming(ahead.min(SLOT_LOOKAHEAD)) {
                self.0.shard.version(link).prefetch_to_write(words);
            }
        }
        Ok(())
    }

    pub(crate) fn step(&self) -> u64 {
        self.0.step
    }

    /// Like [`evict`](Self::evict), for rows that each have a `class`. Given the number of rows in each, `excess`
    /// says how many each loses.
    pub(crate) fn evict_by_class(
        self,
        class: impl Fn(&[u32]) -> usize,
        excess: impl FnOnce(&[usize]) -> Vec<usize>,
    ) -> Result<usize> {
        let map = self.0;
        let most = std::mem::replace(&mut map.limits.rows, usize::MAX);
        let idle = Editor(map).evict();
        map.limits.rows = most;
        let (idle, mut classes) = (idle?, Vec::<Vec<_>>::new());
        if map.rows() <= most {
            return Ok(idle);
        }
        for (entry, link) in map.shard.index().linked().filter(|(_, link)| link.is_row()) {
            let version = map.shard.version(link);
            // SAFETY: only this shard's writer writes its slots, and it is borrowed.
            let class = class(unsafe { map.shard.slots().words(version) });
            classes.resize(classes.len().max(class + 1), Vec::new());
            classes[class].push((version.step(), map.shard.index().id(entry), entry.0));
        }
        let (excess, before) = (
            excess(&Vec::from_iter(classes.iter().map(Vec::len))),
            map.rows(),
        );
        for (mut rows, lost) in classes.into_iter().zip(excess) {
            rows.sort_unstable();
            for &(_, id, entry) in &rows[..lost] {
                map.change(Entry(entry), id, true)?;
            }
        }
        Ok(idle + before - map.rows())
    }

    /// Ends the shard's part of the step by evicting what is past its limits, and counts those rows.
    pub(crate) fn evict(self) -> Result<usize> {
        let map = self.0;
        let (before, written) = (map.rows(), map.changes.len());
        let mut last = None;
        while let Some(entry) = map.recency.as_ref().and_then(|recency| recency.after(last)) {
            last = Some(entry);
            let index = map.shard.index();
            let idle = map.step - map.shard.version(index.link(entry)).step();
            if idle == 0 {
                continue; // This step has written it, which the order does not show yet.
            } else if idle < map.limits.idle && map.rows() <= map.limits.rows {
                break;
            }
            map.change(entry, index.id(entry), true)?;
        }

        if map.rows() > map.limits.rows {
            // Only this step's own rows are left.
            map.changes[..written].sort_unstable_by_key(Change::order);
            let mut changes = 0..written;
            while map.rows() > map.limits.rows {
                let Change { old, new, entry } =
                    map.changes[changes.next().expect("a row is left")];
                if new.is_row() && map.shard.index().link(entry) == new {
                    map.change(entry, old.id, true)?;
                }
            }
        }
        Ok(before - map.rows())
    }
}

/// One id in a shard that is being written.
pub(crate) struct Cursor<'a> {
    map: &'a mut Versioned,
    id: u64,
    entry: Option<Entry>,
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    fn row(&self) -> Option<(Entry, Link)> {
        let found = self
            .entry
            .map(|entry| (entry, self.map.shard.index().link(entry)));
        found.filter(|(_, link)| link.is_row())
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    #[inline(always)]
    pub(crate) fn has_row(&self) -> bool {
        self.row().is_some()
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> Option<&[u32]> {
        // SAFETY: only this shard's writer writes its slots, and it is borrowed.
        self.row()
            .map(|(_, link)| unsafe { self.map.shard.slots().words(self.map.shard.version(link)) })
    }

    /// Gives the id a new row. Returns the old one, if any, and the new one to be filled.
    #[inline(always)]
    pub(crate) fn put(self) -> Result<(Option<&'a [u32]>, &'a mut [u32])> {
        let entry = match self.entry {
            Some(entry) => entry,
            None => self.map.shard.entry(self.id),
        };
        let [old, new] = self.map.change(entry, self.id, false)?;
        let shard = &self.map.shard;
        // SAFETY: only this shard's writer writes its slots, and it is borrowed.
        let old = old
            .is_row()
            .then(|| unsafe { shard.slots().words(shard.version(old)) });
        // SAFETY: the slot was free, so the leases that saw it have ended. Its version is newer than
        // every lease until the attempt is published, and the attempt is borrowed.
        Ok((old, unsafe { shard.slots().words_mut(shard.version(new)) }))
    }

    /// Removes the row, if there is one.
    #[inline(always)]
    pub(crate) fn remove(self) -> Result<()> {
        match self.row() {
            Some((entry, _)) => self.map.change(entry, self.id, true).map(drop),
            None => Ok(()),
        }
    }
}
