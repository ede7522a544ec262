//! When a delta will do, and which saves are kept.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::manifest::{Chain, MAX_BYTES, Manifest, Save};
use super::write;
use crate::embedding::state::State;

/// Deltas of fewer bytes than this in all never call for a full save.
const SMALL_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct Policy {
    pub(super) max_deltas: usize,
    pub(super) keep_older: usize,
}

impl Policy {
    /// Whether `state`, which went on from the newest save in `manifest`, can be a delta on that.
    pub(super) fn allows_a_delta(self, manifest: &Manifest, chain: &Chain, state: &State) -> bool {
        let (newest, deltas) = (&chain.saves[chain.saves.len() - 1], &chain.saves[1..]);
        let is_later = newest.step <= state.step() && newest.tables.len() <= state.tables.len();
        let is_logged = state
            .tables
            .iter()
            .all(|table| table.removals.since(newest.step).is_some());

        let files = BTreeMap::from_iter(
            deltas
                .iter()
                .flat_map(Save::files)
                .map(|file| (&file.name, file.bytes)),
        );
        let bytes = files.into_values().fold(0, u64::saturating_add);
        let dense = newest.dense.as_ref().map_or(0, |file| file.bytes);
        let full = state
            .tables
            .iter()
            .map(write::full_bytes)
            .fold(dense, u64::saturating_add);
        let is_due = deltas.len() >= self.max_deltas
            || bytes >= SMALL_BYTES.max(full)
            || manifest.bytes > MAX_BYTES / 2;
        is_later && is_logged && !is_due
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
    files.all(|file| {
        fs::metadata(folder.join(&file.name)).is_ok_and(|found| found.len() == file.bytes)
    })
}
