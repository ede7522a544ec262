//! Keeps each replaced version while a lease sees it, and no longer.
//!
//! A version is seen by the steps from the one that made it up to the one that replaced it. It is filed
//! under the newest of those that has a lease. When that lease ends, it is filed under the next
//! older one, or else taken out of its chain and freed, even from between two that are kept. So a
//! lease retains at most one version of each id.
//!
//! A version's link to the previous one is right whenever some lease is older than that version. So
//! freeing a version takes a store only if a lease is older than it. A kept version also links to the one that
//! is next newer, so it leaves its chain with no walk.
//!
//! A tombstone at the start of a chain goes with the last version behind it.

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

/// How many versions ahead their headers are prefetched.
const LOOKAHEAD: usize = 16;

#[derive(Default)]
pub(super) struct Retained {
    /// By the newest leased step that sees them.
    leased: BTreeMap<Step, Vec<Link>>,
    /// The steps that `leased` has gained since this list was last cleared.
    pub(super) new_leases: Vec<Step>,
    /// Lists whose lease has ended, with its step.
    released: Vec<(Step, Vec<Link>)>,
    /// The number of links in all those lists.
    len: usize,
    shortcuts: Shortcuts,
}

/// How many of `links` are rows, and how many tombstones.
fn kinds(links: impl Iterator<Item = Link>) -> [usize; 2] {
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

    /// Whether later steps have versions to [release](Self::release).
    pub(super) fn has_released(&self) -> bool {
        !self.released.is_empty()
    }

    pub(super) fn note_ended_leases(&mut self, chains: &Chains, attempt: &Attempt<'_>) {
        if !self.leased.is_empty() {
            for (step, list) in attempt
                .ended()
                .iter()
                .filter_map(|step| self.leased.remove_entry(step))
            {
                self.shortcuts.end(chains.map(), step);
                self.released.push((step, list));
                // A failed attempt may have begun the list, and nobody would be told of this lease's end again.
                self.new_leases.retain(|&new| new != step);
            }
        }
    }

    /// The list of the lease on `step`, with room for `more` versions.
    fn list(&mut self, step: Step, more: usize) -> Result<&mut Vec<Link>> {
        let list = self.leased.entry(step).or_insert_with(|| {
            self.new_leases.push(step);
            Vec::new()
        });
        room::reserve(list, more, "a table's list of replaced rows").map(|()| list)
    }

    /// Deals with the versions that the `changes` of the published `step` replaced: all, or on an
    /// error none. If they are to be `marked`, each gets its link to the newer version even if it is freed.
    pub(super) fn retire(
        &mut self,
        chains: &mut Chains,
        attempt: &Attempt<'_>,
        step: Step,
        changes: &[Change],
        are_marked: bool,
    ) -> Result<()> {
        let lease = attempt.leased_before(step);
        let [rows, tombstones] = kinds(changes.iter().map(|change| change.old));
        let new_tombstones = if chains.has_tombstones() {
            kinds(changes.iter().map(|change| change.new))[1]
        } else {
            0
        };
        chains.reserve_free([rows, tombstones + new_tombstones])?;
        if lease.is_none() && rows == changes.len() && new_tombstones == 0 && !are_marked {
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
            if kept.is_some() || are_marked {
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

    /// Deals with versions whose lease has ended, until it has freed `budget` of them. The rest wait for
    /// later steps, so that the end of an old snapshot makes none of them slow. Filing a version again
    /// is quick, and must not count: it can happen many times, and would starve the freeing.
    pub(super) fn release(
        &mut self,
        chains: &mut Chains,
        attempt: &Attempt<'_>,
        mut budget: usize,
    ) -> Result<()> {
        while let Some((step, mut list)) = self.released.pop_if(|_| budget > 0) {
            let rest = list.len().saturating_sub(budget);
            let outcome = self.release_all(chains, attempt, step, &list[rest..]);
            if let Ok(freed) = outcome {
                list.truncate(rest);
                (budget, self.len) = (budget - freed, self.len - freed);
            }
            self.released
                .extend((!list.is_empty()).then_some((step, list)));
            outcome?;
        }
        Ok(())
    }

    /// `links` were filed under `step`. Returns how many it has freed.
    fn release_all(
        &mut self,
        chains: &mut Chains,
        attempt: &Attempt<'_>,
        step: Step,
        links: &[Link],
    ) -> Result<usize> {
        // Each may take a tombstone with it.
        let [rows, tombstones] = kinds(links.iter().copied());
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

/// Takes a replaced version out of its chain, and ends the chain if only a tombstone is left. A lease is older than
/// the version, so its links in both directions are right.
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

/// Ends the chain of a version that is being freed, if it starts with a tombstone and no lease is older than that.
fn drop_unseen_tombstone(chains: &mut Chains, attempt: &Attempt<'_>, freed: Link) {
    // Its link to the newer version may dangle, but still shows what kind that was.
    let slot = chains.slot(freed);
    if slot.newer().is_tombstone()
        && let (_, head) = chains.index.directory().find(slot.id())
        && head.is_tombstone()
        && attempt.leased_before(chains.slot(head).step()).is_none()
    {
        chains.pop(head, Link::NONE);
    }
}

/// Takes the `changes` of a step that failed out of their chains: all, or on an error none.
pub(super) fn undo(chains: &mut Chains, changes: &[Change]) -> Result<()> {
    chains.reserve_free(kinds(changes.iter().map(|change| change.new)))?;
    changes
        .iter()
        .rev()
        .for_each(|&Change { old, new }| chains.pop(new, old));
    Ok(())
}
