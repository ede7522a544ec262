//! Folders and followers.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::UNIX_EPOCH;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tensorhold::Error;
use tensorhold::embedding::{SaveInfo, StoreFolder, StoreFollower, TableInfo};

use crate::error::OrRaise;
use crate::ranks::Ranks;
use crate::read::Snapshot;
use crate::settings::{PRECISIONS, Settings};
use crate::table::Table;

/// Detects a fork that happened while another thread was inside a call on a folder or a follower.
/// That thread does not exist in the child, so its lock would never be released. The child's calls
/// raise instead of waiting for ever.
#[derive(Default)]
struct Turns {
    /// The number of threads that hold or are waiting for the lock, and the id of their process.
    /// Both change only under the GIL.
    threads: AtomicU32,
    process: AtomicU32,
}

impl Turns {
    /// Runs `work`, which takes the lock, without the GIL.
    fn run<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> tensorhold::Result<R> + Send,
    ) -> PyResult<R> {
        // ORDERING: Relaxed, since the GIL orders all accesses to both fields.
        let (ours, relaxed) = (std::process::id(), Ordering::Relaxed);
        if self.threads.load(relaxed) > 0 && self.process.load(relaxed) != ours {
            return Err(PyRuntimeError::new_err(
                "another thread was using it when this process was forked; open it again",
            ));
        }
        self.process.store(ours, relaxed);
        self.threads.fetch_add(1, relaxed);
        let outcome = py.detach(work);
        self.threads.fetch_sub(1, relaxed);
        outcome.or_raise()
    }
}

/// A [`SaveInfo`] as a tuple of its fields, in order.
type Described = (
    u64,
    bool,
    u64,
    Option<u64>,
    BTreeMap<String, String>,
    Vec<DescribedTable>,
);
/// A [`TableInfo`] as a tuple of its fields, in order.
type DescribedTable = (String, Settings, f64, usize, usize);

#[pyclass(frozen, module = "tensorhold._native")]
pub(crate) struct Folder(Mutex<StoreFolder>, Turns);

impl Folder {
    fn with<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut StoreFolder) -> tensorhold::Result<R> + Send,
    ) -> PyResult<R> {
        self.1.run(py, || {
            work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
        })
    }
}

#[pymethods]
impl Folder {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, max_deltas: usize, keep_older: usize) -> PyResult<Self> {
        let folder = py.detach(|| StoreFolder::open(path)).or_raise()?;
        Ok(Self(
            Mutex::new(folder.max_deltas(max_deltas).keep_older(keep_older)),
            Turns::default(),
        ))
    }

    fn steps(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        self.with(py, |folder| folder.steps())
    }

    fn saves(&self, py: Python<'_>) -> PyResult<Vec<Described>> {
        let table = |of: TableInfo| {
            (
                of.name,
                of.config.into(),
                of.learning_rate,
                of.rows,
                of.waiting,
            )
        };
        let save = |of: SaveInfo| {
            (
                of.step,
                of.is_full,
                of.bytes,
                of.dense_bytes,
                of.metadata,
                of.tables.into_iter().map(table).collect(),
            )
        };
        Ok(self
            .with(py, |folder| folder.saves())?
            .into_iter()
            .map(save)
            .collect())
    }

    /// Checks every file of the folder. Ctrl-C interrupts the check between two files.
    fn verify(
        &self,
        py: Python<'_>,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<(Vec<u64>, Vec<String>, u64)> {
        let tell = |done: u64, total: u64| {
            let told = Python::attach(|py| {
                py.check_signals()?;
                progress
                    .iter()
                    .try_for_each(|progress| progress.call1(py, (done, total)).map(drop))
            });
            told.map_err(|error| Error::Other(error.into()))
        };
        // Verify a clone without holding the lock, so that `progress` may call this folder's
        // methods.
        let folder = self.with(py, |folder| Ok(folder.clone()))?;
        let report = py.detach(|| folder.verify_with(tell)).or_raise()?;
        let damaged = report.damaged.iter().map(ToString::to_string).collect();
        Ok((report.sound_steps, damaged, report.bytes))
    }

    fn save(
        &self,
        py: Python<'_>,
        snapshot: &Snapshot,
        metadata: BTreeMap<String, String>,
        overwrite: bool,
        ranks: Option<Ranks>,
    ) -> PyResult<(u64, bool, usize, usize, u64, Option<u64>)> {
        let report = self.with(py, |folder| {
            *folder = folder.clone().overwrite(overwrite);
            match ranks {
                Some(mut ranks) => folder.save_across(&mut ranks, &snapshot.0, metadata),
                None => folder.save_with(&snapshot.0, metadata),
            }
        })?;
        Ok((
            report.step,
            report.is_full,
            report.rows,
            report.removed,
            report.bytes,
            report.damaged_step,
        ))
    }
}

#[pyclass(frozen, module = "tensorhold._native")]
pub(crate) struct Follower(StoreFollower, Turns);

#[pymethods]
impl Follower {
    #[new]
    #[allow(unsafe_code)]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        cache: Option<PathBuf>,
        dtype: Option<&str>,
    ) -> PyResult<Self> {
        let mut options = StoreFollower::options();
        if let Some(name) = dtype {
            options = options.precision(PRECISIONS.value(name)?);
        }
        if let Some(cache) = cache {
            // SAFETY: nothing else may write to a cache file while it is mapped. The Python class
            // `StoreFollower` documents that condition for its caller, as Python's own `mmap`
            // leaves it to the caller. The files are private to their owner.
            options = unsafe { options.cache(cache) };
        }
        Ok(Self(
            py.detach(|| options.open(path)).or_raise()?,
            Turns::default(),
        ))
    }

    /// Returns the step that is being served, the time of its save in seconds since 1970, and the
    /// last poll's error.
    fn status(&self) -> (Option<u64>, Option<f64>, Option<String>) {
        let status = self.0.status();
        let seconds = status.saved_at.map(|time| {
            time.duration_since(UNIX_EPOCH)
                .unwrap_or_default()
                .as_secs_f64()
        });
        (status.step, seconds, status.last_error)
    }

    fn poll(&self, py: Python<'_>) -> PyResult<bool> {
        self.1.run(py, || self.0.poll())
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot(self.0.snapshot())
    }

    fn table(&self, name: &str) -> PyResult<Table> {
        self.0.table(name).map(Table).or_raise()
    }
}
