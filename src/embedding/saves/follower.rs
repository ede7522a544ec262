//! Serves a folder that another process saves to.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use super::apply::Applier;
use super::manifest::{File, Manifest};
use super::read;
use crate::checkpoint::fault::Fault;
use crate::embedding::read::StoreSnapshot;
use crate::embedding::state::State;
use crate::embedding::table::Table;
use crate::error::{Error, Result};
use crate::sync::{ArcCell, SchedulingPoint, with_enough_stack};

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
    /// With the file of the dense weights that are being served.
    applier: Mutex<(Applier, Option<File>)>,
    point: SchedulingPoint,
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
        let applier = Applier::new();
        let follower = Self {
            path,
            state: ArcCell::new(applier.state.clone()),
            applier: Mutex::new((applier, None)),
            point: SchedulingPoint::new(),
        };
        follower.poll().map(|_| follower)
    }

    /// Applies the saves that are new, each as one step, and then serves the last. It says whether it moved on.
    ///
    /// It starts from the newest full save unless it has that already, and takes memory only for the rows that
    /// differ. Its [`Table`]s stay valid. If the trainer goes back to an earlier step, so does the follower.
    ///
    /// **Not lock-free:** it waits for the disk, and for any other `poll`. It holds up no reader.
    ///
    /// # Errors
    ///
    /// [`Error::Io`] for a file that is missing or cannot be read, and [`Error::Checkpoint`] for one that is
    /// damaged or foreign, and both name it. `Checkpoint` too if the newest save lacks a table that is being served. Also
    /// [`Error::Exhausted`]. The follower goes on serving the last save that it could apply, and the next
    /// `poll` tries again.
    pub fn poll(&self) -> Result<bool> {
        self.point.reach(); // Not under the lock, which a user's model cannot see.
        // A panic leaves what an error does.
        let mut applier = self.applier.lock().unwrap_or_else(PoisonError::into_inner);
        let (applier, dense) = &mut *applier;
        let mut has_moved = false;
        let poll = |manifest: &Manifest| {
            let applied = match manifest.chains.last() {
                Some(chain) => applier.catch_up(&self.path, chain),
                None if applier.state.origin.is_none() => Ok(()),
                None => Err(Fault::Refused("its saves have gone".into()).loading(&self.path)),
            };
            let served = self.serve(applier, dense).map(|is_new| has_moved |= is_new);
            applied.and(served)
        };
        with_enough_stack(|| Manifest::load_with(&self.path, poll))?;
        Ok(has_moved)
    }

    /// Publishes the last save that was applied, and says whether that is new.
    fn serve(&self, applier: &Applier, dense_file: &mut Option<File>) -> Result<bool> {
        let served = self.state.load();
        if served.lease.step() == applier.state.lease.step() || !applier.has_all_tables {
            return Ok(false);
        }
        let dense = match applier.dense == *dense_file {
            true => served.dense.clone(),
            false => read::dense(&self.path, applier.dense.as_ref())?,
        };
        dense_file.clone_from(&applier.dense);
        self.state.swap(State {
            dense,
            ..applier.state.clone()
        });
        Ok(true)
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

impl fmt::Debug for StoreFollower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut follower = f.debug_struct("StoreFollower");
        follower
            .field("path", &self.path)
            .field("newest", &self.snapshot())
            .finish()
    }
}
