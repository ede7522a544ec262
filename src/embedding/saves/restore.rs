//! Builds a store from a full save and its deltas, oldest first.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::cast_slice_mut;
use rayon::prelude::*;

use super::carry::carry;
use super::format::{File, Manifest, Newest, Save, SavedTable};
use super::read::{self, PartReader, Piece, Stage};
use crate::checkpoint::fault::{Fallible, refuse};
use crate::checkpoint::format::listed::Tensors;
use crate::embedding::config::Setup;
use crate::embedding::placement::Placement;
use crate::embedding::policy::frequency::{self, Traffic};
use crate::embedding::policy::{Clock, admission};
use crate::embedding::ranks::StoreDescription;
use crate::embedding::read::StoreSnapshot;
use crate::embedding::state::{Progress, State, TableState};
use crate::embedding::store::EmbeddingStore;
use crate::embedding::table::{Maps, Storage, Table, make_maps};
use crate::embedding::versions::{Loading, Step, Timeline};
use crate::error::{Error, Result};
use crate::ranks::{Alone, Group, Transport};
use crate::rows::room;
use crate::sync::with_enough_stack;
use crate::tensor::DType;

impl EmbeddingStore {
    /// Restores the store that was last [saved](crate::embedding::StoreFolder::save) in the folder
    /// at `path`. Given the same commits, it continues bit for bit as the saved store would have.
    /// It belongs to the same run, so it may save to that folder, and takes the folder over when it
    /// does.
    ///
    /// It changes nothing in the folder, and may run while another process saves there.
    ///
    /// **Not lock-free:** it waits for the disk, on the current rayon pool.
    ///
    /// # Errors
    ///
    /// [`Error::NoSuchSave`] if the folder has no save, [`Error::Io`] for a folder or a file that
    /// is missing or cannot be read, and [`Error::Checkpoint`] for a file that is damaged or
    /// foreign. [`Error::Exhausted`] if memory runs out.
    pub fn restore(path: impl AsRef<Path>) -> Result<Self> {
        Self::restore_across(&mut Alone, path, None)
    }

    /// Like [`restore`](Self::restore), for the last save of `step`, which must be one of the
    /// folder's [`steps`](crate::embedding::StoreFolder::steps). Saves of later steps stay in the
    /// folder until retention removes them. The restored save stays until the store has made as
    /// many full saves as retention keeps.
    ///
    /// # Errors
    ///
    /// The errors of `restore`, with [`Error::NoSuchSave`] if the folder has no save of `step`.
    pub fn restore_step(path: impl AsRef<Path>, step: u64) -> Result<Self> {
        Self::restore_across(&mut Alone, path, Some(step))
    }

    /// Restores a [`sharded`](Self::sharded) store, like [`restore`](Self::restore), or like
    /// [`restore_step`](Self::restore_step) if `step` is given. Each rank loads only its own
    /// shards, however many ranks saved them.
    ///
    /// **Not lock-free:** it is collective, and waits for all ranks and for the disk.
    ///
    /// # Errors
    ///
    /// All ranks get the same error. It is an [`Error::Rank`] if any rank has an error of
    /// `restore`, or an [`Error::Invalid`] if the ranks make different calls or find different
    /// saves. An error from the transport itself may reach only some ranks. With a single rank,
    /// errors are not wrapped in `Error::Rank`.
    pub fn restore_across(
        transport: &mut dyn Transport,
        path: impl AsRef<Path>,
        step: Option<u64>,
    ) -> Result<Self> {
        with_enough_stack(|| restore(transport, path.as_ref(), step, None))
    }

    /// Like [`restore`](Self::restore), and also copies in each table of `current` that the save
    /// lacks, with its settings and its optimiser state. Use it to go back to a save from before
    /// those tables were added. If there are such tables and the save is of step 0, the store
    /// starts at step 1.
    ///
    /// # Errors
    ///
    /// The errors of `restore`, and [`Error::Invalid`] if `current` is from a follower or from a
    /// store that is sharded across several ranks.
    pub fn restore_over(path: impl AsRef<Path>, current: &StoreSnapshot) -> Result<Self> {
        if current.0.is_followed || current.0.placement != Placement::WHOLE {
            return Err(Error::invalid(
                "snapshot",
                "it is a follower's or one rank's, so it lacks some of its tables' state",
            ));
        }
        with_enough_stack(|| restore(&mut Alone, path.as_ref(), None, Some(&current.0)))
    }
}

/// Loads this rank's shards, and checks with the other ranks that together they have every row. The
/// tables of `other` that the save lacks are copied in.
fn restore(
    transport: &mut dyn Transport,
    folder: &Path,
    step: Option<u64>,
    other: Option<&State>,
) -> Result<EmbeddingStore> {
    let (placement, mut group) = (Placement::of(transport)?, Group::new(transport)?);
    let load = |newest: &Newest| {
        let saves = find(folder, &newest.manifest, step)?;
        let stages = Stage::read_all(folder, saves, false)?;
        let last = &stages[stages.len() - 1];
        // Step 0 writes no rows, so a store that copies in tables must start at step 1 or later.
        let carries = other.is_some_and(|other| {
            other.tables.iter().any(|theirs| {
                let is_saved = |saved: &SavedTable| saved.settings.name == theirs.table.name();
                !last.contents.tables.iter().any(is_saved)
            })
        });
        let (timeline, lease) = Timeline::new(Step::new(last.save.step.max(carries.into())));
        let mut state = State {
            placement,
            ..State::empty(lease, last.contents.seed)
        };
        state.identity.run = last.save.run();
        load_tables(folder, &stages, &mut state)?;
        state.dense = read::dense(folder, last.save.dense.as_ref())?;
        state.origin = Some(Arc::new(last.origin(&state)));
        other.map(|other| carry(other, &mut state)).transpose()?;
        let listed = Vec::from_iter(
            last.contents
                .tables
                .iter()
                .map(|table| [table.rows, table.waiting]),
        );
        Ok((last.save.id.0, timeline, state, listed))
    };
    let ((timeline, state, listed), received) = group.begin("restore_across", |messages| {
        let (id, timeline, state, listed) = Newest::load_with(folder, load)?;
        for count in state
            .tables
            .iter()
            .flat_map(|table| [table.progress.stats.rows, table.progress.stats.waiting])
        {
            messages.iter_mut().for_each(|to| to.number(count as u64));
        }
        let description =
            StoreDescription::new(&state, true).and(&format!("found the save {id:016x}"));
        Ok((description, (timeline, state, listed)))
    })?;

    for (TableState { table, .. }, listed) in state.tables.iter().zip(listed) {
        for listed in listed {
            let found: u64 = received
                .iter()
                .map(|from| from.number())
                .sum::<Result<_>>()?;
            read::check_count(table.name(), listed, found as usize)
                .map_err(|fault| fault.loading(folder))?;
        }
    }
    Ok(EmbeddingStore::starting_from(timeline, state))
}

/// Returns the saves that are needed to restore `step`, or else the newest save: a full save, and
/// the deltas up to the wanted one.
fn find<'a>(folder: &Path, manifest: &'a Manifest, step: Option<u64>) -> Result<&'a [Save]> {
    for chain in manifest.chains.iter().rev() {
        if let Some(position) = chain
            .iter()
            .rposition(|save| step.is_none_or(|step| step == save.step))
        {
            return Ok(&chain[..=position]);
        }
    }
    let (path, kept) = (folder.into(), manifest.steps());
    Err(Error::NoSuchSave { path, step, kept })
}

/// The maps that a table's rows and its waiting ids are loaded into. Threads read files in
/// parallel, and take the lock to insert rows.
type Loadings = Mutex<(Loading, Option<Loading>)>;

/// Applies the `stages` in order, and adds the resulting tables to `state`.
fn load_tables(folder: &Path, stages: &[Stage<'_>], state: &mut State) -> Result<()> {
    let (saved, ours) = (
        &stages[stages.len() - 1].contents.tables,
        &state.placement.shards(),
    );
    let loading = |table: &SavedTable| {
        make_maps(&table.settings.config(), |words| {
            Loading::new(&state.lease, words)
        })
    };
    let tables = saved
        .iter()
        .map(|table| loading(table).map(Mutex::new))
        .collect::<Result<Vec<_>>>()?;

    for stage in stages {
        let is_ours = |Piece { part, .. }: &Piece<'_>| {
            part.shards.start < ours.end && ours.start < part.shards.end
        };
        let files = Vec::from_iter(
            stage
                .files()
                .filter(|(_, pieces)| pieces.iter().any(is_ours)),
        );
        files.into_par_iter().try_for_each(|(file, pieces)| {
            file.read(folder, |listed| {
                let tensors = listed.tensors()?;
                pieces.into_iter().filter(is_ours).try_for_each(|piece| {
                    load_part(stage, file, &tensors, piece, ours, &tables[piece.number])
                })
            })
        })?;
    }

    let finish = |(loadings, saved): (Loadings, &SavedTable)| {
        let (rows, waiting) = loadings
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner);
        let mut maps = Maps {
            rows: rows.finish(),
            waiting: waiting.map(Loading::finish),
        };
        maps.order_for(&saved.settings.config()).map(|()| maps)
    };
    for (maps, saved) in tables
        .into_par_iter()
        .zip(saved)
        .map(finish)
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .zip(saved)
    {
        let (number, config) = (state.tables.len(), saved.settings.config());
        let table = Table::new(
            &state.lease,
            state.seed,
            number,
            &saved.settings.name,
            &config,
        )?;
        let [since, ids] = saved.traffic;
        let mut progress = Progress {
            updates: saved.updates,
            clock: Clock::with_pauses(&saved.pauses, state.step()).expect("they were checked"),
            traffic: Traffic {
                since: Step::new(since),
                ids,
            },
            ..Default::default()
        };
        progress.count(&maps.rows, maps.waiting.as_ref());
        state.tables.insert(TableState {
            is_new: false,
            learning_rate: saved.learning_rate,
            progress,
            ..TableState::new(table, Storage::owning(Setup::new(config)?, maps))
        });
        if saved.next_settings.is_some() {
            let (restarts, setup) = (
                saved.restarts_optimizer.into(),
                Setup::new(saved.next_config())?,
            );
            state
                .tables
                .reconfigure(number, Setup { restarts, ..setup });
        }
    }
    Ok(())
}

/// Loads the rows, waiting ids and removals of one part, for the ids that are in `shards`.
fn load_part(
    stage: &Stage<'_>,
    file: &File,
    tensors: &Tensors<'_>,
    piece: Piece<'_>,
    shards: &Range<usize>,
    table: &Loadings,
) -> Fallible<()> {
    let (part, step) = (PartReader::new(file, tensors, piece), stage.save.step);
    let config = &piece.table.settings.config();
    let format = config.format()?;
    let (ids, removed) = (part.ids("ids")?, part.ids("removed")?);
    let (steps, mut weights) = (
        part.steps("steps", &ids, step)?,
        part.weights(&ids, config)?,
    );
    let mut state = part.rows("state", DType::F32, &ids, format.state)?;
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
    if counts.contains(&0) || (config.admit_after == 1 && !counts.is_empty()) {
        refuse!("an id waits with the count 0, or in a table that admits at once");
    }
    let frequencies = format
        .has_count
        .then(|| part.words("counts", &ids))
        .transpose()?
        .unwrap_or_default();
    if frequencies.iter().any(|&word| word >= frequency::INFINITE) {
        refuse!("a row has a count that is not finite");
    }

    let lock = || table.lock().unwrap_or_else(PoisonError::into_inner);
    let (ours, removed) = (
        ids.positions_of(shards.clone()),
        &removed.0[removed.positions_of(shards.clone())],
    );
    if piece.table.is_full {
        lock().0.reserve(&ids.0[ours.clone()])?;
    }
    // Other ranks' rows are read too, and skipped, because a tensor can only be read in order.
    let (sizes, mut blocks) = (
        [format.weight_bytes(), format.state * size_of::<f32>()],
        [Vec::<u8>::new(), Vec::new()],
    );
    let len = read::block_len(sizes[0] + sizes[1]);
    for block in (0..ids.0.len())
        .step_by(len)
        .map(|start| start..ids.0.len().min(start + len))
    {
        for ((elements, size), bytes) in [&mut weights, &mut state]
            .into_iter()
            .zip(sizes)
            .zip(&mut blocks)
        {
            room::resize(bytes, block.len() * size, "a save's rows")?;
            elements.read(bytes)?;
        }
        let put = ours.start.clamp(block.start, block.end)..ours.end.clamp(block.start, block.end);
        lock()
            .0
            .put(&ids.0[put.clone()], &steps[put.clone()], |position, row| {
                let of = |part: usize| {
                    &blocks[part][(put.start - block.start + position) * sizes[part]..]
                        [..sizes[part]]
                };
                if let Some(count) = format.count_mut(row.words) {
                    *count = frequencies[put.start + position];
                }
                let (weights, state) = format.split_mut(row);
                cast_slice_mut(weights)[..sizes[0]].copy_from_slice(of(0));
                cast_slice_mut(state).copy_from_slice(of(1));
            })?;
    }

    let (rows, waiting) = &mut *lock();
    rows.remove(removed)?;
    if let Some(waiting) = waiting {
        waiting.remove(&ids.0[ours])?;
        waiting.remove(removed)?;
        let ours = waiting_ids.positions_of(shards.clone());
        waiting.put(
            &waiting_ids.0[ours.clone()],
            &waiting_steps[ours.clone()],
            |position, row| {
                (*row.extra, row.words[0]) = (
                    counts[ours.start + position],
                    admission::word_of(classes[ours.start + position]),
                );
            },
        )?;
    }
    Ok(())
}
