//! The thread pool that large calls share their work with. A forked process has none of its
//! parent's threads, so it starts a pool of its own.

use std::cell::Cell;
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, mem, process, thread};

use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tensorhold::embedding::Threads;

/// The number of threads, or 0 until it has been worked out.
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// The pool, with the id of the process that started it. We only ever `try_lock` this mutex,
/// because a fork may have left it locked for ever.
static POOL: Mutex<Option<(u32, Arc<ThreadPool>)>> = Mutex::new(None);

/// The largest number of threads. The Python package's `set_num_threads` has the same limit.
const MOST_THREADS: NonZero<usize> = NonZero::new(1024).unwrap();

/// Reads the default number of threads from the environment, or else counts the cores.
///
/// A variable that is not a positive number counts as unset, as it does for rayon and OpenMP.
/// `OMP_NUM_THREADS` may list a number for each level of nesting, and we use the first, which is
/// for the outermost level.
fn default_count() -> NonZero<usize> {
    let read = |name| env::var(name).ok()?.split(',').next()?.trim().parse().ok();
    (read("RAYON_NUM_THREADS").or_else(|| read("OMP_NUM_THREADS")))
        .or_else(|| thread::available_parallelism().ok())
        .map_or(NonZero::<usize>::MIN, |count| count.min(MOST_THREADS))
}

/// Returns the number of threads. The first call reads the environment, so this requires the GIL,
/// which Python holds when it changes the environment.
#[pyfunction]
pub(crate) fn get_num_threads(_py: Python<'_>) -> usize {
    // ORDERING: Relaxed, here and below, since `COUNT` publishes no other data.
    if COUNT.load(Ordering::Relaxed) == 0 {
        set_num_threads(default_count());
    }
    COUNT.load(Ordering::Relaxed)
}

#[pyfunction]
pub(crate) fn set_num_threads(count: NonZero<usize>) {
    COUNT.store(count.get(), Ordering::Relaxed);
}

fn start(count: usize) -> Result<Arc<ThreadPool>, rayon::ThreadPoolBuildError> {
    ThreadPoolBuilder::new()
        .num_threads(count)
        .build()
        .map(Arc::new)
}

/// Returns this process's pool, and starts one if there is none with `count` threads. Returns
/// `None` if the mutex is locked or the threads cannot be started.
fn pool(count: usize) -> Option<Arc<ThreadPool>> {
    let mut pool = POOL.try_lock().ok()?;
    // Dropping a parent's pool would take locks that its threads may have held.
    mem::forget(pool.take_if(|(owner, _)| *owner != process::id()));
    if pool
        .as_ref()
        .is_none_or(|(_, pool)| pool.current_num_threads() != count)
    {
        *pool = Some((process::id(), start(count).ok()?));
    }
    pool.as_ref().map(|(_, pool)| pool.clone())
}

/// Runs a store's parallel work on the calling thread and on `COUNT - 1` threads of the pool.
pub(crate) struct CallerAndPool(());

impl CallerAndPool {
    pub(crate) fn new(py: Python<'_>) -> Self {
        get_num_threads(py);
        Self(())
    }
}

impl Threads for CallerAndPool {
    fn count(&self) -> usize {
        COUNT.load(Ordering::Relaxed)
    }

    fn run(&self, work: &(dyn Fn() + Sync)) {
        let Some(pool) = pool(self.count()) else {
            return work();
        };
        let working = AtomicUsize::new(pool.current_num_threads() - 1);
        let help = |_: &rayon::Scope<'_>| {
            work();
            // ORDERING: Relaxed, here and below, since the end of the scope orders the work.
            working.fetch_sub(1, Ordering::Relaxed);
            rayon::spawn(linger);
        };
        pool.in_place_scope(|scope| {
            (1..pool.current_num_threads()).for_each(|_| scope.spawn(help));
            work();
            stay_awake(|| working.load(Ordering::Relaxed) > 0);
        });
    }
}

/// How long a thread that expects more work soon keeps yielding before it sleeps. Waking a sleeping
/// thread can take a tenth of a millisecond.
const AWAKE: Duration = Duration::from_micros(500);

/// Yields until `is_waiting` returns false, for at most [`AWAKE`].
fn stay_awake(mut is_waiting: impl FnMut() -> bool) {
    let start = Instant::now();
    while is_waiting() && start.elapsed() < AWAKE {
        thread::yield_now();
    }
}

/// Keeps a pool thread awake until it has run another job, for at most [`AWAKE`].
fn linger() {
    thread_local!(static IS_LINGERING: Cell<bool> = const { Cell::new(false) });
    // `yield_now` may run a `linger` job that another thread spawned. That job must return at once,
    // or such jobs would pile up on this thread's stack.
    if !IS_LINGERING.replace(true) {
        stay_awake(|| rayon::yield_now() == Some(rayon::Yield::Idle));
        IS_LINGERING.set(false);
    }
}

/// Runs `work` inside the pool, without the GIL.
pub(crate) fn on_pool<R: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> PyResult<R> + Send,
) -> PyResult<R> {
    let count = get_num_threads(py);
    let pool = pool(count).map_or_else(|| start(count), Ok).map_err(|error| {
        PyMemoryError::new_err(format!("cannot start {count} threads, for lack of memory or by a limit on processes: {error}"))
    })?;
    py.detach(|| pool.install(work))
}
