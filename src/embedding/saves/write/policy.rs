//! When a delta will do, and which saves are kept.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::rows;
use crate::embedding::saves::format::{Hex, MAX_BYTES, Newest, Save};
use crate::embedding::state::{Base, State};
use crate::embedding::versions::Step;
use crate::error::{Error, Result};

/// Deltas of fewer bytes than this in all never call for a full save.
const SMALL_BYTES: u64 = 1 << 20;

/// Any so many deltas in a row check every block that the first of them rests on.
const CHECKING_DELTAS: usize = 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub(crate) max_deltas: usize,
    pub(crate) keep_older: usize,
}

/// What one rank's snapshot means for a delta.
#[derive(Deserialize, Serialize)]
pub(super) struct Holdings {
    /// The ids of the saves that it went on from, each with the number that the next table would then have got.
    bases: Vec<(u64, usize)>,
    /// Its logs have the ids that were removed after this step.
    logged_since: u64,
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

    /// The number of tables in `save`, if a delta can be based on that.
    fn tables_in(&self, save: &Save) -> Option<usize> {
        let base = self.bases.iter().find(|(id, _)| *id == save.id.0);
        base.filter(|_| self.logged_since <= save.step)
            .map(|&(_, tables)| tables)
    }
}

impl Policy {
    /// The folder's newest save and its number of tables, if the `ranks`' snapshots of `step` can be a delta on it.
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
        // The files of version 1 cannot be checked a share at a time.
        (newest.step <= step.get() && newest.run.is_some() && !is_due).then_some((newest, tables))
    }

    /// Drops the oldest of the `older` chains, once `state` has made another full save. A chain that has just been
    /// found damaged takes no other's place.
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

        // Of a chain that would go, the saves up to the store's origin stay.
        let dropped = older.len().saturating_sub(kept);
        for chain in &mut older[..dropped] {
            let position = chain.iter().position(|save| Some(save.id) == origin);
            chain.truncate(position.map_or(0, |position| position + 1));
        }
        older.retain(|chain| !chain.is_empty());
    }
}

/// The step of the first save in `chain` that has lost a file, as far as their lengths show.
pub(super) fn find_missing(folder: &Path, chain: &[Save]) -> Option<u64> {
    let lacking = chain
        .iter()
        .find(|save| !save.files().all(|file| file.is_in(folder)));
    lacking.map(|save| save.step)
}

/// Checks the share of the blocks of `chain` that falls to its next delta, and returns the step of the first save
/// that is damaged. The share follows from the chain alone, so a restart does not lose its place.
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
