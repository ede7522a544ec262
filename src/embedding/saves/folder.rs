//! Saving: when a delta will do, and which saves are kept.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use super::manifest::{Chain, File, Hex, MAX_STEP, MAX_TABLES, Manifest, Part, Save, SavedTable};
use super::policy::{self, Policy};
use super::settings::Settings;
use super::turn::{self, Turn};
use super::write;
use crate::checkpoint::fault::{Fallible, refuse};
use crate::checkpoint::format::streamed;
use crate::embedding::read::StoreSnapshot;
use crate::embedding::state::{Base, State, TableState};
use crate::error::Result;

const MAX_METADATA_BYTES: usize = 1 << 20;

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

/// What one [save](StoreFolder::save) wrote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SaveReport {
    /// The snapshot's step.
    pub step: u64,
    /// False for a delta.
    pub is_full: bool,
    /// The rows that it wrote, of all tables.
    pub rows: usize,
    /// The ids that it lists as removed or evicted.
    pub removed: usize,
    /// The size of its new files, without the manifest.
    pub bytes: u64,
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
            turn::create_folder(&path).map(|()| path)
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
        let metadata = metadata
            .into_iter()
            .map(|(key, value)| (key.into(), value.into()));
        self.try_save(&snapshot.0, metadata.collect())
            .map_err(|fault| fault.saving(&self.path))
    }

    fn try_save(
        &mut self,
        state: &State,
        metadata: BTreeMap<String, String>,
    ) -> Fallible<SaveReport> {
        check(state, &metadata)?;
        let (mut turn, mut manifest) = Turn::begin(&self.path)?;
        let (id, step) = (turn.id(), state.step());
        let is_whole = manifest
            .chains
            .last()
            .is_none_or(|chain| policy::is_whole(&self.path, chain));
        let base = self.base_in(&manifest, state).filter(|_| is_whole);
        let mut report = SaveReport {
            step,
            is_full: base.is_none(),
            ..Default::default()
        };

        let saved = Base::new(id, state.dense.as_ref());
        let dense = match (base, &state.dense) {
            (Some((save, base)), _) if base.dense == saved.dense => save.dense.clone(),
            (_, None) => None,
            (_, Some(dense)) => {
                let file = turn.write(File::name_for(step, id, "dense"), |out| {
                    streamed::write_snapshot(dense, out)
                })?;
                report.bytes += file.bytes;
                Some(file)
            }
        };
        let since = base.map(|(save, _)| save.step);
        let tables = (state.tables.iter())
            .map(|table| save_table(&mut turn, state, table, since, &mut report));
        let tables = tables.collect::<Fallible<_>>()?;

        let mut saves = manifest
            .chains
            .pop_if(|_| since.is_some())
            .map_or_else(Vec::new, |chain| chain.saves);
        saves.push(Save {
            id: Hex(id),
            step,
            metadata,
            tables,
            dense,
        });
        self.policy.retain(&mut manifest.chains, is_whole);
        let tables = state
            .tables
            .iter()
            .map(|state| Settings::of(&state.table))
            .collect();
        manifest.chains.push(Chain {
            seed: state.seed,
            tables,
            saves,
        });
        turn.commit(&manifest)?;
        self.last = Some((state.lease.timeline(), saved));
        Ok(report)
    }

    /// The newest save in `manifest`, if `state` can be a delta on it.
    fn base_in<'a>(
        &'a self,
        manifest: &'a Manifest,
        state: &'a State,
    ) -> Option<(&'a Save, &'a Base)> {
        let chain = manifest.chains.last()?;
        let saved = self
            .last
            .iter()
            .filter(|(timeline, _)| *timeline == state.lease.timeline());
        let mut bases = saved
            .map(|(_, base)| base)
            .chain(state.origin.iter().map(|origin| &origin.base));
        let newest = chain.saves.last()?;
        let base = bases.find(|base| base.id == newest.id.0)?;
        self.policy
            .allows_a_delta(manifest, chain, state)
            .then_some((newest, base))
    }
}

/// Refuses what no folder can hold.
fn check(state: &State, metadata: &BTreeMap<String, String>) -> Fallible<()> {
    let bytes: usize = metadata
        .iter()
        .map(|(key, value)| key.len() + value.len())
        .sum();
    if state.is_followed {
        refuse!(
            "a follower's snapshot lacks the optimisers' state; restore the store, or export its tables"
        );
    } else if state.tables.len() > MAX_TABLES {
        refuse!(
            "a folder holds {MAX_TABLES} tables, and the store has {}",
            state.tables.len()
        );
    } else if state.step() > MAX_STEP {
        refuse!("a folder holds steps up to {MAX_STEP}");
    } else if bytes > MAX_METADATA_BYTES {
        refuse!("a save may have {MAX_METADATA_BYTES} bytes of metadata, and this one has {bytes}");
    }
    Ok(())
}

fn save_table(
    turn: &mut Turn,
    state: &State,
    table: &TableState,
    since: Option<u64>,
    report: &mut SaveReport,
) -> Fallible<SavedTable> {
    let mut parts = Vec::new();
    write::for_each_file(table, &state.lease, since, |contents| {
        let shards = contents.shards.clone();
        let name = File::name_for(
            report.step,
            turn.id(),
            &format!("{}-{:02}", table.table.0.number, shards.start),
        );
        let file = turn.write(name, |out| {
            contents.with_tensors(&table.table, |tensors| streamed::write(tensors, out))
        })?;
        report.rows += contents.rows.len();
        report.removed += contents.removed.len();
        report.bytes += file.bytes;
        parts.push(Part { shards, file });
        Ok(())
    })?;
    Ok(SavedTable {
        learning_rate: table.learning_rate,
        updates: table.updates,
        rows: table.stats.rows,
        waiting: table.stats.waiting,
        parts,
    })
}

impl fmt::Debug for StoreFolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreFolder")
            .field("path", &self.path)
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
