//! The folder that a store is saved to.

use std::fmt;
use std::path::{Path, PathBuf};

use super::format::Newest;
use super::info::{SaveInfo, saves};
use super::verify::{VerifyReport, verify};
use super::write::{Policy, SaveReport, Saving, create_folder};
use crate::embedding::ranks::{Alone, Group, Transport};
use crate::embedding::read::StoreSnapshot;
use crate::embedding::state::Base;
use crate::error::Result;
use crate::sync::with_enough_stack;

/// A folder that a store is saved to while it trains, mostly by deltas.
///
/// A save has all that later steps depend on, so a [restored](crate::embedding::EmbeddingStore::restore)
/// store goes on to the same bits. Commits that are still pending are not part of a snapshot.
///
/// A folder belongs to one training run: a new store, and the stores that are restored from its saves. The
/// last of them to begin saving there has taken the folder over, and all other stores are refused.
///
/// ```
/// use tensorhold::embedding::{EmbeddingStore, StoreFolder, TableConfig};
/// # let path = tempfile::tempdir().unwrap();
///
/// let store = EmbeddingStore::new(1);
/// store.add_table("items", TableConfig::new(16))?;
/// let mut folder = StoreFolder::open(&path)?;
/// assert!(folder.save(&store.snapshot())?.is_full);
/// store.step()?;
/// assert!(!folder.save(&store.snapshot())?.is_full);
///
/// assert_eq!(EmbeddingStore::restore(&path)?.snapshot().step(), 1);
/// # Ok::<(), tensorhold::Error>(())
/// ```
#[derive(Clone)]
pub struct StoreFolder {
    path: PathBuf,
    policy: Policy,
    /// Whether the next save may replace another run's saves.
    overwrite: bool,
    /// The timeline of the store that this last saved, and that save.
    last: Option<(u64, Base)>,
}

impl StoreFolder {
    /// Opens the folder at `path`, and creates it if need be. Keep the result for later saves: the first
    /// one is full, unless the store was restored from the folder's newest save.
    ///
    /// # Errors
    ///
    /// [`Error::Io`](crate::Error::Io) if it cannot be created or read, or has a save's files and no
    /// manifest. [`Error::Checkpoint`](crate::Error::Checkpoint) if its newest manifest is damaged or foreign.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let create = || {
            let path = std::path::absolute(&path)?;
            create_folder(&path).map(|()| path)
        };
        let path = create().map_err(|fault| fault.saving(path.as_ref()))?;
        Newest::read(&path)?;
        Ok(Self {
            path,
            policy: Policy {
                max_deltas: 100,
                keep_older: 1,
            },
            overwrite: false,
            last: None,
        })
    }

    /// Sets the most deltas that may follow a full save. The default is 100, and 0 makes every save full.
    #[must_use]
    pub fn max_deltas(mut self, deltas: usize) -> Self {
        self.policy.max_deltas = deltas;
        self
    }

    /// Sets how many full saves are kept beside the newest, each with its deltas. The default is 1.
    #[must_use]
    pub fn keep_older(mut self, full_saves: usize) -> Self {
        self.policy.keep_older = full_saves;
        self
    }

    /// Sets whether the next save that succeeds takes the folder from whichever store has it, and **deletes** the
    /// saves of any other run. Later saves are checked as usual.
    #[must_use]
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.overwrite = overwrite;
        self
    }

    /// The steps that are kept, for [`restore_step`](crate::embedding::EmbeddingStore::restore_step), in the
    /// order that they were saved. It reads only the manifest, where [`verify`](Self::verify) checks their files.
    ///
    /// # Errors
    ///
    /// Those of [`open`](Self::open).
    pub fn steps(&self) -> Result<Vec<u64>> {
        Ok(Newest::read(&self.path)?.manifest.steps())
    }

    /// Describes the saves that are kept, in the order that they were made. It reads none of their rows.
    ///
    /// # Errors
    ///
    /// Those of [`open`](Self::open), also for a save's list of tables.
    pub fn saves(&self) -> Result<Vec<SaveInfo>> {
        with_enough_stack(|| saves(&self.path))
    }

    /// Reads every file of every save that is kept, and checks it against the manifest. It changes nothing, and may
    /// run while another process saves.
    ///
    /// **Not lock-free:** it waits for the disk.
    ///
    /// # Errors
    ///
    /// Those of [`open`](Self::open), and [`Error::Exhausted`](crate::Error::Exhausted) if memory runs out. Damage to
    /// any file but the manifest is in the report.
    pub fn verify(&self) -> Result<VerifyReport> {
        self.verify_with(|_, _| Ok(()))
    }

    /// Like [`verify`](Self::verify). Before each file and at the end, `progress` gets the bytes that have been read and their total.
    ///
    /// # Errors
    ///
    /// Also one that `progress` returns, which ends the check.
    pub fn verify_with<E: From<crate::Error>>(
        &self,
        progress: impl FnMut(u64, u64) -> Result<(), E>,
    ) -> Result<VerifyReport, E> {
        with_enough_stack(|| verify(&self.path, progress))
    }

    /// Saves `snapshot`, from any thread, while steps go on. After a full save it deletes the saves that
    /// [`keep_older`](Self::keep_older) does not keep. The save that the store was restored from stays until the
    /// store has made that many full saves and one more.
    ///
    /// It writes a delta, unless:
    ///
    /// - the folder's newest save is not one that this store went on from;
    /// - a file under the delta is missing or damaged. Each delta checks a twentieth of their bytes, and the
    ///   report [names](SaveReport::damaged_step) the save that was damaged;
    /// - [`max_deltas`](Self::max_deltas) have followed the last full save, or they add up to 1 MiB and to
    ///   what a full save would now take, or the manifest has half of its 1 GiB;
    /// - or a table's log of removed ids has overflowed since. It holds at least a quarter of the table's ids.
    ///
    /// If the save fails, or the process or the machine dies, the folder has the earlier saves or also the new one, whole.
    ///
    /// **Not lock-free:** it waits for the disk. It holds up no step and no reader. Of two saves that overlap in one
    /// folder, one or both fail.
    ///
    /// # Errors
    ///
    /// [`Error::FolderInUse`](crate::Error::FolderInUse) if the folder's newest save is of another run, another
    /// store has taken the folder over, or another save overlaps this one. Those of [`open`](Self::open), and
    /// [`Error::Io`](crate::Error::Io) if the disk refuses. [`Error::Checkpoint`](crate::Error::Checkpoint) for a
    /// follower's snapshot.
    pub fn save(&mut self, snapshot: &StoreSnapshot) -> Result<SaveReport> {
        self.save_with(snapshot, [("", ""); 0])
    }

    /// Like [`save`](Self::save), with your own `metadata`, such as a position in the data. Snapshots of a
    /// restored store, and a follower's, [give it back](StoreSnapshot::metadata).
    ///
    /// # Errors
    ///
    /// Also [`Error::Checkpoint`](crate::Error::Checkpoint) for over 1 MiB of it.
    pub fn save_with(
        &mut self,
        snapshot: &StoreSnapshot,
        metadata: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<SaveReport> {
        self.save_across(&mut Alone, snapshot, metadata)
    }

    /// Like [`save_with`](Self::save_with), for a [sharded](crate::embedding::EmbeddingStore::sharded) store. Each rank
    /// writes its own shards into a folder that all share, and one manifest lists them. So the save is like
    /// that of one process, and any number of ranks can restore it.
    ///
    /// Rank 0 decides for all: its run, metadata, dense weights and retention count. The report counts all ranks.
    ///
    /// **Not lock-free:** it is collective, and waits for all ranks and for the disk.
    ///
    /// # Errors
    ///
    /// All ranks get the same: an error of `save_with` as an [`Error::Rank`](crate::Error::Rank), also if rank 0
    /// cannot see the others' files, or [`Error::Invalid`](crate::Error::Invalid) if the ranks differ in their call or
    /// their snapshots' step or settings. An error of the transport's own may reach only some. One rank
    /// alone gives its errors as they are.
    pub fn save_across(
        &mut self,
        transport: &mut dyn Transport,
        snapshot: &StoreSnapshot,
        metadata: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<SaveReport> {
        let (state, timeline) = (&*snapshot.0, snapshot.0.lease.timeline());
        let saved = self
            .last
            .iter()
            .filter(|(saved, _)| *saved == timeline)
            .map(|(_, base)| base);
        let saving = Saving {
            path: &self.path,
            policy: self.policy,
            overwrite: self.overwrite,
            has_saved: saved.clone().next().is_some(),
            state,
            bases: saved
                .chain(state.origin.iter().map(|origin| &origin.base))
                .collect(),
            metadata: metadata
                .into_iter()
                .map(|(key, value)| (key.into(), value.into()))
                .collect(),
        };
        let (report, saved) = with_enough_stack(|| saving.run(&mut Group::new(transport)?))?;
        (self.last, self.overwrite) = (Some((timeline, saved)), false);
        Ok(report)
    }
}

impl fmt::Debug for StoreFolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreFolder")
            .field("path", &self.path)
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
