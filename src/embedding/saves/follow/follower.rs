//! Serves a folder that another process saves to.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use super::cache::Shared;
use super::private::Private;
use super::roster::Roster;
use crate::checkpoint::fault::Fault;
use crate::checkpoint::source::Stamp;
use crate::embedding::read::StoreSnapshot;
use crate::embedding::row::Precision;
use crate::embedding::saves::format::{File, Newest, manifest_name};
use crate::embedding::saves::read;
use crate::embedding::state::State;
use crate::embedding::table::Table;
use crate::embedding::versions::{Step, Timeline};
use crate::error::{Error, Result};
use crate::sync::{ArcCell, SchedulingPoint, with_enough_stack};

/// Serves the newest save in a [folder](crate::embedding::StoreFolder), and keeps up with a trainer
/// that saves there.
///
/// One thread [polls](Self::poll) while any number take [snapshots](Self::snapshot). Each snapshot
/// is exactly one saved step. A follower holds only weights, and changes nothing in the folder.
/// With [options](Self::options), it can share one copy of the weights with other processes on the
/// host, or keep them at a lower precision.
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
    status: ArcCell<FollowerStatus>,
    poller: Mutex<Poller>,
    point: SchedulingPoint,
}

/// A follower's [status](StoreFollower::status), for monitoring.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FollowerStatus {
    /// The step of the save that is being served, if there is one.
    pub step: Option<u64>,
    /// When that save was finished, according to the modification time of its manifest.
    pub saved_at: Option<SystemTime>,
    /// The error message of the last poll, or `None` if that poll succeeded.
    pub last_error: Option<String>,
}

/// Where a follower keeps its rows.
enum Keeper {
    /// In this process's own memory.
    Private(Private),
    /// In a cache of mapped files that processes share.
    Shared(Shared),
}

/// The state that is kept from one poll to the next. Only `poll` uses it, under the mutex.
struct Poller {
    timeline: Timeline,
    roster: Roster,
    keeper: Keeper,
    saved_at: Option<SystemTime>,
    /// The file of the dense weights that are being served.
    dense: Option<File>,
    /// The manifest that is being served, unless the last poll failed.
    served: Option<Served>,
}

/// Lets a poll confirm that nothing has changed by looking up just two file names, instead of
/// listing the whole folder.
///
/// A new manifest takes the next number, and old manifests are removed in the order of their
/// numbers. So if the served manifest exists and the next one does not, there is no later one.
/// There are two exceptions: overlapping saves can leave a gap where one of them failed, and a
/// mounted bucket may cache both answers. So a poll still lists the folder now and then.
struct Served {
    manifest: Stamp,
    next: PathBuf,
    /// The number of polls that may still rely on the two names before the folder is listed again.
    polls_left: usize,
}

/// After listing a folder of `n` files, the next `n / FILES_FOR_A_POLL` polls may skip the listing.
/// That keeps the average cost of a poll independent of the folder's size.
const FILES_FOR_A_POLL: usize = 16;

impl Served {
    fn of(folder: &Path, newest: &Newest) -> Option<Self> {
        Some(Self {
            manifest: newest.stamp.clone()?,
            next: folder.join(manifest_name(newest.number + 1)),
            polls_left: newest.listing.files.len() / FILES_FOR_A_POLL,
        })
    }

    /// Whether the two names show that the served manifest is still the newest. It also returns
    /// false when a listing is due.
    fn is_newest(&mut self) -> bool {
        let Some(polls_left) = self.polls_left.checked_sub(1) else {
            return false;
        };
        self.polls_left = polls_left;
        // Check the next manifest first. In this order, a save that happens between the two checks
        // cannot be missed.
        matches!(self.next.try_exists(), Ok(false)) && self.manifest.is_current()
    }
}

impl StoreFollower {
    /// Loads the newest save in the folder at `path`. If there is none yet, the follower has no
    /// table until a [`poll`](Self::poll) finds one.
    ///
    /// # Errors
    ///
    /// The errors of `poll`, and [`Error::Io`] if there is no such folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path.as_ref(), None, None)
    }

    pub(super) fn open_with(
        path: &Path,
        precision: Option<Precision>,
        cache: Option<&Path>,
    ) -> Result<Self> {
        let path = std::path::absolute(path).map_err(|cause| Fault::Io(cause).loading(path))?;
        let keeper = match cache {
            Some(cache) => Keeper::Shared(Shared::new(cache, &path, precision)?),
            None => Keeper::Private(Private::default()),
        };
        let (timeline, lease) = Timeline::new(Step::ZERO);
        let roster = Roster::new(lease, precision);
        let follower = Self {
            path,
            state: ArcCell::new(roster.state.clone()),
            status: ArcCell::new(FollowerStatus::default()),
            poller: Mutex::new(Poller {
                timeline,
                roster,
                keeper,
                saved_at: None,
                dense: None,
                served: None,
            }),
            point: SchedulingPoint::new(),
        };
        follower.poll().map(|_| follower)
    }

    /// Applies any new saves, each as one step, and then serves the last of them. Returns whether
    /// the follower now serves a different save.
    ///
    /// The follower starts from the newest full save, unless it has already applied that one, and
    /// allocates memory only for the rows that differ. If the trainer goes back to an earlier step,
    /// so does the follower. A [`Table`] handle reads whichever saved table has its name and width.
    /// While the trainer has dropped that table, reads give [`Error::NotFound`].
    ///
    /// **Not lock-free:** it waits for the disk, and for any other `poll` of this follower or of
    /// one that shares its cache. It never blocks a reader.
    ///
    /// # Errors
    ///
    /// - [`Error::Io`] for a file that is missing or cannot be read, and [`Error::Checkpoint`] for
    ///   one that is damaged or is not a store's. Both name the file.
    /// - [`Error::OtherModel`] if the newest save is of another run, and lacks a table that is
    ///   being served or has it in another width.
    /// - [`Error::Exhausted`] if memory runs out.
    ///
    /// After an error the follower serves the same save as before the call, and the next
    /// `poll` tries again.
    pub fn poll(&self) -> Result<bool> {
        self.point.reach(); // Not under the lock, which a user's model cannot see.
        // Poisoning can be ignored, because a panic leaves the poller in the same state as an
        // error.
        let poller = &mut *self.poller.lock().unwrap_or_else(PoisonError::into_inner);
        let mut outcome = Ok(false);
        if !poller.served.as_mut().is_some_and(Served::is_newest) {
            poller.served = None;
            outcome = with_enough_stack(|| self.read_folder(poller));
            self.status.swap(FollowerStatus {
                step: self
                    .state
                    .read(|state| state.origin.as_ref().map(|origin| origin.step.get())),
                saved_at: poller.saved_at,
                last_error: outcome.as_ref().err().map(Error::to_string),
            });
        }
        match &mut poller.keeper {
            Keeper::Private(private) => private.dropped_maps.free(),
            Keeper::Shared(shared) => shared.free(),
        }
        outcome
    }

    fn read_folder(&self, poller: &mut Poller) -> Result<bool> {
        // Read the manifest while holding the cache's lock, so that no follower takes the cache
        // back to an older manifest.
        let _turn = match &mut poller.keeper {
            Keeper::Private(_) => None,
            Keeper::Shared(shared) => Some(shared.take_turn()?),
        };
        Newest::load_with(&self.path, |newest| self.serve(poller, newest))
    }

    /// Applies and publishes the last save of the `newest` manifest. Returns whether that save was
    /// not already being served.
    fn serve(&self, poller: &mut Poller, newest: &Newest) -> Result<bool> {
        let (
            Poller {
                timeline,
                roster,
                keeper,
                ..
            },
            served,
        ) = (&mut *poller, self.state.load());
        let Some(chain) = newest.manifest.chains.last() else {
            return match served.origin {
                Some(_) => Err(Fault::Refused("its saves have gone".into()).loading(&self.path)),
                None => Ok(false),
            };
        };
        match keeper {
            Keeper::Private(private) => private.catch_up(roster, timeline, &self.path, chain)?,
            Keeper::Shared(shared) => shared.catch_up(roster, timeline, &self.path, chain)?,
        }
        let is_new = served.lease.step() != roster.state.lease.step();
        if is_new {
            let file = &chain[chain.len() - 1].dense;
            let dense = match *file == poller.dense {
                true => served.dense.clone(),
                false => read::dense(&self.path, file.as_ref())?,
            };
            poller.dense.clone_from(file);
            poller.saved_at = newest.stamp.as_ref().and_then(Stamp::modified);
            self.state.swap(State {
                dense,
                ..poller.roster.state.clone()
            });
        }
        poller.served = Served::of(&self.path, newest);
        Ok(is_new)
    }

    /// A snapshot of the save that the last successful [`poll`](Self::poll) found.
    ///
    /// **Progress:** lock-free, O(1).
    pub fn snapshot(&self) -> StoreSnapshot {
        self.point.reach();
        StoreSnapshot(self.state.load())
    }

    /// Which save is being served, and whether the last [`poll`](Self::poll) failed.
    ///
    /// **Progress:** lock-free.
    pub fn status(&self) -> FollowerStatus {
        self.status.read(FollowerStatus::clone)
    }

    /// The table named `name`.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if the save that is being served has no such table.
    pub fn table(&self, name: &str) -> Result<Table> {
        self.snapshot()
            .0
            .table(name)
            .cloned()
            .ok_or_else(|| Error::no_such_table(name))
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
