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

/// Serves the newest save in a [folder](crate::embedding::StoreFolder), and keeps up with a trainer that saves there.
///
/// One thread [polls](Self::poll) while any number take [snapshots](Self::snapshot). Each snapshot is exactly
/// one saved step. A follower holds only weights, and changes nothing in the folder. With [options](Self::options) it
/// shares one copy of them with the host's other processes, or keeps them in fewer bits.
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

/// What a [follower](StoreFollower::status) says of itself, for monitoring.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FollowerStatus {
    /// The step of the save that is being served, if there is one.
    pub step: Option<u64>,
    /// When that save was finished, by the clock of the folder's disk.
    pub saved_at: Option<SystemTime>,
    /// The message of the last poll's error, unless that poll succeeded.
    pub last_error: Option<String>,
}

/// Where a follower keeps its rows.
enum Keeper {
    Private(Private),
    Shared(Shared),
}

/// What one poll leaves for the next.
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

/// Lets a poll find that nothing has changed from two names, however many files the folder has.
///
/// A new manifest takes the next number, and old ones are removed in the order of their numbers. So
/// while the served manifest is there and the next is not, no later one exists, unless saves
/// overlapped and the one that failed left a gap. A mounted bucket may also cache both answers. So a poll
/// reads the folder now and then all the same.
struct Served {
    manifest: Stamp,
    next: PathBuf,
    /// How many more polls may trust those two names.
    polls_left: usize,
}

/// Between two readings of the folder, one poll trusts the names for each so many of its files.
const FILES_FOR_A_POLL: usize = 16;

impl Served {
    fn of(folder: &Path, newest: &Newest) -> Option<Self> {
        Some(Self {
            manifest: newest.stamp.clone()?,
            next: folder.join(manifest_name(newest.number + 1)),
            polls_left: newest.listing.files.len() / FILES_FOR_A_POLL,
        })
    }

    fn is_newest(&mut self) -> bool {
        let Some(polls_left) = self.polls_left.checked_sub(1) else {
            return false;
        };
        self.polls_left = polls_left;
        // In this order, a save that comes between the two looks cannot hide.
        matches!(self.next.try_exists(), Ok(false)) && self.manifest.is_current()
    }
}

impl StoreFollower {
    /// Loads the newest save in the folder at `path`. If there is none yet, the follower has no table until a
    /// [`poll`](Self::poll) finds one.
    ///
    /// # Errors
    ///
    /// Those of `poll`, and [`Error::Io`] if there is no such folder.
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

    /// Applies the saves that are new, each as one step, and then serves the last. It says whether it moved on.
    ///
    /// It starts from the newest full save unless it has that already, and takes memory only for the rows that
    /// differ. If the trainer goes back to an earlier step, so does the follower. A [`Table`] reads whichever table has its name and
    /// its width, and gives [`Error::NotFound`] while the trainer has dropped that.
    ///
    /// **Not lock-free:** it waits for the disk, and for any other `poll` of this follower or on its cache. It holds up no reader.
    ///
    /// # Errors
    ///
    /// [`Error::Io`] for a file that is missing or cannot be read, and [`Error::Checkpoint`] for one that is
    /// damaged or foreign, and both name it. `Checkpoint` too if the newest save is of another run, and lacks a table that is being served. Also
    /// [`Error::Exhausted`]. After an error the follower serves what it did before the call, and the next
    /// `poll` tries again.
    pub fn poll(&self) -> Result<bool> {
        self.point.reach(); // Not under the lock, which a user's model cannot see.
        // A panic leaves what an error does.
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
            Keeper::Private(private) => private.retired.free(),
            Keeper::Shared(shared) => shared.free(),
        }
        outcome
    }

    fn read_folder(&self, poller: &mut Poller) -> Result<bool> {
        // The manifest is read during the turn, so that no follower takes the cache back to an older one.
        let _turn = match &mut poller.keeper {
            Keeper::Private(_) => None,
            Keeper::Shared(shared) => Some(shared.take_turn()?),
        };
        Newest::load_with(&self.path, |newest| self.serve(poller, newest))
    }

    /// Applies and publishes the last save of the `newest` manifest, and says whether that is new.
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

    /// The save that the last successful [`poll`](Self::poll) found.
    ///
    /// **Progress:** lock-free, O(1).
    pub fn snapshot(&self) -> StoreSnapshot {
        self.point.reach();
        StoreSnapshot(self.state.load())
    }

    /// What the last [`poll`](Self::poll) left it serving, and how that poll ended.
    ///
    /// **Progress:** lock-free.
    pub fn status(&self) -> FollowerStatus {
        self.status.read(FollowerStatus::clone)
    }

    /// The table named `name`.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if the saves so far have none.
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
