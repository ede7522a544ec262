//! Applies saves to a follower's tables.
//!
//! Each save is one step, by the protocol of [`versions`](crate::embedding::versions). So a file that turns out
//! to be damaged is a step that failed: no reader has seen it, and the next attempt undoes it.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use foldhash::HashMap;

use super::format::{Save, SavedTable};
use super::read::{PartReader, Stage};
use crate::checkpoint::fault::{Fallible, refuse};
use crate::embedding::config::TableConfig;
use crate::embedding::state::{State, TableState};
use crate::embedding::table::{Table, TableShard};
use crate::embedding::versions::{Editor, Lease, Timeline};
use crate::error::Result;

/// The one writer of a follower's tables.
pub(super) struct Applier {
    timeline: Timeline,
    /// By the table's number.
    shards: Vec<Vec<TableShard>>,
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
            shards: Vec::new(),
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
        for TableState { table, .. } in &self.state.tables {
            let (name, ours) = (table.name(), describe(&table.0.config));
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
        self.shards.truncate(tables.len()); // Any others are a failed attempt's.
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
                let table = Table::new(
                    old,
                    seed,
                    tables.len(),
                    &settings.name,
                    settings.config_for_serving(),
                )?;
                self.shards
                    .push(table.0.shards.take().expect("the table is new"));
                tables.push(TableState::new(table));
            }
        }

        let attempt = self.timeline.attempt();
        let editors = self.shards.iter_mut().map(|shards| {
            shards
                .iter_mut()
                .map(|shard| shard.rows.begin(&attempt))
                .collect()
        });
        let mut editors = editors.collect::<Result<Vec<Vec<_>>>>()?;
        for (file, pieces) in stage.files() {
            file.read(folder, |listed| {
                let tensors = listed.tensors()?;
                pieces.into_iter().try_for_each(|piece| {
                    let (part, number) = (
                        PartReader::new(file, &tensors, piece),
                        numbers[piece.number],
                    );
                    let (table, replaces) =
                        (&tables[number].table, piece.table.is_full.then_some(old));
                    apply_part(
                        &part,
                        piece.part.shards.clone(),
                        table,
                        replaces,
                        &mut editors[number],
                    )
                })
            })?;
        }
        for (position, &number) in numbers.iter().enumerate() {
            let Some(saved) = stage.table(position).filter(|saved| saved.is_full) else {
                continue;
            };
            for (shard, editor) in editors[number].iter_mut().enumerate() {
                if !saved.parts.iter().any(|part| part.shards.contains(&shard)) {
                    remove(
                        editor,
                        &compare(&tables[number].table, Some(old), shard, &[]).0,
                    )?;
                }
            }
        }
        for (position, &number) in numbers.iter().enumerate() {
            let state = &mut tables[number];
            state.count(&self.shards[number]);
            if let Some(saved) = stage.table(position) {
                stage.check_count(folder, state.table.name(), saved.rows, state.stats.rows)?;
            }
        }
        let state = &mut self.state;
        (state.lease, state.tables, state.seed) = (attempt.publish(), tables, seed);
        state.origin = Some(Arc::new(stage.origin(None)));
        Ok(())
    }
}

/// A part of a full table has a lease on the step that it `replaces`, whose other rows go.
fn apply_part(
    part: &PartReader<'_>,
    shards: Range<usize>,
    table: &Table,
    replaces: Option<&Lease>,
    editors: &mut [Editor<'_>],
) -> Fallible<()> {
    let (ids, removed) = (part.ids("ids")?, part.ids("removed")?);
    let (mut weights, range) = (
        part.weights(&ids, &table.0.config)?,
        table.0.format.weight_bytes(),
    );
    let mut row = vec![0_u8; range.len()];
    for shard in shards {
        let (ids, editor) = (ids.of(shard), &mut editors[shard]);
        let (absent, kept) = compare(table, replaces, shard, ids);
        editor.reserve(ids.len() - kept)?;
        editor.for_each(ids, table.0.format.words, |_, cursor| {
            weights.read(&mut row)?;
            if cursor
                .get()
                .is_none_or(|old| cast_slice::<_, u8>(old)[range.clone()] != row)
            {
                cast_slice_mut(cursor.put()?.1)[range.clone()].copy_from_slice(&row);
            }
            Fallible::Ok(())
        })?;
        remove(editor, &absent)?;
        remove(editor, removed.of(shard))?;
    }
    Ok(())
}

/// Of the ids in one shard of a `replaced` step: those that `ids` lacks, and how many it has.
fn compare(
    table: &Table,
    replaced: Option<&Lease>,
    shard: usize,
    ids: &[u64],
) -> (Vec<u64>, usize) {
    let (mut absent, mut kept) = (Vec::new(), 0);
    let sort = |id| match ids.binary_search(&id) {
        Ok(_) => kept += 1,
        Err(_) => absent.push(id),
    };
    if let Some(lease) = replaced {
        table
            .0
            .rows
            .read(lease, |view| view.for_each_id(shard, sort));
    }
    (absent, kept)
}

fn remove(editor: &mut Editor<'_>, ids: &[u64]) -> Result<()> {
    ids.iter().try_for_each(|&id| editor.cursor(id).remove())
}
