//! The readers' side of a map: how a reader gets from an id to the version that its lease sees.
//!
//! "Fact 1" and the other arguments are in the [parent module](super).

#![allow(unsafe_code)]

use std::sync::Arc;

use super::found::{Addresses, Found};
use super::heads::{Heads, Stamp};
use super::index::Index;
use super::memory::{Link, LinkSet, Row, Slot, Slots};
use super::step::Step;
use super::timeline::Lease;
use crate::error::Result;
use crate::map::MODEL_OR_FUZZING;
use crate::sync::{self, ArcCell, AtomicU64, Ordering};

/// When a reader has to check headers, it prefetches them this many ids ahead.
const LOOKAHEAD: usize = if MODEL_OR_FUZZING { 2 } else { 32 };

/// A walk looks for a shortcut once it has passed this many versions. A lease gets shortcuts once
/// this many newer leases are in its way.
pub(super) const LONG_WALK: usize = if MODEL_OR_FUZZING { 1 } else { 2 };

/// The part of a map that readers use.
pub(crate) struct RowMap {
    /// The id of the timeline whose leases may read this map.
    pub(super) timeline: u64,
    /// Identifies the map in this process.
    pub(super) id: u64,
    /// The earliest step whose lease may read the map. An earlier lease could follow a link to a
    /// row that was freed while the map was being loaded.
    pub(super) first_readable: Step,
    pub(super) slots: Slots,
    /// The number of the last step that has changed a link, or tried to.
    pub(super) written: AtomicU64,
    index: Arc<Index>,
    /// For each lease that has shortcuts, its step and its index of them, by ascending step.
    pub(super) shortcuts: ArcCell<Vec<(Step, Arc<Index>)>>,
    /// A row of zeros, which is what an id with no row reads as.
    zeros: Box<[u32]>,
}

impl RowMap {
    pub(super) fn new(timeline: u64, words: usize, index: Arc<Index>) -> Self {
        Self {
            timeline,
            id: sync::unique_id(),
            first_readable: Step::ZERO,
            slots: Slots::new(words),
            written: AtomicU64::new(0),
            index,
            shortcuts: ArcCell::new(Vec::new()),
            zeros: vec![0; words].into(),
        }
    }

    /// Asks the system to put the rows and the index back on huge pages.
    pub(crate) fn regain_huge_pages(&self) {
        self.slots.regain_huge_pages();
        self.index.load().regain_huge_pages();
    }

    /// The number of words in a row.
    pub(crate) fn words(&self) -> usize {
        self.zeros.len()
    }

    /// The map at the step that `lease` is on.
    ///
    /// # Panics
    ///
    /// If the lease is of another timeline, or is older than the map.
    pub(crate) fn at<'a>(&'a self, lease: &'a Lease) -> View<'a> {
        assert!(
            lease.timeline == self.timeline && lease.step >= self.first_readable,
            "a lease that is not for this map"
        );
        View {
            map: self,
            step: lease.step,
        }
    }
}

/// Maps that have been dropped or replaced by a copy. The writer keeps each one here until no
/// reader refers to it, so that a reader never pays for freeing a map.
#[derive(Default)]
pub(crate) struct DroppedMaps(Vec<Arc<RowMap>>);

impl DroppedMaps {
    pub(crate) fn add(&mut self, map: Arc<RowMap>) {
        self.0.push(map);
    }

    #[cfg(all(test, feature = "checkpoint", not(tensorhold_model)))]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Frees the maps that no reader refers to. If one was large, asks the allocator to give its
    /// free memory back to the system.
    pub(crate) fn free(&mut self) {
        let unread = self.0.extract_if(.., |map| Arc::strong_count(map) == 1);
        if unread.fold(false, |any, map| any | map.slots.is_large()) {
            sync::return_free_memory();
        }
    }
}

/// A snapshot of a map at one step. It borrows that step's lease, which keeps its rows stable.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    map: &'a RowMap,
    step: Step,
}

/// The error of a walk that met a slot which has left the id's chain, and so has to start again.
struct Reused;

impl<'a> View<'a> {
    /// The row of `id` at this step, if it has one.
    pub(crate) fn get(self, id: u64) -> Option<Row<'a>> {
        // SAFETY: the link is from this map's index, and what it resolves to is a version that the
        // lease sees.
        unsafe { self.resolve(id, self.head(id)).map(|link| self.row(link)) }
    }

    /// Prefetches the index entries of `ids`.
    pub(crate) fn prefetch_entries(self, ids: &[u64]) {
        self.map
            .index
            .read(|index| ids.iter().for_each(|&id| index.prefetch(index.home(id))));
    }

    /// Prefetches the newest rows of `ids`.
    pub(crate) fn prefetch_rows(self, ids: &[u64]) {
        for link in ids
            .iter()
            .map(|&id| self.head(id))
            .filter(|link| link.is_row())
        {
            // SAFETY: the link is from this map's index.
            let slot = unsafe { self.slot(link) };
            slot.prefetch_header();
            slot.prefetch(self.map.zeros.len().min(128));
        }
    }

    /// Finds the rows of the ids in `heads`, and gives access to the first `words` words of each.
    /// It also stores the results of its search in `heads`, for a later step to reuse.
    pub(crate) fn find<'b>(
        self,
        heads: &mut Heads,
        words: usize,
        memory: &'b mut Addresses,
    ) -> Result<Found<'b>>
    where
        'a: 'b,
    {
        self.map.index.read(|index| heads.search(index))?;
        heads.stamp = self.stamp();
        let (Heads { ids, heads, stamp }, zeros) = (&*heads, &self.map.zeros[..words]);
        if stamp.is_some() {
            return Found::new(memory, ids.len(), zeros, |position| {
                let link = heads[position].link;
                // SAFETY: no step after the lease's had written when the link was loaded, so the
                // lease sees its version.
                link.is_row().then(|| unsafe { self.row(link).words })
            });
        }
        // SAFETY: the links are from this map's index, and what they resolve to are versions that
        // the lease sees.
        unsafe {
            heads
                .iter()
                .take(LOOKAHEAD)
                .for_each(|head| self.prefetch_header(head.link));
            Found::new(memory, ids.len(), zeros, |position| {
                heads
                    .get(position + LOOKAHEAD)
                    .inspect(|later| self.prefetch_header(later.link));
                Some(
                    self.row(self.resolve(ids[position], heads[position].link)?)
                        .words,
                )
            })
        }
    }

    /// Returns the stamp of the map's state, which holds for all links that the caller has loaded
    /// so far. Returns `None` if a step after the lease's may have stored one of those links.
    #[inline(always)]
    fn stamp(self) -> Option<Stamp> {
        // ORDERING: Relaxed. The writer stores this before its Release of any link, and the caller
        // has loaded its links with Acquire.
        let written = Step::new(self.map.written.load(Ordering::Relaxed));
        (written <= self.step).then_some(Stamp {
            map: self.map.id,
            written,
            writes: 0,
        })
    }

    /// Visits the ids that have rows, in no meaningful order.
    pub(crate) fn for_each_id(self, mut visit: impl FnMut(u64) -> Result<()>) -> Result<()> {
        self.for_each_since(Step::ZERO, |id, _| visit(id))
    }

    /// Visits the ids whose rows were made after `step`, in no meaningful order.
    pub(crate) fn for_each_id_since(
        self,
        step: Step,
        mut visit: impl FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        self.for_each_since(step, |id, _| visit(id))
    }

    /// Visits all rows in the order of their memory, in batches of up to `count`. With each batch,
    /// `visit` gets a function that gives the id at a position in the batch.
    pub(crate) fn scan(
        self,
        count: usize,
        mut visit: impl FnMut(&[&[u32]], &dyn Fn(usize) -> u64) -> Result<()>,
    ) -> Result<()> {
        let (mut links, mut rows, mut range) = (
            Vec::with_capacity(count),
            Vec::with_capacity(count),
            Some(LinkSet::new()),
        );
        let mut flush = |links: &mut Vec<Link>| {
            rows.clear();
            // SAFETY: the links are those of rows that the lease sees.
            unsafe {
                rows.extend(links.iter().map(|&link| self.row(link).words));
                visit(&rows, &|position| self.slot(links[position]).id())?;
            }
            links.clear();
            Ok(())
        };
        while let Some(mut set) = range {
            self.for_each_since(
                Step::ZERO,
                #[inline(always)]
                |_, link| set.offer(link),
            )?;
            set.for_each(|link| {
                links.push(link);
                if links.len() < count {
                    Ok(())
                } else {
                    flush(&mut links)
                }
            })?;
            range = set.for_the_rest();
        }
        flush(&mut links)
    }

    pub(crate) fn step(self) -> Step {
        self.step
    }

    /// Whether `older` is a view of the same map, at this step or an earlier one.
    pub(crate) fn follows(self, older: Self) -> bool {
        self.map.id == older.map.id && older.step <= self.step
    }

    /// Visits the rows that the lease sees and that were made after `step`.
    fn for_each_since(
        self,
        step: Step,
        mut visit: impl FnMut(u64, Link) -> Result<()>,
    ) -> Result<()> {
        // The entries come in batches, so that the cache misses on their headers overlap.
        self.map.index.load().for_each_batch(|batch| {
            if step == Step::ZERO && self.stamp().is_some() {
                let mut rows = batch.iter().filter(|(_, link)| link.is_row());
                return rows.try_for_each(|&(id, link)| visit(id, link));
            }
            // SAFETY: the links are from this map's index, or are what those resolve to.
            unsafe {
                batch
                    .iter()
                    .for_each(|&(_, link)| self.prefetch_header(link));
                for &(id, link) in batch {
                    if let Some(link) = self
                        .resolve(id, link)
                        .filter(|&link| self.slot(link).step() > step)
                    {
                        visit(id, link)?;
                    }
                }
            }
            Ok(())
        })
    }

    /// The link to the newest version of `id` in the current index.
    fn head(self, id: u64) -> Link {
        self.map.index.read(|index| index.find(id).1)
    }

    /// # Safety
    ///
    /// `link` is not `NONE`, and was loaded from this map's index or shortcuts, or from a header
    /// that those led to. Such a link is claimed before it is stored, and is loaded with Acquire.
    #[inline(always)]
    unsafe fn slot(self, link: Link) -> Slot<'a> {
        // SAFETY: the caller vouches for the link.
        unsafe { self.map.slots.get(link) }
    }

    /// # Safety
    ///
    /// `link` is `NONE`, or as for [`slot`](Self::slot).
    #[inline(always)]
    unsafe fn prefetch_header(self, link: Link) {
        if link.is_row() && !cfg!(tensorhold_model) {
            // SAFETY: the caller vouches for the link.
            unsafe { self.map.slots.get_row(link).prefetch_header() };
        }
    }

    /// # Safety
    ///
    /// `link` is that of a row which the lease sees.
    #[inline(always)]
    unsafe fn row(self, link: Link) -> Row<'a> {
        // SAFETY: the row was written before the lease was made, and is not reused until the lease
        // has ended.
        unsafe { self.map.slots.get_row(link).row() }
    }

    /// The link of the row of `id` that the lease sees, if any.
    ///
    /// # Safety
    ///
    /// `head` is the link of `id` in this map's index, loaded after the lease was taken.
    #[inline(always)]
    unsafe fn resolve(self, id: u64, head: Link) -> Option<Link> {
        // SAFETY: the caller vouches for the link. By fact 1, a header that is not newer is the one
        // that was linked.
        unsafe {
            match head {
                Link::NONE => None,
                _ if self.slot(head).step() <= self.step => head.is_row().then_some(head),
                _ => self.resolve_behind(id, head),
            }
        }
    }

    /// Like [`resolve`](Self::resolve), for a `head` that is newer than the lease.
    #[cold]
    unsafe fn resolve_behind(self, id: u64, head: Link) -> Option<Link> {
        // SAFETY: the caller vouches for the head, and each later walk starts at another from the
        // index.
        unsafe {
            let mut walked = self.walk(id, self.slot(head).previous_of(id), true);
            loop {
                match walked {
                    Ok(link) => return link,
                    // A shortcut may be what led to the reused slot, so the next walk takes none.
                    Err(Reused) => walked = self.walk(id, Some(self.head(id)), false),
                }
            }
        }
    }

    /// Follows the chain of `id` from `next` to the version that the lease sees, and returns its
    /// link if it is a row. `next` is `None` if the header that it came from had already been
    /// reused.
    ///
    /// # Safety
    ///
    /// Any link in `next` is `NONE`, or as for [`slot`](Self::slot).
    unsafe fn walk(
        self,
        id: u64,
        mut next: Option<Link>,
        takes_shortcuts: bool,
    ) -> Result<Option<Link>, Reused> {
        let mut passed = 0;
        while let link = next.ok_or(Reused)?
            && link != Link::NONE
        {
            // SAFETY: the link is the caller's, or from the header or the shortcuts below.
            let slot = unsafe { self.slot(link) };
            if slot.step() <= self.step {
                return Ok(link.is_row().then_some(link));
            }
            passed += 1;
            super::work::count();
            let shortcut = (takes_shortcuts && passed == LONG_WALK).then(|| self.shortcut(id));
            next = shortcut.flatten().or_else(|| slot.previous_of(id));
        }
        Ok(None)
    }

    /// Looks `id` up in the shortcuts of the oldest lease that has any and is not older than ours.
    /// Returns the link to the version that this lease sees, which is `NONE` if it sees no version.
    /// Returns `None` if there is no shortcut for `id`.
    fn shortcut(self, id: u64) -> Option<Link> {
        self.map.shortcuts.read(|leases| {
            let (_, index) = leases.iter().find(|&&(step, _)| step >= self.step)?;
            match index.read(|index| index.find(id).1) {
                Link::NONE => None,
                Link::ABSENT => Some(Link::NONE),
                link => Some(link),
            }
        })
    }
}

/// A list of rows that a view sees, grouped by shard, for writing a save. It keeps only a four-byte
/// link for each row.
#[cfg(feature = "checkpoint")]
pub(crate) struct Listing<'a> {
    view: View<'a>,
    shards: Vec<Vec<Link>>,
}

/// A row, with its id and the step that made it.
#[cfg(feature = "checkpoint")]
#[derive(Clone, Copy)]
pub(crate) struct Listed<'a> {
    pub(crate) id: u64,
    pub(crate) made: Step,
    pub(crate) row: Row<'a>,
}

#[cfg(feature = "checkpoint")]
impl<'a> Listing<'a> {
    const WHAT: &'static str = "a save's list of rows";

    /// Lists the rows that were made after `step`.
    pub(crate) fn since(view: View<'a>, step: Step) -> Result<Self> {
        let mut shards = vec![Vec::new(); super::hash::SHARDS];
        view.for_each_since(step, |id, link| {
            crate::rows::room::push(&mut shards[super::hash::shard_of(id)], link, Self::WHAT)
        })?;
        Ok(Self { view, shards })
    }

    /// Moves the rows of `shard` to the end of `out`, in the order of their ids.
    pub(crate) fn take(&mut self, shard: usize, out: &mut Vec<Listed<'a>>) -> Result<()> {
        let (view, links, start) = (
            self.view,
            std::mem::take(&mut self.shards[shard]),
            out.len(),
        );
        // SAFETY: the links are those of rows that the lease sees.
        let rows = links.iter().enumerate().map(|(position, &link)| unsafe {
            links
                .get(position + LOOKAHEAD)
                .inspect(|&&later| view.prefetch_header(later));
            let slot = view.slot(link);
            Listed {
                id: slot.id(),
                made: slot.step(),
                row: view.row(link),
            }
        });
        crate::rows::room::extend(out, rows, Self::WHAT)?;
        out[start..].sort_unstable_by_key(|listed| listed.id);
        Ok(())
    }
}
