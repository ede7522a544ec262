//! Decides whether a save can be a delta, and which old saves are kept.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::rows;
use crate::embedding::saves::format::{Hex, MAX_BYTES, Newest, Save};
use crate::embedding::state::{Base, State};
use crate::embedding::versions::Step;
use crate::error::{Error, Result};

/// While a chain's deltas add up to less than this, their size never forces a full save.
const SMALL_BYTES: u64 = 1 << 20;

/// Each delta verifies one in this many blocks of its chain. So this many consecutive deltas verify
/// every block that the first of them depends on.
const CHECKING_DELTAS: usize = 20;

/// A folder's settings for the number of deltas in a chain, and of older chains to keep.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub(crate) max_deltas: usize,
    pub(crate) keep_older: usize,
}

/// What one rank tells rank 0 about its snapshot, so that rank 0 can choose between a delta and a
/// full save.
#[derive(Deserialize, Serialize)]
pub(super) struct Holdings {
    /// The id of each save that a delta could be based on, with the number that the store's next
    /// new table would have got at that save. Tables from that number on are not in the save.
    bases: Vec<(u64, usize)>,
    /// The tables' logs of removals are complete for all steps after this one.
    logged_since: u64,
    /// The size of this rank's rows and waiting ids in a full save.
    full_bytes: u64,
}

impl Holdings {
    pub(super) fn of(state: &State, bases: &[&Base]) -> Self {
        let bases = bases.iter().filter(|base| {
            base.tables <= state.tables.end() && base.changes <= state.tables.changes
        });
        Self {
            bases: bases.map(|base| (base.id, base.tables)).collect(),
            logged_since: state
                .tables
                .iter()
                .map(|table| table.progress.removals.reach().get())
                .max()
                .unwrap_or(0),
            full_bytes: state.tables.iter().map(rows::full_bytes).sum(),
        }
    }

    /// If a delta can be based on `save`, returns the first table number that `save` does not
    /// cover.
    fn tables_in(&self, save: &Save) -> Option<usize> {
        let base = self.bases.iter().find(|(id, _)| *id == save.id.0);
        base.filter(|_| self.logged_since <= save.step)
            .map(|&(_, tables)| tables)
    }
}

impl Policy {
    /// If the `ranks`' snapshots of `step` should be saved as a delta on the folder's newest save,
    /// returns that save and the first table number that it does not cover.
    pub(super) fn base_for_a_delta<'a>(
        self,
        folder: &'a Newest,
        step: Step,
        ranks: &[Holdings],
    ) -> Option<(&'a Save, usize)> {
        let chain = folder.manifest.chains.last()?;
        let (newest, deltas) = (chain.last()?, &chain[1..]);
        let tables = ranks.iter().map(|rank| rank.tables_in(newest)).min()??;

        let files = BTreeMap::from_iter(
            deltas
                .iter()
                .flat_map(Save::files)
                .map(|file| (&file.name, file.bytes)),
        );
        let bytes = files.into_values().fold(0, u64::saturating_add);
        let others = newest
            .contents
            .iter()
            .chain(&newest.dense)
            .map(|file| file.bytes);
        let full = ranks
            .iter()
            .map(|rank| rank.full_bytes)
            .chain(others)
            .fold(0, u64::saturating_add);
        let is_due = deltas.len() >= self.max_deltas
            || bytes >= SMALL_BYTES.max(full)
            || folder.bytes > MAX_BYTES / 2;
        // A save of version 1 is never a base. Its files have no block checksums, so deltas could
        // not verify them a few blocks at a time.
        (newest.step <= step.get() && newest.run.is_some() && !is_due).then_some((newest, tables))
    }

    /// Drops the oldest of the `older` chains, now that `state` has made another full save. If the
    /// last chain has just been found damaged, it does not count towards `keep_older`.
    pub(super) fn retain(self, older: &mut Vec<Vec<Save>>, state: &State, last_is_damaged: bool) {
        let kept = self
            .keep_older
            .saturating_add((last_is_damaged && self.keep_older > 0).into());
        let is_own = |chain: &&Vec<Save>| chain[0].saver == Some(Hex(state.identity.saver));
        let needs_origin = older.iter().filter(is_own).count() < kept;
        let origin = state
            .origin
            .as_ref()
            .filter(|_| needs_origin)
            .map(|origin| Hex(origin.base.id));

        // If a dropped chain has the save that the store was restored from, and that save is still
        // needed, keep the chain up to that save.
        let dropped = older.len().saturating_sub(kept);
        for chain in &mut older[..dropped] {
            let position = chain.iter().position(|save| Some(save.id) == origin);
            chain.truncate(position.map_or(0, |position| position + 1));
        }
        older.retain(|chain| !chain.is_empty());
    }
}

/// Returns the step of the first save in `chain` with a file that is missing or has the wrong
/// length.
pub(super) fn find_missing(folder: &Path, chain: &[Save]) -> Option<u64> {
    let lacking = chain
        .iter()
        .find(|save| !save.files().all(|file| file.is_in(folder)));
    lacking.map(|save| save.step)
}

/// Verifies the blocks of `chain` that are its next delta's share, and returns the step of the
/// first damaged save. The share is computed from the chain alone, so the rotation continues after
/// a restart.
pub(super) fn find_damaged(folder: &Path, chain: &[Save]) -> Result<Option<u64>> {
    let (mut seen, mut position) = (BTreeSet::new(), chain.len());
    for save in chain {
        for file in save.files().filter(|file| seen.insert(&file.name)) {
            let is_due = |block: usize| (position + block).is_multiple_of(CHECKING_DELTAS);
            if (0..file.blocks() as usize).any(is_due) {
                match file.verify(folder, is_due) {
                    Err(error @ Error::Exhausted { .. }) => return Err(error),
                    Err(_) => return Ok(Some(save.step)),
                    Ok(()) => {}
                }
            }
            position += file.blocks() as usize;
        }
    }
    Ok(None)
}
