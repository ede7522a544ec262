//! The pool that large calls share their work with. A forked process has none of its parent's threads, so it makes its own.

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

/// The pool, with the process that started it. Nobody waits for this lock, since a fork may have left it locked for good.
static POOL: Mutex<Option<(u32, Arc<ThreadPool>)>> = Mutex::new(None);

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

/// It takes the GIL, under which Python changes the environment.
#[pyfunction]
pub(crate) fn get_num_threads(_py: Python<'_>) -> usize {
    // ORDERING: Relaxed, here and below, since the number is the whole message.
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

/// The pool of `count` threads, unless another thread is getting it or it cannot be started.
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

/// A store's threads: the caller's own, and one fewer than their number from the pool.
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

/// Waking a thread can take a tenth of a millisecond, so one that expects to be needed soon yields for this long before it sleeps.
const AWAKE: Duration = Duration::from_micros(500);

fn stay_awake(mut is_waiting: impl FnMut() -> bool) {
    let start = Instant::now();
    while is_waiting() && start.elapsed() < AWAKE {
        thread::yield_now();
    }
}

/// Keeps one of the pool's threads awake until it has had another job.
fn linger() {
    thread_local!(static IS_LINGERING: Cell<bool> = const { Cell::new(false) });
    // One that came from another thread must not pile up on this one's stack.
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
