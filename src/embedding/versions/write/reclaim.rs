//! Garbage collection of versions: keeps each replaced version while a lease sees it, and then puts
//! its slot on the free list.
//!
//! # The life of a slot
//!
//! 1. When a free list is too short, the writer claims unused slots and appends them to it.
//! 2. Step `m` takes a slot from the list, writes a version into it, and makes that the head of its
//!    id's chain. If the step fails, the next attempt [undoes](undo) this and frees the slot. If
//!    it fails before the link is made, the slot simply stays on the free list.
//! 3. A later step `r` replaces the version, and logs that. The version is seen by the steps from
//!    `m` to `r - 1`. If one step wrote the id twice, no step sees the first version. Nothing is
//!    freed yet, since step `r` may fail.
//! 4. Once `r` is published, the next attempt [retires](Retained::retire) the version. If none of
//!    the steps that see it has a lease, the slot is freed, and that same attempt may reuse it.
//!    Otherwise the version is *filed* under the newest such lease.
//! 5. The first attempt after that lease has ended [releases](Retained::release) the version. It is
//!    filed under the next older lease that sees it, or else its slot is freed. A long list is
//!    released over several steps.
//!
//! A version is freed even from between two that are kept, so a lease retains at most one version
//! of each id. All of this is the writer's work. A reader only drops its lease.
//!
//! # Links
//!
//! A version's link to the previous one is up to date whenever some lease is older than that version.
//! So a version needs to be unlinked from its chain only if some lease is older than it is. A retained
//! version also links to the next newer one, so it can be unlinked with no walk.
//!
//! A tombstone at the head of a chain is freed together with the last version behind it.

use std::collections::BTreeMap;

use super::chains::{Chains, Change};
use super::shortcuts::Shortcuts;
use crate::embedding::versions::memory::Link;
use crate::embedding::versions::read::LONG_WALK;
use crate::embedding::versions::step::Step;
use crate::embedding::versions::timeline::Attempt;
use crate::embedding::versions::work;
use crate::error::Result;
use crate::rows::room;

/// Headers are prefetched this many versions ahead.
const LOOKAHEAD: usize = 16;

/// The replaced versions of one map whose slots have not been freed yet.
#[derive(Default)]
pub(super) struct Retained {
    /// The versions that a lease still sees, each filed under the newest leased step that sees it.
    leased: BTreeMap<Step, Vec<Link>>,
    /// The steps that `leased` has gained since this list was last cleared.
    pub(super) new_leases: Vec<Step>,
    /// The lists whose lease has ended and that are waiting to be released, each with that lease's
    /// step.
    to_release: Vec<(Step, Vec<Link>)>,
    /// The number of links in `leased` and `to_release` together.
    len: usize,
    shortcuts: Shortcuts,
}

/// Counts the rows and the tombstones among `links`, in that order.
fn count_kinds(links: impl Iterator<Item = Link>) -> [usize; 2] {
    links.fold([0, 0], |[rows, tombstones], link| {
        [
            rows + usize::from(link.is_row()),
            tombstones + usize::from(link.is_tombstone()),
        ]
    })
}

impl Retained {
    pub(super) fn bytes(&self) -> usize {
        self.len * size_of::<Link>() + self.shortcuts.bytes()
    }

    /// Whether any versions are still waiting to be [released](Self::release).
    pub(super) fn has_released(&self) -> bool {
        !self.to_release.is_empty()
    }

    /// Moves the list of each lease that has ended from `leased` to `to_release`, and drops that
    /// lease's shortcuts.
    pub(super) fn note_ended_leases(&mut self, chains: &Chains, attempt: &Attempt<'_>) {
        if !self.leased.is_empty() {
            for (step, list) in attempt
                .ended()
                .iter()
                .filter_map(|step| self.leased.remove_entry(step))
            {
                self.shortcuts.end(chains.map(), step);
                self.to_release.push((step, list));
                // A failed attempt may have started this list. The lease's end will not be reported
                // again, so the caller must not be told to wait for it.
                self.new_leases.retain(|&new| new != step);
            }
        }
    }

    /// Returns the list of versions filed under the lease on `step`, with room for `more`. Starts
    /// the list if there is none.
    fn list(&mut self, step: Step, more: usize) -> Result<&mut Vec<Link>> {
        let list = self.leased.entry(step).or_insert_with(|| {
            self.new_leases.push(step);
            Vec::new()
        });
        room::reserve(list, more, "a table's list of replaced rows").map(|()| list)
    }

    /// Files or frees each version that the `changes` of the published `step` replaced. After an
    /// error none of them has been touched.
    ///
    /// If `marks_replaced` is set, even a version that is freed gets its link to the newer one, by
    /// which the order of eviction tells that it is stale.
    pub(super) fn retire(
        &mut self,
        chains: &mut Chains,
        attempt: &Attempt<'_>,
        step: Step,
        changes: &[Change],
        marks_replaced: bool,
    ) -> Result<()> {
        let lease = attempt.leased_before(step);
        let [rows, tombstones] = count_kinds(changes.iter().map(|change| change.old));
        let new_tombstones = if chains.has_tombstones() {
            count_kinds(changes.iter().map(|change| change.new))[1]
        } else {
            0
        };
        chains.reserve_free([rows, tombstones + new_tombstones])?;
        if lease.is_none() && rows == changes.len() && new_tombstones == 0 && !marks_replaced {
            chains.free[0].extend(changes.iter().map(|change| change.old));
            return Ok(());
        }

        let mut kept = lease
            .map(|lease| {
                self.list(lease, rows + tombstones)
                    .map(|list| (lease, list))
            })
            .transpose()?;
        let mut filed = 0;
        for (position, &Change { old, new }) in changes
            .iter()
            .enumerate()
            .filter(|(_, change)| change.old != Link::NONE)
        {
            if kept.is_some() || marks_replaced {
                prefetch_header(
                    chains,
                    changes.get(position + LOOKAHEAD).map(|change| change.old),
                );
                chains.slot(old).set_newer(new);
            }
            match &mut kept {
                Some((lease, list)) if *lease >= chains.slot(old).step() => {
                    list.push(old);
                    filed += 1;
                    continue;
                }
                Some(_) => unlink(chains, old),
                None if new.is_tombstone() => chains.pop(new, Link::NONE),
                None => {}
            }
            chains.free(old);
        }
        self.len += filed;
        Ok(())
    }

    /// Files again, or frees, the versions whose lease has ended, until `budget` of them have been
    /// freed. The rest wait for later steps, so that the end of an old snapshot makes no step slow.
    ///
    /// Filing a version again is quick, and does not count against the budget. It can happen many
    /// times to one version, so counting it would starve the freeing.
    pub(super) fn release(
        &mut self,
        chains: &mut Chains,
        attempt: &Attempt<'_>,
        mut budget: usize,
    ) -> Result<()> {
        while let Some((step, mut list)) = self.to_release.pop_if(|_| budget > 0) {
            let rest = list.len().saturating_sub(budget);
            let outcome = self.release_all(chains, attempt, step, &list[rest..]);
            if let Ok(freed) = outcome {
                list.truncate(rest);
                (budget, self.len) = (budget - freed, self.len - freed);
            }
            self.to_release
                .extend((!list.is_empty()).then_some((step, list)));
            outcome?;
        }
        Ok(())
    }

    /// Releases `links`, which were filed under the ended lease on `step`. Each is filed under the
    /// next older lease if that lease sees it, and is freed otherwise. Returns how many were freed.
    fn release_all(
        &mut self,
        chains: &mut Chains,
        attempt: &Attempt<'_>,
        step: Step,
        links: &[Link],
    ) -> Result<usize> {
        // Freeing a version may also free the tombstone in front of it.
        let [rows, tombstones] = count_kinds(links.iter().copied());
        chains.reserve_free([
            rows,
            tombstones
                + if chains.has_tombstones() {
                    links.len()
                } else {
                    0
                },
        ])?;
        let Some(lease) = attempt.leased_before(step) else {
            for (position, &link) in links.iter().enumerate() {
                if chains.has_tombstones() {
                    prefetch_header(chains, links.get(position + LOOKAHEAD).copied());
                    drop_unseen_tombstone(chains, attempt, link);
                }
                chains.free(link);
            }
            return Ok(links.len());
        };

        self.list(lease, links.len())?;
        let is_far_behind = attempt.leases_after(step) >= LONG_WALK;
        let mut shortcuts = is_far_behind
            .then(|| self.shortcuts.of(chains.map(), lease))
            .transpose()?;
        let (kept, mut freed) = (self.leased.get_mut(&lease).expect("it has a list"), 0);
        for (position, &link) in links.iter().enumerate() {
            prefetch_header(chains, links.get(position + LOOKAHEAD).copied());
            let slot = chains.slot(link);
            if lease >= slot.step() {
                kept.push(link);
                continue;
            }
            if let Some(shortcuts) = &mut shortcuts
                && let behind = slot.previous()
                && (behind == Link::NONE || chains.slot(behind).step() <= lease)
            {
                shortcuts.add(slot.id(), behind);
            }
            unlink(chains, link);
            chains.free(link);
            freed += 1;
        }
        Ok(freed)
    }
}

#[inline(always)]
fn prefetch_header(chains: &Chains, link: Option<Link>) {
    if let Some(link) = link.filter(|link| link.is_row()) {
        chains.row_slot(link).prefetch_header();
    }
}

/// Takes a replaced version out of its chain, and frees the chain's head if only a tombstone is
/// left. Some lease must be older than the version, which guarantees that its links in both
/// directions are right.
fn unlink(chains: &mut Chains, link: Link) {
    work::count();
    let (newer, behind) = (chains.slot(link).newer(), chains.slot(link).previous());
    chains.slot(newer).set_previous(behind);
    if behind != Link::NONE {
        chains.slot(behind).set_newer(newer);
    } else if newer.is_tombstone() {
        chains.pop(newer, Link::NONE);
    }
}

/// Frees the tombstone at the head of the chain that `freed` was in, if there is one and no lease
/// is older than the tombstone.
fn drop_unseen_tombstone(chains: &mut Chains, attempt: &Attempt<'_>, freed: Link) {
    // The freed version's link to the newer one may dangle, but still shows whether that was a
    // tombstone.
    let slot = chains.slot(freed);
    if slot.newer().is_tombstone()
        && let (_, head) = chains.index.directory().find(slot.id())
        && head.is_tombstone()
        && attempt.leased_before(chains.slot(head).step()).is_none()
    {
        chains.pop(head, Link::NONE);
    }
}

/// Undoes the `changes` of a failed attempt: points the index back at the old versions, and frees
/// the new ones. After an error nothing has been undone.
pub(super) fn undo(chains: &mut Chains, changes: &[Change]) -> Result<()> {
    chains.reserve_free(count_kinds(changes.iter().map(|change| change.new)))?;
    changes
        .iter()
        .rev()
        .for_each(|&Change { old, new }| chains.pop(new, old));
    Ok(())
}
