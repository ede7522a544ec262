//! Copies tables from another store into one that is being restored.

use crate::embedding::policy::frequency::Traffic;
use crate::embedding::savable;
use crate::embedding::state::{Progress, State, TableState};
use crate::embedding::table::{Maps, Storage, Table};
use crate::embedding::versions::{Listing, Loading, RowMap, SHARDS, Step};
use crate::error::Result;

/// Copies into `state` the tables of `other` that it lacks. Each row keeps its age in steps, unless
/// that would make it older than the restored store.
pub(super) fn carry(other: &State, state: &mut State) -> Result<()> {
    for theirs in other.tables.iter() {
        if state.table(theirs.table.name()).is_none() {
            savable::check_table(state, theirs.table.name())?;
            let table = copy(other, theirs, state)?;
            state.tables.insert(table);
        }
    }
    Ok(())
}

/// Copies the table `theirs` of the store `other`, and shifts its step numbers to those of `state`.
fn copy(other: &State, theirs: &TableState, state: &State) -> Result<TableState> {
    let (setup, mut clock) = (&theirs.storage.setup, theirs.progress.clock.clone());
    if setup.config.frozen {
        clock.prolong_pause(other.step());
    }
    let now = clock.time_of(other.step());
    let ours = |step: Step| {
        let age = now - clock.time_of(step);
        state.step().earlier_by(age).unwrap_or(Step::ZERO)
    };
    let copy = |source: &RowMap| {
        let mut rows = Listing::since(source.at(&other.lease), Step::ZERO)?;
        let (mut map, mut listed) = (Loading::new(&state.lease, source.words())?, Vec::new());
        for shard in 0..SHARDS {
            listed.clear();
            rows.take(shard, &mut listed)?;
            let (ids, steps): (Vec<_>, Vec<_>) = listed
                .iter()
                .map(|row| (row.id, ours(row.made).max(Step::new(1))))
                .unzip();
            map.put(&ids, &steps, |position, row| {
                row.words.copy_from_slice(listed[position].row.words);
                *row.extra = *listed[position].row.extra;
            })?;
        }
        Ok(map.finish())
    };
    let waiting: Option<Result<_>> = theirs.storage.waiting.as_deref().map(copy);
    let mut maps = Maps {
        rows: copy(&theirs.storage.rows)?,
        waiting: waiting.transpose()?,
    };
    maps.order_for(&setup.config)?;

    let Progress {
        updates, traffic, ..
    } = theirs.progress;
    let mut progress = Progress {
        updates,
        traffic: Traffic {
            since: ours(traffic.since),
            ..traffic
        },
        ..Progress::default()
    };
    if setup.config.frozen && state.step() > Step::ZERO {
        progress.clock.pause(state.step().next(), None);
        progress.clock.prolong_pause(state.step());
    }
    progress.count(&maps.rows, maps.waiting.as_ref());
    let table = Table::new(
        &state.lease,
        state.seed,
        state.tables.end(),
        theirs.table.name(),
        &setup.config,
    )?;
    Ok(TableState {
        is_new: false,
        wanted: theirs.wanted.clone(),
        learning_rate: theirs.learning_rate,
        progress,
        ..TableState::new(table, Storage::owning(setup.clone(), maps))
    })
}
