//! Serves a folder that another process saves to.
//!
//! A follower is a store whose only writer is `poll`, and it applies each save as one step, by the protocol
//! of [`versions`](crate::embedding::versions). So a file that turns out to be damaged is a step that failed:
//! no reader has seen it, and the next attempt undoes it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::{cast_slice, cast_slice_mut};

use super::manifest::{Chain, File, Manifest, Part, Save};
use super::read::{self, Ids};
use crate::checkpoint::fault::{Fallible, Fault, refuse};
use crate::checkpoint::format::streamed::Listed;
use crate::embedding::read::StoreSnapshot;
use crate::embedding::state::{Origin, State, TableState};
use crate::embedding::table::{Table, TableShard};
use crate::embedding::versions::{Editor, Lease, Timeline};
use crate::error::{Error, Result};
use crate::sync::{ArcCell, SchedulingPoint};

/// Serves the newest save in a [folder](crate::embedding::StoreFolder), and keeps up with a trainer that saves there.
///
/// One thread [polls](Self::poll) while any number take [snapshots](Self::snapshot). Each snapshot is exactly
/// one saved step. A follower holds only weights, and changes nothing in the folder.
///
/// ```
/// use tensorhold::embedding::{EmbeddingStore, StoreFolder, StoreFollower, TableConfig};
/// # let path = tempfile::tempdir().unwrap();
/// # let store = EmbeddingStore::new(1);
/// # store.add_table("items", TableConfig::new(16))?;
/// # StoreFolder::open(&path)?.save(&store.snapshot())?;
///
/// let follower = StoreFollower::open(&path)?;
/// let items = follower.table("items")?;
/// if follower.poll()? {
///     println!("now at step {}", follower.snapshot().step());
/// }
/// let rows = follower.snapshot().lookup(&items, &[42])?;
/// # Ok::<(), tensorhold::Error>(())
/// ```
pub struct StoreFollower {
    path: PathBuf,
    state: ArcCell<State>,
    writer: Mutex<Writer>,
    point: SchedulingPoint,
}

/// What the one running poll owns.
struct Writer {
    timeline: Timeline,
    /// By the table's number.
    shards: Vec<Vec<TableShard>>,
    /// The file of the dense weights that are being served.
    dense: Option<File>,
}

impl StoreFollower {
    /// Loads the newest save in the folder at `path`. If there is none yet, the follower has no table until a
    /// [`poll`](Self::poll) finds one.
    ///
    /// # Errors
    ///
    /// Those of `poll`, and [`Error::Io`] if there is no such folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path =
            std::path::absolute(&path).map_err(|cause| Fault::Io(cause).loading(path.as_ref()))?;
        let (timeline, lease) = Timeline::new(0);
        let origin = Some(Arc::new(Origin {
            is_followed: true,
            ..Origin::default()
        }));
        let follower = Self {
            path,
            state: ArcCell::new(State {
                origin,
                ..State::empty(lease, 0)
            }),
            writer: Mutex::new(Writer {
                timeline,
                shards: Vec::new(),
                dense: None,
            }),
            point: SchedulingPoint::new(),
        };
        follower.poll().map(|_| follower)
    }

    /// Applies the saves that are new, each as one step, and says whether there were any.
    ///
    /// It starts from the newest full save unless it has that already, and takes memory only for the rows that
    /// differ. Its [`Table`]s stay valid. If the trainer goes back to an earlier step, so does the follower.
    ///
    /// **Not lock-free:** it waits for the disk, and for any other `poll`. It holds up no reader.
    ///
    /// # Errors
    ///
    /// [`Error::Io`] for a file that is missing or cannot be read, and [`Error::Checkpoint`] for one that is
    /// damaged or foreign, or for a save that lacks a table that is being served. Both name the file. Also
    /// [`Error::Exhausted`]. The follower goes on serving the last save that it could apply, and the next
    /// `poll` tries again.
    pub fn poll(&self) -> Result<bool> {
        // A panic leaves what an error does.
        let mut writer = self.writer.lock().unwrap_or_else(PoisonError::into_inner);
        let before = self.snapshot().0.lease.step();
        Manifest::load_with(&self.path, |manifest| {
            let (served, has_tables) = self.state.read(|state| {
                (
                    state.origin.as_ref().map(|origin| origin.id),
                    !state.tables.is_empty(),
                )
            });
            let Some(chain) = manifest.chains.last() else {
                let gone = || Fault::Refused("its saves have gone".into()).loading(&self.path);
                return if has_tables { Err(gone()) } else { Ok(()) };
            };
            let served = chain
                .saves
                .iter()
                .rposition(|save| Some(save.id.0) == served);
            (served.map_or(0, |position| position + 1)..chain.saves.len()).try_for_each(
                |position| {
                    let next = writer.apply(&self.path, &self.state.load(), chain, position)?;
                    self.point.reach();
                    self.state.swap(next);
                    Ok(())
                },
            )
        })?;
        Ok(self.snapshot().0.lease.step() != before)
    }

    /// The newest save that has been applied.
    ///
    /// **Progress:** lock-free, O(1).
    pub fn snapshot(&self) -> StoreSnapshot {
        self.point.reach();
        StoreSnapshot(self.state.load())
    }

    /// The table named `name`.
    ///
    /// # Errors
    ///
    /// [`Error::NoSuchTable`] if the saves so far have none.
    pub fn table(&self, name: &str) -> Result<Table> {
        self.snapshot()
            .0
            .table(name)
            .cloned()
            .ok_or_else(|| Error::NoSuchTable { name: name.into() })
    }
}

impl Writer {
    /// The state after the save at `position`, which is a full one or the next after `old`.
    fn apply(
        &mut self,
        folder: &Path,
        old: &State,
        chain: &Chain,
        position: usize,
    ) -> Result<State> {
        let save = &chain.saves[position];
        check_tables(old, chain, save).map_err(|fault| fault.loading(folder))?;
        let mut tables = old.tables.clone();
        self.shards.truncate(tables.len()); // Any others are a failed attempt's.
        for (number, settings) in chain.tables[..save.tables.len()]
            .iter()
            .enumerate()
            .skip(tables.len())
        {
            let table = Table::new(
                &old.lease,
                chain.seed,
                number,
                &settings.name,
                settings.config_for_serving(),
            )?;
            self.shards
                .push(table.0.shards.take().expect("the table is new"));
            tables.push(TableState::new(table));
        }
        let dense = match save.dense == self.dense {
            true => old.dense.clone(),
            false => read::dense(folder, save)?,
        };

        let attempt = self.timeline.attempt();
        for ((state, shards), saved) in tables.iter_mut().zip(&mut self.shards).zip(&save.tables) {
            let editors = shards.iter_mut().map(|shard| shard.rows.begin(&attempt));
            let mut editors = editors.collect::<Result<Vec<_>>>()?;
            let replaced = (position == 0).then_some(&old.lease);
            for part in &saved.parts {
                part.file.read(folder, |file| {
                    apply_part(file, part, &state.table, replaced, &mut editors)
                })?;
            }
            state.count(shards);
            read::check_count(folder, state.table.name(), saved.rows, state.stats.rows)?;
        }
        self.dense.clone_from(&save.dense);
        let (seed, origin) = (chain.seed, Some(Arc::new(read::origin(save, None, true))));
        Ok(State {
            lease: attempt.publish(),
            tables,
            dense,
            seed,
            origin,
        })
    }
}

/// Refuses a save that the handles on `old`'s tables could not read.
fn check_tables(old: &State, chain: &Chain, save: &Save) -> Fallible<()> {
    let mut saved = chain.tables[..save.tables.len()].iter();
    for TableState { table, .. } in &old.tables {
        if saved.next().is_none_or(|saved| {
            saved.name != table.name() || saved.config_for_serving() != table.0.config
        }) {
            let (step, name) = (save.step, table.name());
            refuse!(
                "its save of step {step} is of another model: table `{name}` is missing, or has another \
                 position, width or type; open a new follower for it"
            );
        }
    }
    Ok(())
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
        let (mut absent, mut kept) = (Vec::new(), 0);
        if let Some(lease) = replaces {
            let sort = |id| match ids.binary_search(&id) {
                Ok(_) => kept += 1,
                Err(_) => absent.push(id),
            };
            table
                .0
                .rows
                .read(lease, |view| view.for_each_id(shard, sort));
        }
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
        absent
            .iter()
            .chain(removed.of(shard))
            .try_for_each(|&id| editor.cursor(id).remove())?;
    }
    Ok(())
}

impl fmt::Debug for StoreFollower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut follower = f.debug_struct("StoreFollower");
        follower
            .field("path", &self.path)
            .field("newest", &self.snapshot())
            .finish()
    }
}
