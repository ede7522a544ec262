//! Keeps each replaced version while a lease sees it, and no longer.
//!
//! A version is seen by the steps from the one that made it up to the one that replaced it. It is filed
//! under the newest of those that has a lease. When that lease ends, it is filed under the next
//! older one, or else taken out of its chain and freed, even from between two that are kept. So a
//! lease retains at most one version of each id.
//!
//! A version's link to the previous one is right whenever some lease is older than that version. So
//! freeing a version takes a store only if a lease is older than it.
//!
//! A tombstone at the start of a chain goes with the last version behind it.

use std::collections::BTreeMap;

use super::index::Entry;
use super::shard::Shard;
use super::slots::Link;
use super::timeline::Attempt;
use crate::error::{Error, Result};

/// A version that has been replaced.
#[derive(Clone, Copy)]
pub(super) struct Replaced {
    pub(super) id: u64,
    /// The step that made it.
    pub(super) made: u64,
    pub(super) link: Link,
}

/// One new version.
#[derive(Clone, Copy)]
pub(super) struct Change {
    /// Its link is [`Link::NONE`] if the id had no chain.
    pub(super) old: Replaced,
    pub(super) new: Link,
    pub(super) entry: Entry,
}

impl Change {
    /// By id, and then by time: a row that a step wrote and then evicted has two changes.
    pub(super) fn order(&self) -> (u64, u64) {
        (self.old.id, self.old.made)
    }
}

#[derive(Default)]
pub(super) struct Retained {
    /// By the newest leased step that sees them.
    leased: BTreeMap<u64, Vec<Replaced>>,
    /// Lists whose lease has ended, with its step.
    released: Vec<(u64, Vec<Replaced>)>,
}

fn out_of_memory() -> Error {
    Error::out_of_memory("a table's list of replaced rows")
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
        let lists = self
            .leased
            .values()
            .chain(self.released.iter().map(|(_, list)| list));
        lists
            .map(|list| list.capacity() * size_of::<Replaced>())
            .sum()
    }

    pub(super) fn note_ended_leases(&mut self, attempt: &Attempt<'_>) {
        if !self.leased.is_empty() {
            let lists = attempt
                .ended()
                .iter()
                .filter_map(|step| self.leased.remove_entry(step));
            self.released.extend(lists);
        }
    }

    /// Deals with the versions that the `changes` of the published `step` replaced: all, or on an
    /// error none.
    pub(super) fn retire(
        &mut self,
        shard: &mut Shard,
        attempt: &Attempt<'_>,
        step: u64,
        changes: &[Change],
    ) -> Result<()> {
        let lease = attempt.leased_before(step);
        let replacing = changes
            .iter()
            .filter(|change| change.old.link != Link::NONE);
        let [rows, tombstones] = kinds(changes.iter().map(|change| change.old.link));
        let [_, new_tombstones] = kinds(changes.iter().map(|change| change.new));
        let mut kept = self.reserve(
            shard,
            lease,
            replacing.clone().map(|change| &change.old),
            [rows, tombstones + new_tombstones],
        )?;

        for &Change { old, new, entry } in replacing {
            if sees(lease, &old) {
                kept.as_mut().expect("it was reserved").push(old);
                continue;
            }
            if lease.is_some() {
                skip(shard, entry, new, old.link);
            } else if new.is_tombstone() {
                drop_unseen_tombstone(shard, attempt, entry);
            }
            shard.free(old.link);
        }
        Ok(())
    }

    /// Deals with versions whose lease has ended, until it has freed `budget` of them. The rest wait for
    /// later steps, so that the end of an old snapshot makes none of them slow. Filing a version again
    /// is quick, and must not count: it can happen many times, and would starve the freeing.
    pub(super) fn release(
        &mut self,
        shard: &mut Shard,
        attempt: &Attempt<'_>,
        mut budget: usize,
    ) -> Result<()> {
        while let Some((step, mut list)) = self.released.pop_if(|_| budget > 0) {
            let rest = list.len().saturating_sub(budget);
            let outcome = self.release_all(shard, attempt, step, &list[rest..]);
            if let Ok(freed) = outcome {
                list.truncate(rest);
                budget -= freed;
            }
            self.released
                .extend((!list.is_empty()).then_some((step, list)));
            outcome?;
        }
        Ok(())
    }

    /// `versions` were filed under `step`. Returns how many it has freed.
    fn release_all(
        &mut self,
        shard: &mut Shard,
        attempt: &Attempt<'_>,
        step: u64,
        versions: &[Replaced],
    ) -> Result<usize> {
        let lease = attempt.leased_before(step);
        // Each may take a tombstone with it.
        let [rows, tombstones] = kinds(versions.iter().map(|version| version.link));
        let mut kept = self.reserve(
            shard,
            lease,
            versions.iter(),
            [rows, tombstones + versions.len()],
        )?;

        let mut freed = 0;
        for &version in versions {
            if sees(lease, &version) {
                kept.as_mut().expect("it was reserved").push(version);
                continue;
            }
            if lease.is_some() {
                unlink(shard, version);
            } else if shard.has_tombstones()
                && let Ok(entry) = shard.index().find(version.id)
            {
                drop_unseen_tombstone(shard, attempt, entry);
            }
            shard.free(version.link);
            freed += 1;
        }
        Ok(freed)
    }

    /// Makes room to free so many slots of each kind, and to file those `versions` that `lease` sees.
    /// Returns the list for those, if there are any.
    fn reserve<'a>(
        &mut self,
        shard: &mut Shard,
        lease: Option<u64>,
        versions: impl Iterator<Item = &'a Replaced>,
        freed: [usize; 2],
    ) -> Result<Option<&mut Vec<Replaced>>> {
        shard.reserve_free(freed).ok_or_else(out_of_memory)?;
        let Some(step) = lease else { return Ok(None) };
        let seen = versions.filter(|version| sees(lease, version)).count();
        if seen == 0 {
            return Ok(None);
        }
        let list = self.leased.entry(step).or_default();
        list.try_reserve(seen).map_err(|_| out_of_memory())?;
        Ok(Some(list))
    }
}

/// `lease` is older than the step that replaced `version`.
fn sees(lease: Option<u64>, version: &Replaced) -> bool {
    lease.is_some_and(|step| step >= version.made)
}

/// Links `newer` past `skipped`, which comes next, and ends the chain if only a tombstone is left.
fn skip(shard: &mut Shard, entry: Entry, newer: Link, skipped: Link) {
    let behind = shard.version(skipped).previous();
    shard.version(newer).set_previous(behind);
    if newer.is_tombstone() && behind == Link::NONE && shard.index().link(entry) == newer {
        shard.pop(entry, newer, Link::NONE);
    }
}

/// Takes `version` out of its chain. A lease is older than it, so every link down to its own is right.
fn unlink(shard: &mut Shard, version: Replaced) {
    let entry = shard
        .index()
        .find(version.id)
        .expect("its chain has an entry");
    let mut newer = shard.index().link(entry);
    while shard.version(newer).previous() != version.link {
        newer = shard.version(newer).previous();
    }
    skip(shard, entry, newer, version.link);
}

/// Ends a chain that starts with a tombstone, if no lease is older than that.
fn drop_unseen_tombstone(shard: &mut Shard, attempt: &Attempt<'_>, entry: Entry) {
    let head = shard.index().link(entry);
    if head.is_tombstone() && attempt.leased_before(shard.version(head).step()).is_none() {
        shard.pop(entry, head, Link::NONE);
    }
}

/// Takes the `changes` of a step that failed out of their chains: all, or on an error none.
pub(super) fn undo(shard: &mut Shard, changes: &[Change]) -> Result<()> {
    let freed = kinds(changes.iter().map(|change| change.new));
    shard.reserve_free(freed).ok_or_else(out_of_memory)?;
    for &Change { old, new, entry } in changes.iter().rev() {
        shard.pop(entry, new, old.link);
    }
    Ok(())
}
