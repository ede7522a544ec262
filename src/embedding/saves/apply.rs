//! Applies saves to a follower's tables.
//!
//! Each save is one step, by the protocol of [`versions`](crate::embedding::versions). So a file that turns out
//! to be damaged is a step that failed: no reader has seen it, and the next attempt undoes it.

use std::path::Path;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use foldhash::HashMap;

use super::format::{Save, SavedTable};
use super::read::{self, PartReader, Stage};
use crate::checkpoint::fault::{Fallible, refuse};
use crate::embedding::config::TableConfig;
use crate::embedding::state::{State, TableState};
use crate::embedding::table::{Maps, Storage, Table};
use crate::embedding::versions::{Editor, Heads, Timeline, View, shard_of};
use crate::error::Result;
use crate::rows::room;

const WHAT: &str = "a save's rows";

/// The one writer of a follower's tables.
pub(super) struct Applier {
    timeline: Timeline,
    /// By the table's number.
    maps: Vec<Maps>,
    /// After the last save that was applied, without its dense weights.
    pub(super) state: State,
}

impl Applier {
    pub(super) fn new() -> Self {
        let (timeline, lease) = Timeline::new(0);
        let state = State {
            is_followed: true,
            ..State::empty(lease, 0)
        };
        Self {
            timeline,
            maps: Vec::new(),
            state,
        }
    }

    /// Applies the saves of `chain` that it lacks, up to the first that fails.
    pub(super) fn catch_up(&mut self, folder: &Path, chain: &[Save]) -> Result<()> {
        let applied = self.state.origin.as_ref().map(|origin| origin.base.id);
        let applied = chain.iter().rposition(|save| Some(save.id.0) == applied);
        let new = &chain[applied.map_or(0, |position| position + 1)..];
        if new.is_empty() {
            return Ok(());
        }
        let stages = Stage::read_all(folder, new, applied.is_some())?;
        let newest = &stages[stages.len() - 1].contents.tables;
        self.check_tables(newest)
            .map_err(|fault| fault.loading(folder))?;
        stages
            .iter()
            .try_for_each(|stage| self.apply(folder, stage, newest))
    }

    /// Refuses a save that the handles on our tables could not read.
    fn check_tables(&self, saved: &[SavedTable]) -> Fallible<()> {
        let describe = |config: &TableConfig| format!("rows of {} in {}", config.dim, config.dtype);
        let saved = HashMap::from_iter(
            saved
                .iter()
                .map(|table| (&*table.settings.name, &table.settings)),
        );
        for TableState { table, storage, .. } in self.state.tables.iter() {
            let (name, ours) = (table.name(), describe(&storage.config));
            let theirs = saved.get(name).map(|settings| describe(&settings.config()));
            if theirs.as_ref() != Some(&ours) {
                let theirs = theirs.map_or("is now missing".into(), |theirs| {
                    format!("now has {theirs}")
                });
                refuse!(
                    "it has another model, which needs a new follower: table `{name}` had {ours}, and {theirs}"
                );
            }
        }
        Ok(())
    }

    /// Applies what `stage` has of the `newest` save's tables, which include all of ours.
    fn apply(&mut self, folder: &Path, stage: &Stage<'_>, newest: &[SavedTable]) -> Result<()> {
        let (old, seed) = (&self.state.lease, stage.contents.seed);
        let mut tables = self.state.tables.clone();
        self.maps.truncate(tables.len()); // Any others are a failed attempt's.
        let known = HashMap::from_iter(
            self.state
                .tables
                .iter()
                .map(|state| state.table.name())
                .zip(0..),
        );
        // For each table of the newest save, our own number for it.
        let mut numbers = Vec::new();
        for SavedTable { settings, .. } in newest {
            numbers.push(known.get(&*settings.name).copied().unwrap_or(tables.len()));
            if numbers.last() == Some(&tables.len()) {
                let (number, config) = (tables.len(), settings.config_for_serving());
                let (table, storage) = (
                    Table::new(old, seed, number, &settings.name, &config)?,
                    Storage::empty(old, config)?,
                );
                self.maps
                    .push(storage.maps.take().expect("the table is new"));
                tables.push(TableState::new(table, storage));
            }
        }

        let attempt = self.timeline.attempt();
        let begin = |maps| Editor::begin(maps, &attempt).map(TableApplier::new);
        let mut appliers = self
            .maps
            .iter_mut()
            .map(|maps| &mut maps.rows)
            .map(begin)
            .collect::<Result<Vec<_>>>()?;
        for (file, pieces) in stage.files() {
            file.read(folder, |listed| {
                let tensors = listed.tensors()?;
                pieces.into_iter().try_for_each(|piece| {
                    let (part, number) = (
                        PartReader::new(file, &tensors, piece),
                        numbers[piece.number],
                    );
                    appliers[number].apply(&part, &tables[number].storage, piece.table.is_full)
                })
            })?;
        }
        for (position, &number) in numbers.iter().enumerate() {
            if stage.table(position).is_some_and(|saved| saved.is_full) {
                appliers[number].remove_the_rest(tables[number].storage.rows.at(old))?;
            }
        }
        for (position, &number) in numbers.iter().enumerate() {
            tables.progress_mut(number).count(&self.maps[number]);
            if let Some(saved) = stage.table(position) {
                stage.check_count(
                    folder,
                    &saved.settings.name,
                    saved.rows,
                    self.maps[number].rows.rows(),
                )?;
            }
        }
        let state = &mut self.state;
        (state.lease, state.tables, state.seed) = (attempt.publish(), tables, seed);
        state.origin = Some(Arc::new(stage.origin(None)));
        Ok(())
    }
}

/// Applies one save to one table.
struct TableApplier<'a> {
    editor: Editor<'a>,
    /// How many rows the table had before.
    before: usize,
    /// If the save has all of the table's rows: the ids of those that it had before too, by shard and then by id.
    kept: Vec<u64>,
}

impl<'a> TableApplier<'a> {
    fn new(editor: Editor<'a>) -> Self {
        Self {
            before: editor.len(),
            editor,
            kept: Vec::new(),
        }
    }

    /// Writes the rows of a `part` that differ from the table's.
    fn apply(&mut self, part: &PartReader<'_>, storage: &Storage, is_full: bool) -> Fallible<()> {
        let (ids, removed) = (part.ids("ids")?, part.ids("removed")?);
        let (mut weights, size) = (
            part.weights(&ids, &storage.config)?,
            storage.format.weight_bytes(),
        );
        let (mut heads, mut block, mut changed) = (Heads::default(), Vec::<u8>::new(), Vec::new());
        for ids in ids.0.chunks(read::block_len(size)) {
            room::resize(&mut block, ids.len() * size, WHAT)?;
            weights.read(&mut block)?;
            heads.set(ids.iter().copied())?;
            self.editor.refresh(&mut heads)?;
            changed.clear();
            for (position, new) in block.chunks_exact(size).enumerate() {
                let old = self.editor.row(&heads, position);
                if is_full && old.is_some() {
                    room::push(&mut self.kept, ids[position], WHAT)?;
                }
                room::push(
                    &mut changed,
                    old.is_none_or(|old| cast_slice::<_, u8>(old.words)[..size] != *new),
                    WHAT,
                )?;
            }
            heads.retain(|position| changed[position]);
            self.editor.replace_list(&mut heads, |rows| {
                for (new, _) in block
                    .chunks_exact(size)
                    .zip(&changed)
                    .filter(|&(_, &is_changed)| is_changed)
                {
                    cast_slice_mut(rows.next().words)[..size].copy_from_slice(new);
                }
                Ok(())
            })?;
        }
        *heads.ids_mut() = removed.0;
        Ok(self.editor.remove(&mut heads).map(drop)?)
    }

    /// Removes the rows that the table had `before`, and that a full save has not kept.
    fn remove_the_rest(&mut self, before: View<'_>) -> Result<()> {
        let mut absent = Heads::default();
        if self.kept.len() < self.before {
            before.for_each_id(|id| {
                match self
                    .kept
                    .binary_search_by_key(&(shard_of(id), id), |&kept| (shard_of(kept), kept))
                {
                    Ok(_) => Ok(()),
                    Err(_) => room::push(absent.ids_mut(), id, WHAT),
                }
            })?;
        }
        self.editor.remove(&mut absent).map(drop)
    }
}
