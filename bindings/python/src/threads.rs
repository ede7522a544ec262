//! The pool that steps run on. A forked process has none of its parent's threads, so it makes its own.

use std::num::NonZero;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{mem, process, thread};

use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

struct Threads {
    count: Option<NonZero<usize>>,
    /// With the process that started it.
    pool: Option<(u32, Arc<ThreadPool>)>,
}

/// It is only locked under the GIL, which Python also holds to fork. So no child finds it locked.
fn threads(_: Python<'_>) -> MutexGuard<'static, Threads> {
    static THREADS: Mutex<Threads> = Mutex::new(Threads {
        count: None,
        pool: None,
    });
    let mut threads = THREADS.lock().unwrap_or_else(PoisonError::into_inner);
    // Dropping a parent's pool would take locks that its threads may have held.
    mem::forget(threads.pool.take_if(|(owner, _)| *owner != process::id()));
    threads
}

impl Threads {
    fn count(&self) -> usize {
        self.count
            .or_else(|| thread::available_parallelism().ok())
            .map_or(1, NonZero::get)
    }
}

#[pyfunction]
pub(crate) fn get_num_threads(py: Python<'_>) -> usize {
    threads(py).count()
}

#[pyfunction]
pub(crate) fn set_num_threads(py: Python<'_>, count: NonZero<usize>) {
    *threads(py) = Threads {
        count: Some(count),
        pool: None,
    };
}

pub(crate) fn pool(py: Python<'_>) -> PyResult<Arc<ThreadPool>> {
    let mut threads = threads(py);
    if let Some((_, pool)) = &threads.pool {
        return Ok(pool.clone());
    }
    let pool = ThreadPoolBuilder::new()
        .num_threads(threads.count())
        .build();
    let pool = pool.map_err(|error| {
        let count = threads.count();
        PyMemoryError::new_err(format!(
            "cannot start {count} threads, for lack of memory or by a limit on processes: {error}"
        ))
    })?;
    Ok(threads
        .pool
        .insert((process::id(), Arc::new(pool)))
        .1
        .clone())
}

/// Runs `work` on the pool, without the GIL.
pub(crate) fn on_pool<R: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> PyResult<R> + Send,
) -> PyResult<R> {
    let pool = pool(py)?;
    py.detach(|| pool.install(work))
}
