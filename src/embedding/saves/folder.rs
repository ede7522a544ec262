//! The folder that a store is saved to.

use std::fmt;
use std::path::{Path, PathBuf};

use super::format::Newest;
use super::info::{SaveInfo, saves};
use super::verify::{VerifyReport, verify};
use super::write::{Policy, SaveReport, Saving, create_folder};
use crate::embedding::read::StoreSnapshot;
use crate::embedding::state::Base;
use crate::error::Result;
use crate::ranks::{Alone, Transport};
use crate::sync::with_enough_stack;

/// A folder that a store is saved to while it trains, mostly by deltas.
///
/// A save has everything that later steps depend on, so a
/// [restored](crate::embedding::EmbeddingStore::restore) store continues bit for bit as the
/// original would have. Commits that are still pending are not part of a snapshot, and are not
/// saved.
///
/// A folder belongs to one training run: a new store, and the stores that are restored from its
/// saves. The last of those stores to begin saving in the folder takes it over, and saves by any
/// other store are refused.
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
    /// The last save that was made through this value, with the timeline that identifies its store.
    last: Option<(u64, Base)>,
}

impl StoreFolder {
    /// Opens the folder at `path`, and creates it if need be. Keep the result for later saves,
    /// because the first save through it is full, unless the store was restored from the folder's
    /// newest save.
    ///
    /// # Errors
    ///
    /// [`Error::Io`](crate::Error::Io) if it cannot be created or read, or has a save's files and
    /// no manifest. [`Error::Checkpoint`](crate::Error::Checkpoint) if its newest manifest is
    /// damaged or foreign.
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

    /// Sets the most deltas that may follow a full save. The default is 100, and 0 makes every save
    /// full.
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

    /// Sets whether the next save that succeeds takes the folder from whichever store has it, and
    /// **deletes** the saves of any other run. Later saves are checked as usual.
    #[must_use]
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.overwrite = overwrite;
        self
    }

    /// The steps that the folder has saves of, in the order that they were saved. Any of them can
    /// be passed to [`restore_step`](crate::embedding::EmbeddingStore::restore_step). This reads
    /// only the manifest. Use [`verify`](Self::verify) to check the saves' files.
    ///
    /// # Errors
    ///
    /// The errors of [`open`](Self::open).
    pub fn steps(&self) -> Result<Vec<u64>> {
        Ok(Newest::read(&self.path)?.manifest.steps())
    }

    /// Describes the saves that are kept, in the order that they were made. It reads none of their
    /// rows.
    ///
    /// # Errors
    ///
    /// The errors of [`open`](Self::open), which here also apply to the file that lists each save's
    /// tables.
    pub fn saves(&self) -> Result<Vec<SaveInfo>> {
        with_enough_stack(|| saves(&self.path))
    }

    /// Reads every file of every save that is kept, and checks it against the manifest. It changes
    /// nothing, and may run while another process saves.
    ///
    /// **Not lock-free:** it waits for the disk.
    ///
    /// # Errors
    ///
    /// The errors of [`open`](Self::open), and [`Error::Exhausted`](crate::Error::Exhausted) if
    /// memory runs out. Damage to any file but the manifest is not an error, and is listed in the
    /// report.
    pub fn verify(&self) -> Result<VerifyReport> {
        self.verify_with(|_, _| Ok(()))
    }

    /// Like [`verify`](Self::verify), and calls `progress(bytes_read, total_bytes)` before each
    /// file and at the end.
    ///
    /// # Errors
    ///
    /// The errors of `verify`, and any error that `progress` returns, which ends the check.
    pub fn verify_with<E: From<crate::Error>>(
        &self,
        progress: impl FnMut(u64, u64) -> Result<(), E>,
    ) -> Result<VerifyReport, E> {
        with_enough_stack(|| verify(&self.path, progress))
    }

    /// Saves `snapshot`. Any thread may call this while steps go on. After a full save it deletes
    /// the saves that [`keep_older`](Self::keep_older) does not keep. The save that the store was
    /// restored from is kept until the store has made `keep_older + 1` full saves.
    ///
    /// It writes a delta, unless:
    ///
    /// - this store neither wrote the folder's newest save nor was restored from it;
    /// - a file that the delta would depend on is missing or damaged. Each delta checks a twentieth
    ///   of those files' bytes, and the report [names](SaveReport::damaged_step) the damaged save;
    /// - there are already [`max_deltas`](Self::max_deltas) deltas since the last full save;
    /// - those deltas add up to at least 1 MiB, and to at least the size of a new full save;
    /// - the manifest has grown to half of its limit of 1 GiB;
    /// - or a table's log of removed ids has overflowed since the last save. The log has room for
    ///   at least a quarter of the table's ids.
    ///
    /// If the save fails, or the process or the machine dies, the earlier saves stay intact, and
    /// the new save is either complete or absent.
    ///
    /// **Not lock-free:** it waits for the disk. It holds up no step and no reader. Of two saves
    /// that overlap in one folder, one or both fail.
    ///
    /// # Errors
    ///
    /// [`Error::FolderInUse`](crate::Error::FolderInUse) if the folder's newest save is from
    /// another run, another store has taken the folder over, or another save overlaps this one. The
    /// errors of [`open`](Self::open), and [`Error::Io`](crate::Error::Io) if a file cannot be
    /// written. [`Error::Checkpoint`](crate::Error::Checkpoint) for a follower's snapshot.
    pub fn save(&mut self, snapshot: &StoreSnapshot) -> Result<SaveReport> {
        self.save_with(snapshot, [("", ""); 0])
    }

    /// Like [`save`](Self::save), with your own `metadata`, such as a position in the data.
    /// Snapshots of a restored store, and a follower's, [give it back](StoreSnapshot::metadata).
    ///
    /// # Errors
    ///
    /// The errors of `save`, and [`Error::Checkpoint`](crate::Error::Checkpoint) if the metadata is
    /// over 1 MiB.
    pub fn save_with(
        &mut self,
        snapshot: &StoreSnapshot,
        metadata: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<SaveReport> {
        self.save_across(&mut Alone, snapshot, metadata)
    }

    /// Like [`save_with`](Self::save_with), for a
    /// [sharded](crate::embedding::EmbeddingStore::sharded) store. Each rank writes its own shards
    /// into a folder that all share, and one manifest lists them. So the save is like that of one
    /// process, and any number of ranks can restore it.
    ///
    /// The save uses rank 0's run id, metadata, dense weights and retention settings. The report
    /// counts the rows of all ranks.
    ///
    /// **Not lock-free:** it is collective, and waits for all ranks and for the disk.
    ///
    /// # Errors
    ///
    /// All ranks get the same error. It is an [`Error::Rank`](crate::Error::Rank) if any rank has
    /// an error of `save_with`, or if rank 0 cannot see the other ranks' files. It is an
    /// [`Error::Invalid`](crate::Error::Invalid) if the ranks made different calls, or their
    /// snapshots differ in step or settings. An error from the transport itself may reach only some
    /// ranks. With a single rank, errors are not wrapped in `Error::Rank`.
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
        let (report, saved) = with_enough_stack(|| saving.run(transport))?;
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
