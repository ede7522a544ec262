//! Folders and followers.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tensorhold::embedding::{StoreFolder, StoreFollower};

use crate::error::OrRaise;
use crate::ranks::Ranks;
use crate::read::Snapshot;
use crate::table::Table;

/// Lets threads take turns, and refuses a process that was forked during a turn, which nothing there would end.
#[derive(Default)]
struct Turns {
    /// How many threads have or want a turn, and of which process. They change only under the GIL.
    threads: AtomicU32,
    process: AtomicU32,
}

impl Turns {
    fn run<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> tensorhold::Result<R> + Send,
    ) -> PyResult<R> {
        // ORDERING: Relaxed, since the GIL orders them.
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

    fn verify(&self, py: Python<'_>) -> PyResult<(Vec<u64>, Vec<String>, u64)> {
        let report = self.with(py, |folder| folder.verify())?;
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
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        Ok(Self(
            py.detach(|| StoreFollower::open(path)).or_raise()?,
            Turns::default(),
        ))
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
