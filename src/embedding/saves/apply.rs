//! Applies saves to a follower's tables.
//!
//! Each save is one step, by the protocol of [`versions`](crate::embedding::versions). So a file that turns out
//! to be damaged is a step that failed: no reader has seen it, and the next attempt undoes it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use foldhash::HashMap;

use super::format::{Save, SavedTable};
use super::read::{self, PartReader, Stage};
use crate::checkpoint::fault::{Fallible, refuse};
use crate::embedding::config::{Setup, TableConfig};
use crate::embedding::state::{Progress, State, TableState, Tables};
use crate::embedding::table::{Maps, Storage, Table};
use crate::embedding::versions::{Editor, Heads, Retired, Timeline, View, shard_of};
use crate::error::Result;
use crate::rows::room;

const WHAT: &str = "a save's rows";

/// The one writer of a follower's tables.
pub(super) struct Applier {
    timeline: Timeline,
    /// By the table's number.
    maps: BTreeMap<usize, Maps>,
    /// The tables that saves have dropped, and that someone still has a handle on. A table may return, after a rollback.
    dropped: Vec<Table>,
    pub(super) retired: Retired,
    /// The id of the newest save as of the last that was applied. After a failed poll it may be a later one, and then
    /// `state` has only what that one needs.
    aim: Option<u64>,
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
            maps: BTreeMap::new(),
            dropped: Vec::new(),
            retired: Retired::default(),
            aim: None,
            state,
        }
    }

    /// Applies the saves of `chain` that it lacks, up to the first that fails.
    pub(super) fn catch_up(&mut self, folder: &Path, chain: &[Save]) -> Result<()> {
        let applied = self.state.origin.as_ref().map(|origin| origin.base.id);
        let position_of = |id| chain.iter().rposition(|save| Some(save.id.0) == id);
        let applied = position_of(self.aim).and(position_of(applied));
        let new = &chain[applied.map_or(0, |position| position + 1)..];
        if new.is_empty() {
            return Ok(());
        }
        let stages = Stage::read_all(folder, new, applied.is_some())?;
        let last = &stages[stages.len() - 1];
        let newest = &last.contents.tables;
        if last.save.run() != self.state.identity.run {
            self.check_tables(newest)
                .map_err(|fault| fault.loading(folder))?;
        }
        for stage in &stages {
            self.apply(folder, stage, newest)?;
            self.aim = Some(last.save.id.0);
        }
        Ok(())
    }

    /// Refuses the save of another run, if it lacks any of the tables that are being served.
    fn check_tables(&self, saved: &[SavedTable]) -> Fallible<()> {
        let describe = |config: &TableConfig| format!("rows of {}", config.dim);
        let saved = HashMap::from_iter(
            saved
                .iter()
                .map(|table| (&*table.settings.name, &table.settings)),
        );
        for TableState { table, storage, .. } in self.state.tables.iter() {
            let (name, ours) = (table.name(), describe(&storage.setup.config));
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

    /// Our tables once they are those of the `newest` save, and the number of each of those. A table keeps its handle while it keeps
    /// its width. The maps of any that are new, or have another element type, are put in `new_maps`.
    fn arrange(
        &self,
        seed: u64,
        newest: &[SavedTable],
        new_maps: &mut BTreeMap<usize, Maps>,
    ) -> Result<(Tables, Vec<usize>)> {
        let (lease, ours) = (&self.state.lease, &self.state.tables);
        let handles = self
            .dropped
            .iter()
            .chain(ours.iter().map(|state| &state.table));
        let handles = HashMap::from_iter(handles.map(|table| ((table.name(), table.dim()), table)));
        let (mut tables, mut numbers) = (ours.emptied(), Vec::new());
        for saved in newest {
            let (name, config) = (&*saved.settings.name, saved.settings.config_for_serving());
            let table = match handles.get(&(name, config.dim)) {
                Some(&table) => table.clone(),
                None => Table::new(lease, seed, tables.end(), name, &config)?,
            };
            let number = table.0.number;
            let mut state = match ours
                .get(number)
                .filter(|state| state.storage.setup.config == config)
            {
                Some(state) => state.clone(),
                None => {
                    let storage = Storage::empty(lease, config)?;
                    new_maps.insert(number, storage.maps.take().expect("it is new"));
                    TableState::new(table, storage)
                }
            };
            state.want(Setup::new(saved.next_config())?);
            tables.insert(state);
            numbers.push(number);
        }
        Ok((tables, numbers))
    }

    /// Applies what `stage` has of the `newest` save's tables.
    fn apply(&mut self, folder: &Path, stage: &Stage<'_>, newest: &[SavedTable]) -> Result<()> {
        let (seed, mut new_maps) = (stage.contents.seed, BTreeMap::new());
        let (mut tables, numbers) = self.arrange(seed, newest, &mut new_maps)?;
        let (attempt, old) = (self.timeline.attempt(), &self.state.lease);

        // Every map begins the attempt, so that none keeps the rows of one that failed.
        let mut appliers = BTreeMap::new();
        for (&number, maps) in self.maps.iter_mut().chain(&mut new_maps) {
            appliers.insert(
                number,
                TableApplier::new(Editor::begin(&mut maps.rows, &attempt)?),
            );
        }
        for (file, pieces) in stage.files() {
            file.read(folder, |listed| {
                let tensors = listed.tensors()?;
                pieces.into_iter().try_for_each(|piece| {
                    let (part, number) = (
                        PartReader::new(file, &tensors, piece),
                        numbers[piece.number],
                    );
                    let applier = appliers.get_mut(&number).expect("the table has a map");
                    applier.apply(&part, &tables[number].storage, piece.table.is_full)
                })
            })?;
        }
        for (position, &number) in numbers.iter().enumerate() {
            if let Some((saved, applier)) = stage.table(position).zip(appliers.get_mut(&number)) {
                if saved.is_full {
                    applier.remove_the_rest(tables[number].storage.rows.at(old))?;
                }
                stage.check_count(
                    folder,
                    &saved.settings.name,
                    saved.rows,
                    applier.editor.len(),
                )?;
            }
        }
        for &number in &numbers {
            let maps = new_maps.get(&number).or(self.maps.get(&number));
            let (rows, state) = (&maps.expect("the table has a map").rows, &tables[number]);
            // A table that has lost a third of its rows at once gives their memory back.
            let has_shrunk = 3 * rows.rows() < 2 * state.progress.stats.rows;
            let copy = has_shrunk
                .then(|| rows.duplicate())
                .transpose()?
                .map(|rows| Maps {
                    rows,
                    waiting: None,
                });
            let mut progress = Progress::default();
            progress.count(copy.as_ref().map_or(rows, |copy| &copy.rows), None);
            let storage = copy
                .as_ref()
                .map(|copy| Storage::of(state.storage.setup.clone(), copy).into());
            tables.advance(number, &progress, storage.as_ref());
            new_maps.extend(copy.map(|copy| (number, copy)));
        }

        let lease = attempt.publish();
        self.replace_tables(tables, new_maps);
        let state = &mut self.state;
        (state.lease, state.seed, state.identity.run) = (lease, seed, stage.save.run());
        state.origin = Some(Arc::new(stage.origin(state)));
        Ok(())
    }

    fn replace_tables(&mut self, tables: Tables, new_maps: BTreeMap<usize, Maps>) {
        let is_dropped = |table: &Table| tables.get(table.0.number).is_none();
        self.dropped
            .retain(|table| is_dropped(table) && Arc::strong_count(&table.0) > 1);
        let ours = self.state.tables.iter().map(|state| &state.table);
        self.dropped
            .extend(ours.filter(|table| is_dropped(table)).cloned());
        self.maps.retain(|number, maps| {
            let is_kept = tables.get(*number).is_some() && !new_maps.contains_key(number);
            if !is_kept {
                self.retired.add(maps.rows.versions());
            }
            is_kept
        });
        self.maps.extend(new_maps);
        self.state.tables = tables;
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
            part.weights(&ids, &storage.setup.config)?,
            storage.setup.format.weight_bytes(),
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
