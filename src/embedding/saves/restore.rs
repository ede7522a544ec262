//! Builds a store from a full save and its deltas, oldest first, a table at a time.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use rayon::prelude::*;

use super::manifest::{Chain, Manifest, Save};
use super::read::{self, Ids};
use crate::checkpoint::fault::{Fallible, refuse};
use crate::checkpoint::format::streamed::Listed;
use crate::embedding::config::TableConfig;
use crate::embedding::ranks::{Alone, Group, Transport, describe};
use crate::embedding::state::{State, TableState};
use crate::embedding::store::EmbeddingStore;
use crate::embedding::table::Table;
use crate::embedding::versions::{Loading, LoadingShard, Timeline};
use crate::error::Result;
use crate::sync::with_enough_stack;
use crate::tensor::DType;

/// How many ids ahead of the one that is being put are prefetched.
const LOOKAHEAD: usize = 8;

impl EmbeddingStore {
    /// The store as it was last [saved](crate::embedding::StoreFolder::save) in the folder at `path`. The
    /// same commits then give the same bits as they would have given that store.
    ///
    /// It changes nothing in the folder, and may run while another process saves there.
    ///
    /// **Not lock-free:** it waits for the disk, on the current rayon pool.
    ///
    /// # Errors
    ///
    /// [`Error::Io`](crate::Error::Io) for a file that is missing or cannot be read, and
    /// [`Error::Checkpoint`](crate::Error::Checkpoint) for one that is damaged or foreign, or if the folder has no save.
    /// Both name the file. [`Error::Exhausted`](crate::Error::Exhausted) if memory runs out.
    pub fn restore(path: impl AsRef<Path>) -> Result<Self> {
        Self::restore_across(&mut Alone, path, None)
    }

    /// Like [`restore`](Self::restore), for the last save of `step`, which is one of the folder's
    /// [`steps`](crate::embedding::StoreFolder::steps). Later saves stay until retention removes them.
    ///
    /// # Errors
    ///
    /// Also [`Error::Checkpoint`](crate::Error::Checkpoint) if the folder has no such save.
    pub fn restore_step(path: impl AsRef<Path>, step: u64) -> Result<Self> {
        Self::restore_across(&mut Alone, path, Some(step))
    }

    /// Like [`restore`](Self::restore), or [`restore_step`](Self::restore_step) if it is given a `step`, as a
    /// [`sharded`](Self::sharded) store. Each rank loads only its shards, however many ranks saved them.
    ///
    /// **Not lock-free:** it is collective, and waits for all ranks and for the disk.
    ///
    /// # Errors
    ///
    /// All ranks get the same: an error of `restore` as an [`Error::Rank`](crate::Error::Rank), or
    /// [`Error::Invalid`](crate::Error::Invalid) if they make different calls or find different saves. An error of
    /// the transport's own may reach only some. One rank alone gives its errors as they are.
    pub fn restore_across(
        transport: &mut dyn Transport,
        path: impl AsRef<Path>,
        step: Option<u64>,
    ) -> Result<Self> {
        with_enough_stack(|| restore(&mut Group::new(transport)?, path.as_ref(), step))
    }
}

fn restore(group: &mut Group<'_>, folder: &Path, step: Option<u64>) -> Result<EmbeddingStore> {
    let placement = group.placement;
    let load = |manifest: &Manifest| {
        let (chain, saves) = find(manifest, step).map_err(|fault| fault.loading(folder))?;
        let save = &saves[saves.len() - 1];
        let (timeline, lease) = Timeline::new(save.step);
        let mut state = State {
            placement,
            ..State::empty(lease, chain.seed)
        };
        for number in 0..save.tables.len() {
            state
                .tables
                .push(load_table(folder, chain, saves, number, &state)?);
        }
        state.dense = read::dense(folder, save.dense.as_ref())?;
        state.origin = Some(Arc::new(read::origin(save, state.dense.as_ref())));
        let listed = Vec::from_iter(save.tables.iter().map(|table| [table.rows, table.waiting]));
        Ok((save.id.0, timeline, state, listed))
    };
    let ((timeline, state, listed), mut received) = group.begin(|messages| {
        let (id, timeline, state, listed) = Manifest::load_with(folder, load)?;
        for count in state
            .tables
            .iter()
            .flat_map(|table| [table.stats.rows, table.stats.waiting])
        {
            messages.iter_mut().for_each(|to| to.number(count as u64));
        }
        let description = format!(
            "{}\nfound the save {id:016x}",
            describe("restore_across", &state, true)
        );
        Ok((description, (timeline, state, listed)))
    })?;

    for (TableState { table, .. }, listed) in state.tables.iter().zip(listed) {
        for listed in listed {
            let found: u64 = received
                .iter_mut()
                .map(|from| from.number())
                .sum::<Result<_>>()?;
            read::check_count(folder, table.name(), listed, found as usize)?;
        }
    }
    Ok(EmbeddingStore::starting_from(timeline, state))
}

/// The saves from a full one up to the one that is wanted.
fn find(manifest: &Manifest, step: Option<u64>) -> Fallible<(&Chain, &[Save])> {
    for chain in manifest.chains.iter().rev() {
        if let Some(position) = chain
            .saves
            .iter()
            .rposition(|save| step.is_none_or(|step| step == save.step))
        {
            return Ok((chain, &chain.saves[..=position]));
        }
    }
    match (step, manifest.steps()) {
        (Some(step), steps) if !steps.is_empty() => {
            refuse!("it has no save of step {step}, only of {steps:?}")
        }
        _ => refuse!("it has no save of a store"),
    }
}

fn load_table(
    folder: &Path,
    chain: &Chain,
    saves: &[Save],
    number: usize,
    State {
        lease, placement, ..
    }: &State,
) -> Result<TableState> {
    let (name, config) = (&chain.tables[number].name, chain.tables[number].config());
    let (mut rows, mut waiting) = (
        Loading::new(lease, config.format()?.words),
        Loading::new(lease, 1),
    );
    for save in saves {
        let ours = |(shard, maps)| placement.shards().contains(&shard).then_some(maps);
        let mut maps = Vec::from_iter(rows.shards().zip(waiting.shards()).enumerate().map(ours));
        let parts = save
            .tables
            .get(number)
            .into_iter()
            .flat_map(|table| &table.parts);
        let jobs = parts.map(|part| {
            (
                part,
                Vec::from_iter(maps[part.shards.clone()].iter_mut().map(Option::take)),
            )
        });
        let jobs = Vec::from_iter(jobs.filter(|(_, maps)| maps.iter().any(Option::is_some)));
        let outcomes = jobs.into_par_iter().map(|(part, maps)| {
            part.file.read(folder, |file| {
                load_part(file, &part.shards, maps, &config, save.step)
            })
        });
        outcomes.collect::<Result<()>>()?;
    }

    let saved = &saves[saves.len() - 1].tables[number];
    let maps = [
        rows.finish(config.row_limits())?,
        waiting.finish(config.waiting_limits())?,
    ];
    let mut state = TableState::new(Table::with_maps(
        lease, chain.seed, number, name, config, maps,
    )?);
    (state.learning_rate, state.updates) = (saved.learning_rate, saved.updates);
    let shards = state.table.0.shards.take().expect("the table is new");
    state.count(&shards);
    state.table.0.shards.put(shards);
    Ok(state)
}

/// `maps` has the rows and the waiting ids of each of `shards` that is this rank's.
fn load_part(
    file: &Listed,
    shards: &Range<usize>,
    maps: Vec<Option<(LoadingShard<'_>, LoadingShard<'_>)>>,
    config: &TableConfig,
    step: u64,
) -> Fallible<()> {
    let format = config.format()?;
    let (ids, removed) = (
        Ids::read(file, "ids", shards)?,
        Ids::read(file, "removed", shards)?,
    );
    let (steps, mut weights) = (ids.steps(file, "steps", step)?, ids.weights(file, config)?);
    let mut state = file.tensor(
        "state",
        DType::F32,
        Some(ids.0.len()),
        &[format.state.len()],
    )?;
    let waiting_ids = Ids::read(file, "waiting.ids", shards)?;
    let waiting_steps = waiting_ids.steps(file, "waiting.steps", step)?;
    let counts: Vec<u32> = file.vector("waiting.counts", DType::U32, Some(waiting_ids.0.len()))?;
    if let Some(count) = counts
        .iter()
        .find(|count| !(1..config.admit_after).contains(count))
    {
        refuse!(
            "an id waits with the count {count}, and its table admits at {}",
            config.admit_after
        );
    }

    for (shard, maps) in shards.clone().zip(maps) {
        let Some((mut rows, mut waiting)) = maps else {
            // They are read all the same, since a checksum covers a whole tensor.
            let mut row = vec![0_u8; size_of::<u32>() * format.words];
            for _ in ids.positions_of(shard) {
                weights.read(&mut row[format.weight_bytes()])?;
                state.read(&mut row[format.state_bytes()])?;
            }
            continue;
        };
        let (put, removed) = (ids.of(shard), removed.of(shard));
        rows.reserve(put.len(), removed.len())?;
        waiting.reserve(waiting_ids.of(shard).len(), put.len() + removed.len())?;
        for position in ids.positions_of(shard) {
            ids.0
                .get(position + LOOKAHEAD)
                .inspect(|&&id| rows.prefetch(id));
            let row = rows.put(ids.0[position], steps[position])?;
            let row: &mut [u8] = cast_slice_mut(row);
            weights.read(&mut row[format.weight_bytes()])?;
            state.read(&mut row[format.state_bytes()])?;
        }
        removed.iter().for_each(|&id| rows.remove(id));
        if !waiting.is_empty() {
            put.iter().chain(removed).for_each(|&id| waiting.remove(id));
        }
        for position in waiting_ids.positions_of(shard) {
            let words = waiting.put(waiting_ids.0[position], waiting_steps[position]);
            words?[0] = counts[position];
        }
    }
    Ok(())
}
