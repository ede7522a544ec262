//! Applies saves to a follower's tables.
//!
//! Each save is one step, by the protocol of [`versions`](crate::embedding::versions). So a file that turns out
//! to be damaged is a step that failed: no reader has seen it, and the next attempt undoes it.

use std::path::Path;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};

use super::manifest::{Chain, File, Part};
use super::read::{self, Ids};
use crate::checkpoint::fault::{Fallible, refuse};
use crate::checkpoint::format::streamed::Listed;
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
    /// That save's dense file.
    pub(super) dense: Option<File>,
    /// False if that save lacks some of the tables, which a later delta of its chain adds.
    pub(super) has_all_tables: bool,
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
            dense: None,
            has_all_tables: true,
        }
    }

    /// Applies the saves of `chain` that it lacks, up to the first that fails.
    pub(super) fn catch_up(&mut self, folder: &Path, chain: &Chain) -> Result<()> {
        self.check_tables(chain)
            .map_err(|fault| fault.loading(folder))?;
        let applied = self.state.origin.as_ref().map(|origin| origin.base.id);
        let applied = chain
            .saves
            .iter()
            .rposition(|save| Some(save.id.0) == applied);
        let mut new = applied.map_or(0, |position| position + 1)..chain.saves.len();
        new.try_for_each(|position| self.apply(folder, chain, position))
    }

    /// Refuses a chain that the handles on our tables could not read.
    fn check_tables(&self, chain: &Chain) -> Fallible<()> {
        for (number, TableState { table, .. }) in self.state.tables.iter().enumerate() {
            let describe = |name: &str, config: &TableConfig| {
                format!("`{name}`, with {} of {}", config.dim, config.dtype)
            };
            let ours = describe(table.name(), &table.0.config);
            let theirs = chain
                .tables
                .get(number)
                .map(|saved| describe(&saved.name, &saved.config()));
            if theirs.as_ref() != Some(&ours) {
                let theirs = theirs.as_deref().unwrap_or("missing");
                refuse!(
                    "it has another model, which needs a new follower: table {number} was {ours}, and is now {theirs}"
                );
            }
        }
        Ok(())
    }

    fn apply(&mut self, folder: &Path, chain: &Chain, position: usize) -> Result<()> {
        let (save, old) = (&chain.saves[position], &self.state.lease);
        let mut tables = self.state.tables.clone();
        self.shards.truncate(tables.len()); // Any others are a failed attempt's.
        for number in tables.len()..save.tables.len() {
            let settings = &chain.tables[number];
            let table = Table::new(
                old,
                chain.seed,
                number,
                &settings.name,
                settings.config_for_serving(),
            )?;
            self.shards
                .push(table.0.shards.take().expect("the table is new"));
            tables.push(TableState::new(table));
        }

        let (attempt, replaced) = (self.timeline.attempt(), (position == 0).then_some(old));
        for (number, (state, shards)) in tables.iter_mut().zip(&mut self.shards).enumerate() {
            let (table, saved) = (&state.table, save.tables.get(number));
            let editors = shards.iter_mut().map(|shard| shard.rows.begin(&attempt));
            let mut editors = editors.collect::<Result<Vec<_>>>()?;
            for part in saved.into_iter().flat_map(|saved| &saved.parts) {
                part.file.read(folder, |file| {
                    apply_part(file, part, table, replaced, &mut editors)
                })?;
            }
            for (shard, editor) in editors.iter_mut().enumerate().filter(|_| saved.is_none()) {
                remove(editor, &compare(table, replaced, shard, &[]).0)?;
            }
            state.count(shards);
            read::check_count(
                folder,
                state.table.name(),
                saved.map_or(0, |saved| saved.rows),
                state.stats.rows,
            )?;
        }
        (self.dense, self.has_all_tables) = (save.dense.clone(), save.tables.len() == tables.len());
        let state = &mut self.state;
        (state.lease, state.tables, state.seed) = (attempt.publish(), tables, chain.seed);
        state.origin = Some(Arc::new(read::origin(save, None)));
        Ok(())
    }
}

/// A full save has a lease on the step that it `replaces`, whose other rows go.
fn apply_part(
    file: &Listed,
    part: &Part,
    table: &Table,
    replaces: Option<&Lease>,
    editors: &mut [Editor<'_>],
) -> Fallible<()> {
    let (ids, removed) = (
        Ids::read(file, "ids", &part.shards)?,
        Ids::read(file, "removed", &part.shards)?,
    );
    let (mut weights, range) = (
        ids.weights(file, &table.0.config)?,
        table.0.format.weight_bytes(),
    );
    let mut row = vec![0_u8; range.len()];
    for shard in part.shards.clone() {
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
