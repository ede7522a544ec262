//! Builds a store from a full save and its deltas, oldest first.

use std::path::Path;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use rayon::prelude::*;

use super::format::{File, Manifest, Newest, Save, SavedTable};
use super::read::{self, PartReader, Piece, Stage};
use crate::checkpoint::fault::{Fallible, refuse};
use crate::checkpoint::format::listed::Tensors;
use crate::embedding::admission::{self, WAITING_WORDS};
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
    /// same commits then give the same bits as they would have given that store. It belongs to the same
    /// run, so it may save to that folder, and takes the folder over when it does.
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
    /// [`steps`](crate::embedding::StoreFolder::steps). Later saves stay until retention removes them,
    /// and this one until the store has made as many full saves as retention keeps.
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
    let load = |newest: &Newest| {
        let saves = find(&newest.manifest, step).map_err(|fault| fault.loading(folder))?;
        let stages = Stage::read_all(folder, saves, false)?;
        let last = &stages[stages.len() - 1];
        let (timeline, lease) = Timeline::new(last.save.step);
        let mut state = State {
            placement,
            ..State::empty(lease, last.contents.seed)
        };
        state.identity.run = last.save.run();
        state.tables = load_tables(folder, &stages, &state)?;
        state.dense = read::dense(folder, last.save.dense.as_ref())?;
        state.origin = Some(Arc::new(last.origin(state.dense.as_ref())));
        let listed = Vec::from_iter(
            last.contents
                .tables
                .iter()
                .map(|table| [table.rows, table.waiting]),
        );
        Ok((last.save.id.0, timeline, state, listed))
    };
    let ((timeline, state, listed), mut received) = group.begin(|messages| {
        let (id, timeline, state, listed) = Newest::load_with(folder, load)?;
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
            read::check_count(table.name(), listed, found as usize)
                .map_err(|fault| fault.loading(folder))?;
        }
    }
    Ok(EmbeddingStore::starting_from(timeline, state))
}

/// The saves from a full one up to the one that is wanted.
fn find(manifest: &Manifest, step: Option<u64>) -> Fallible<&[Save]> {
    for chain in manifest.chains.iter().rev() {
        if let Some(position) = chain
            .iter()
            .rposition(|save| step.is_none_or(|step| step == save.step))
        {
            return Ok(&chain[..=position]);
        }
    }
    match (step, manifest.steps()) {
        (Some(step), steps) if !steps.is_empty() => {
            refuse!("it has no save of step {step}, only of {steps:?}")
        }
        _ => refuse!("it has no save of a store"),
    }
}

/// The rows and the waiting ids of one shard.
type Maps<'a> = (LoadingShard<'a>, LoadingShard<'a>);

fn load_tables(folder: &Path, stages: &[Stage<'_>], state: &State) -> Result<Vec<TableState>> {
    let saved = &stages[stages.len() - 1].contents.tables;
    let loading = |table: &SavedTable| {
        let words = [table.settings.config().format()?.words, WAITING_WORDS];
        Ok(words.map(|words| Loading::new(&state.lease, words)))
    };
    let mut tables = saved.iter().map(loading).collect::<Result<Vec<_>>>()?;

    for stage in stages {
        let ours = |(shard, maps)| state.placement.shards().contains(&shard).then_some(maps);
        let shards = tables
            .iter_mut()
            .map(|[rows, waiting]| rows.shards().zip(waiting.shards()));
        let mut shards =
            Vec::from_iter(shards.map(|maps| Vec::from_iter(maps.enumerate().map(ours))));
        let mut with_maps = |piece: Piece<'_>| {
            let maps = &mut shards[piece.number][piece.part.shards.clone()];
            Vec::from_iter(maps.iter_mut().map(Option::take))
        };
        let jobs = stage.files().map(|(file, pieces)| {
            let pieces = pieces.into_iter().map(|piece| (piece, with_maps(piece)));
            (
                file,
                Vec::from_iter(pieces.filter(|(_, maps)| maps.iter().any(Option::is_some))),
            )
        });
        let jobs = Vec::from_iter(jobs.filter(|(_, pieces)| !pieces.is_empty()));
        let outcomes = jobs.into_par_iter().map(|(file, pieces)| {
            file.read(folder, |listed| {
                let tensors = listed.tensors()?;
                pieces
                    .into_iter()
                    .try_for_each(|(piece, maps)| load_part(stage, file, &tensors, piece, maps))
            })
        });
        outcomes.collect::<Result<()>>()?;
    }

    let finish = |(number, ([rows, waiting], saved)): (usize, ([Loading; 2], &SavedTable))| {
        let (name, config) = (&saved.settings.name, saved.settings.config());
        let maps = [
            rows.finish(config.row_limits())?,
            waiting.finish(config.waiting_limits())?,
        ];
        let mut table = TableState::new(Table::with_maps(
            &state.lease,
            state.seed,
            number,
            name,
            config,
            maps,
        )?);
        (table.learning_rate, table.updates) = (saved.learning_rate, saved.updates);
        let shards = table.table.0.shards.take().expect("the table is new");
        table.count(&shards);
        table.table.0.shards.put(shards);
        Ok(table)
    };
    tables
        .into_iter()
        .zip(saved)
        .enumerate()
        .map(finish)
        .collect()
}

/// `maps` has an entry for each of the part's shards, which is empty unless the shard is this rank's.
fn load_part(
    stage: &Stage<'_>,
    file: &File,
    tensors: &Tensors<'_>,
    piece: Piece<'_>,
    maps: Vec<Option<Maps<'_>>>,
) -> Fallible<()> {
    let (part, step) = (PartReader::new(file, tensors, piece), stage.save.step);
    let (config, shards) = (&piece.table.settings.config(), &piece.part.shards);
    let format = config.format()?;
    let (ids, removed) = (part.ids("ids")?, part.ids("removed")?);
    let (steps, mut weights) = (
        part.steps("steps", &ids, step)?,
        part.weights(&ids, config)?,
    );
    let mut state = part.rows("state", DType::F32, &ids, format.state.len())?;
    let waiting_ids = part.ids("waiting.ids")?;
    let waiting_steps = part.steps("waiting.steps", &waiting_ids, step)?;
    let counts = part.words("waiting.counts", &waiting_ids)?;
    let classes = if file.is_of_version_1() {
        let drawn = waiting_ids.0.iter().zip(&waiting_steps);
        drawn
            .map(|(&id, &step)| admission::draw_class(step, id))
            .collect()
    } else {
        part.words("waiting.classes", &waiting_ids)?
    };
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
            // They are read all the same, since a tensor is read in order.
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
            words?.copy_from_slice(&[counts[position], classes[position]]);
        }
    }
    Ok(())
}
