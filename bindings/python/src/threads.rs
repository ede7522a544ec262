//! The pool that steps run on. A forked process has none of its parent's threads, so it makes its own.

use std::num::NonZero;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{env, mem, process, thread};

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
    /// The default is worked out once, so that it stays the size of the pool.
    fn count(&mut self) -> usize {
        self.count.get_or_insert_with(default_count).get()
    }
}

/// The same limit as the package's `set_num_threads` has.
const MOST_THREADS: NonZero<usize> = NonZero::new(1024).unwrap();

/// A variable that is not a positive number counts as unset, as it does for rayon and OpenMP. OpenMP's may list
/// a number for each level of nesting, of which the first is the outermost.
fn default_count() -> NonZero<usize> {
    let read = |name| env::var(name).ok()?.split(',').next()?.trim().parse().ok();
    (read("RAYON_NUM_THREADS").or_else(|| read("OMP_NUM_THREADS")))
        .or_else(|| thread::available_parallelism().ok())
        .map_or(NonZero::<usize>::MIN, |count| count.min(MOST_THREADS))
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
