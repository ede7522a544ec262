//! The folder that a store is saved to.

use std::fmt;
use std::path::{Path, PathBuf};

use super::manifest::Manifest;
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
pub struct StoreFolder {
    path: PathBuf,
    policy: Policy,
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
    /// manifest. [`Error::Checkpoint`](crate::Error::Checkpoint) if its `store.json` is damaged or foreign.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let create = || {
            let path = std::path::absolute(&path)?;
            create_folder(&path).map(|()| path)
        };
        let path = create().map_err(|fault| fault.saving(path.as_ref()))?;
        Manifest::read(&path)?;
        Ok(Self {
            path,
            policy: Policy {
                max_deltas: 100,
                keep_older: 1,
            },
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

    /// The steps that are kept, for [`restore_step`](crate::embedding::EmbeddingStore::restore_step), in the
    /// order that they were saved. It reads only the manifest, so it does not show that their files are whole.
    ///
    /// # Errors
    ///
    /// Those of [`open`](Self::open).
    pub fn steps(&self) -> Result<Vec<u64>> {
        Ok(Manifest::read(&self.path)?.unwrap_or_default().steps())
    }

    /// Saves `snapshot`, from any thread, while steps go on. It then **deletes** the saves that
    /// [`keep_older`](Self::keep_older) does not keep, even another run's.
    ///
    /// It writes a delta, unless:
    ///
    /// - the folder's newest save is not one that this store went on from, or has lost a file;
    /// - [`max_deltas`](Self::max_deltas) have followed the last full save, or they add up to 1 MiB and to
    ///   what a full save would now take, or the manifest has half of its 256 MiB;
    /// - or a table's log of removed ids has overflowed since. It holds at least a quarter of the table's ids.
    ///
    /// If the save fails, or the process or the machine dies, the folder has the earlier saves or also the new one, whole.
    ///
    /// **Not lock-free:** it waits for the disk, and for other saves to the folder. Where locks do not work,
    /// one or both of two such saves fail. It holds up no step and no reader.
    ///
    /// # Errors
    ///
    /// Those of [`open`](Self::open), and [`Error::Io`](crate::Error::Io) if the disk refuses.
    /// [`Error::Checkpoint`](crate::Error::Checkpoint) for a follower's snapshot, over 4,096 tables, or a dense
    /// tensor of text.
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
    /// Rank 0's metadata, dense weights and retention count. The report counts all ranks.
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
        self.last = Some((timeline, saved));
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
