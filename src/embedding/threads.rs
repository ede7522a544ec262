//! The threads that share a store's large calls.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use crate::sync::{AtomicUsize, Ordering, as_only_writer, in_user_model};

/// A call is shared among threads if it has at least this much [`work`], which takes about a
/// quarter of a millisecond. For less, waking a thread costs too much.
const LARGE: usize = if cfg!(any(tensorhold_model, fuzzing, miri)) {
    0
} else {
    500_000
};

/// Estimates the cost of a call on `ids` ids whose rows have `dim` weights. The unit is the cost of
/// one weight, and finding an id costs about 48 of those.
pub(super) fn work(ids: usize, dim: usize) -> usize {
    ids.saturating_mul(dim + 48)
}

/// Threads for a [store](super::EmbeddingStore::with_threads) to share its large calls among. By
/// default it uses the current rayon pool. No result depends on them.
///
/// ```
/// use tensorhold::embedding::{EmbeddingStore, Threads};
///
/// /// Keeps all work on the caller's thread.
/// struct Caller;
///
/// impl Threads for Caller {
///     fn count(&self) -> usize {
///         1
///     }
///
///     fn run(&self, work: &(dyn Fn() + Sync)) {
///         work();
///     }
/// }
///
/// let store = EmbeddingStore::new(1).with_threads(Caller);
/// ```
pub trait Threads: Send + Sync + 'static {
    /// How many threads [`run`](Self::run) uses. If it is 1, `run` is not called.
    fn count(&self) -> usize;

    /// Calls `work` on [`count`](Self::count) threads at once, of which the caller's should be one,
    /// and returns when all those calls have returned. Each call takes jobs until none is left, so
    /// it does no harm if some start late or not at all.
    fn run(&self, work: &(dyn Fn() + Sync));
}

struct CurrentRayonPool;

impl Threads for CurrentRayonPool {
    fn count(&self) -> usize {
        // Loom cannot see rayon's threads.
        if cfg!(any(tensorhold_model, fuzzing)) || in_user_model() {
            1
        } else {
            rayon::current_num_threads()
        }
    }

    fn run(&self, work: &(dyn Fn() + Sync)) {
        rayon::in_place_scope(|scope| {
            (1..self.count()).for_each(|_| scope.spawn(|_| work()));
            work();
        });
    }
}

/// A store's [`Threads`]. A panic on one of them leaves the store in the same state as an error
/// does, which is why they are asserted to be unwind-safe.
pub(super) struct SharedThreads(AssertUnwindSafe<Arc<dyn Threads>>);

impl Clone for SharedThreads {
    fn clone(&self) -> Self {
        Self(AssertUnwindSafe(self.0.clone()))
    }
}

impl SharedThreads {
    pub(super) fn new(threads: impl Threads) -> Self {
        Self(AssertUnwindSafe(Arc::new(threads)))
    }

    pub(super) fn rayon() -> Self {
        Self::new(CurrentRayonPool)
    }

    /// Chooses the threads for a call that has this amount of [`work`].
    #[allow(clippy::absurd_extreme_comparisons)]
    pub(super) fn team(&self, work: usize) -> Team<'_> {
        let count = if work >= LARGE { self.0.count() } else { 1 };
        Team {
            threads: (count > 1).then_some(&**self.0),
            count: count.max(1),
            work,
        }
    }
}

/// The threads of one call.
#[derive(Clone, Copy)]
pub(super) struct Team<'a> {
    /// The threads to use, or `None` if the caller works alone.
    threads: Option<&'a dyn Threads>,
    count: usize,
    /// The work of the whole call.
    work: usize,
}

impl Team<'_> {
    pub(super) const ALONE: Self = Self {
        threads: None,
        count: 1,
        work: 0,
    };

    pub(super) fn is_alone(self) -> bool {
        self.threads.is_none()
    }

    /// The number of jobs into which to cut a piece of the call that has this amount of `work`, so
    /// that no thread has to do far more than its share.
    pub(super) fn parts(self, work: usize) -> usize {
        match self.threads {
            // Each cut repeats some work, so a job may have up to a quarter more than one thread's
            // share.
            Some(_) => ((work as f64 * self.count as f64 / self.work.max(1) as f64 + 0.75)
                as usize)
                .clamp(1, self.count),
            None => 1,
        }
    }

    /// Runs `work`, during which this call's threads are the only ones that write to the store's
    /// maps.
    pub(super) fn writing<R>(self, work: impl FnOnce() -> R) -> R {
        if self.is_alone() {
            as_only_writer(work)
        } else {
            work()
        }
    }

    /// Calls `run` on `jobs`, and returns the error of the earliest job in the list that failed.
    /// When threads share the jobs, those with the most `work` start first and all are run. When
    /// the caller works alone, it goes in order and stops at an error.
    pub(super) fn try_for_each<J: Send, E: Send>(
        self,
        jobs: impl IntoIterator<Item = J>,
        work: impl Fn(&J) -> usize,
        run: impl Fn(J) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let Some(threads) = self.threads else {
            return jobs.into_iter().try_for_each(run);
        };
        let jobs = Vec::from_iter(jobs);
        if jobs.len() < 2 {
            return jobs.into_iter().try_for_each(run);
        }
        let mut order = Vec::from_iter(0..jobs.len());
        order.sort_by_cached_key(|&position| std::cmp::Reverse(work(&jobs[position])));
        // A counter gives each job to one thread, so nobody ever waits for one of these locks.
        let cells = Vec::from_iter(jobs.into_iter().map(|job| Mutex::new((Some(job), None))));
        // The jobs are dealt out into one lane for each thread, and a thread steals from the other
        // lanes once its own is empty. So a table tends to stay with one thread, and in that
        // thread's cache, from a lookup to the step and on to the next lookup.
        let (caller, lanes) = (
            thread::current().id(),
            Vec::from_iter((0..self.count).map(AtomicUsize::new)),
        );
        let take_jobs = || {
            let own = match thread::current().id() == caller {
                true => 0,
                false => 1 + rayon::current_thread_index().unwrap_or(0) % (self.count - 1),
            };
            for next in lanes[own..].iter().chain(&lanes[..own]) {
                // ORDERING: Relaxed, since atomicity alone makes the numbers distinct. `run` orders
                // the jobs' data.
                while let Some(&position) = order.get(next.fetch_add(self.count, Ordering::Relaxed))
                {
                    let (job, outcome) = &mut *cells[position]
                        .lock()
                        .unwrap_or_else(PoisonError::into_inner);
                    *outcome = job.take().map(&run);
                }
            }
        };
        threads.run(&take_jobs);
        take_jobs();
        cells.into_iter().try_for_each(|cell| {
            let (_, outcome) = cell.into_inner().unwrap_or_else(PoisonError::into_inner);
            outcome.expect("a job panicked on one of the store's threads")
        })
    }
}
