//! When a delta will do, and which saves are kept.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::rows;
use crate::embedding::saves::manifest::{Chain, MAX_BYTES, Manifest, Save};
use crate::embedding::state::{Base, State};

/// Deltas of fewer bytes than this in all never call for a full save.
const SMALL_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub(crate) max_deltas: usize,
    pub(crate) keep_older: usize,
}

/// What one rank's snapshot means for a delta.
#[derive(Deserialize, Serialize)]
pub(super) struct Holdings {
    /// The ids of the saves that it went on from.
    bases: Vec<u64>,
    /// Its logs have the ids that were removed after this step.
    logged_since: u64,
    full_bytes: u64,
}

impl Holdings {
    pub(super) fn of(state: &State, bases: &[&Base]) -> Self {
        Self {
            bases: bases.iter().map(|base| base.id).collect(),
            logged_since: state
                .tables
                .iter()
                .map(|table| table.removals.reach())
                .max()
                .unwrap_or(0),
            full_bytes: state.tables.iter().map(rows::full_bytes).sum(),
        }
    }
}

impl Policy {
    /// The newest save in `manifest`, if `state` and those of the other `ranks` can be a delta on it.
    pub(super) fn base_for_a_delta<'a>(
        self,
        manifest: &'a Manifest,
        state: &State,
        ranks: &[Holdings],
    ) -> Option<&'a Save> {
        let chain = manifest.chains.last()?;
        let (newest, deltas) = (chain.saves.last()?, &chain.saves[1..]);
        let is_later = newest.step <= state.step() && newest.tables.len() <= state.tables.len();
        let is_known =
            |rank: &Holdings| rank.bases.contains(&newest.id.0) && rank.logged_since <= newest.step;

        let files = BTreeMap::from_iter(
            deltas
                .iter()
                .flat_map(Save::files)
                .map(|file| (&file.name, file.bytes)),
        );
        let bytes = files.into_values().fold(0, u64::saturating_add);
        let dense = newest.dense.as_ref().map_or(0, |file| file.bytes);
        let full = ranks
            .iter()
            .map(|rank| rank.full_bytes)
            .fold(dense, u64::saturating_add);
        let is_due = deltas.len() >= self.max_deltas
            || bytes >= SMALL_BYTES.max(full)
            || manifest.bytes > MAX_BYTES / 2;
        (is_later && ranks.iter().all(is_known) && !is_due).then_some(newest)
    }

    /// Drops the oldest of the `older` chains. One that has just been found broken takes no other's place.
    pub(super) fn retain(self, older: &mut Vec<Chain>, last_is_whole: bool) {
        let kept = self
            .keep_older
            .saturating_add((!last_is_whole && self.keep_older > 0).into());
        older.drain(..older.len().saturating_sub(kept));
    }
}

/// Whether all of the chain's files are there, as far as their lengths show.
pub(super) fn is_whole(folder: &Path, chain: &Chain) -> bool {
    let mut files = chain.saves.iter().flat_map(Save::files);
    files.all(|file| file.is_in(folder))
}
