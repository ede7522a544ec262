//! Repeatable training: a fixed number of logical workers, then one collapse.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{array, ptr};

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::copies::Copies;
use super::plan::Collapsed;
use super::state::State;
use super::{AveragingProxy, Float, TableSnapshot, Writer};
use crate::error::{Error, Result};

/// Runs steps of training that give the same bits on any number of threads.
///
/// A round calls a closure once for each *logical worker*, with a [`Writer`] on each table, and
/// then collapses the tables in parallel. The number of workers is part of the result. The number
/// of threads never is. Make one `Round` and [run](Self::run) it many times.
///
/// ```
/// use tensorhold::{AveragingProxy, Combine, Round, ndarray::Array2};
///
/// let table = AveragingProxy::new(Array2::<f32>::zeros((3, 2))).with_rule(Combine::Sum);
/// let outcome = Round::new(8)?.run([&table], |worker, [table]| {
///     table.writeable(worker % 3)?[0] += 1.0;
///     Ok(worker * worker)
/// })?;
///
/// assert_eq!(outcome.results[7], 49);
/// assert_eq!(outcome.snapshots[0].view().column(0).to_vec(), [3.0, 3.0, 2.0]);
/// assert_eq!((outcome.stats.copies, outcome.stats.rows), (8, 3));
/// # Ok::<(), tensorhold::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Round {
    workers: usize,
    pool: Option<Arc<ThreadPool>>,
}

/// What a [`Round`] gives back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RoundOutcome<R, T, const N: usize> {
    /// What each worker returned, in order.
    pub results: Vec<R>,
    /// Each table as this round left it. Serve and save these: separate calls of
    /// [`snapshot`](AveragingProxy::snapshot) may fall either side of a round.
    pub snapshots: [TableSnapshot<T>; N],
    /// How much work the round was.
    pub stats: RoundStats,
}

/// The work of one round, over all its tables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoundStats {
    /// The copies of rows that the workers made.
    pub copies: usize,
    /// The rows that had a copy.
    pub rows: usize,
    /// The rows that had several, and so went through the rule.
    pub shared_rows: usize,
    /// The tables that were copied whole, because no earlier buffer was free.
    pub copied_tables: usize,
    /// The time until the last worker finished.
    pub work_time: Duration,
    /// The time taken to combine and publish.
    pub collapse_time: Duration,
}

const MAX_WORKERS: usize = 1 << 16;
const MAX_THREADS: usize = 1 << 10;

impl Round {
    /// Rounds of `workers` logical workers, on the caller's current rayon pool.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless `workers` is from 1 to 65,536.
    pub fn new(workers: usize) -> Result<Self> {
        check_count("number of workers", workers, MAX_WORKERS)?;
        Ok(Self {
            workers,
            pool: None,
        })
    }

    /// Runs on a pool of its own, with this many threads.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless `threads` is from 1 to 1,024 and the system can start them.
    pub fn with_threads(mut self, threads: usize) -> Result<Self> {
        let what = "number of threads";
        check_count(what, threads, MAX_THREADS)?;
        let pool = ThreadPoolBuilder::new().num_threads(threads).build();
        let pool = pool.map_err(|cause| Error::invalid(what, format!("{threads}: {cause}")))?;
        self.pool = Some(Arc::new(pool));
        Ok(self)
    }

    /// The number of logical workers.
    pub fn workers(&self) -> usize {
        self.workers
    }

    /// Calls `work(worker, writers)` for every worker, with one writer for each of `tables`, and
    /// collapses what they wrote. All tables are computed before any is published.
    ///
    /// **Not lock-free:** a round waits for its workers. Readers still never wait, and other
    /// writers get [`Error::Busy`] meanwhile.
    ///
    /// # Errors
    ///
    /// The error of the lowest worker that failed or wrote a bad row; what a
    /// [collapse](AveragingProxy::collapse) can report; [`Error::Busy`] if a table has open
    /// writers, pending copies or another round; [`Error::Invalid`] if a table comes twice or a
    /// worker moves its writers. No table has changed.
    ///
    /// # Panics
    ///
    /// Passes on a panic of `work` or of a custom rule. No table has changed, and all stay usable.
    pub fn run<T: Float, R: Send, const N: usize>(
        &self,
        tables: [&AveragingProxy<T>; N],
        work: impl Fn(usize, &mut [Writer<'_, T>; N]) -> Result<R> + Sync,
    ) -> Result<RoundOutcome<R, T, N>> {
        let mut claims = Vec::with_capacity(N);
        for (position, &table) in tables.iter().enumerate() {
            if let Some(first) = tables[..position].iter().position(|&t| ptr::eq(t, table)) {
                let reason = format!("numbers {first} and {position} are the same table");
                return Err(Error::invalid("tables", reason));
            }
            claims.push(Claim::new(table)?);
        }
        let run = || self.run_claimed(claims, &work);
        match &self.pool {
            Some(pool) => pool.install(run),
            None => run(),
        }
    }

    fn run_claimed<T: Float, R: Send, const N: usize>(
        &self,
        claims: Vec<Claim<'_, T>>,
        work: &(impl Fn(usize, &mut [Writer<'_, T>; N]) -> Result<R> + Sync),
    ) -> Result<RoundOutcome<R, T, N>> {
        let started = Instant::now();
        let mut idle: [_; N] = array::from_fn(|t| claims[t].table.round_slabs.take());
        let mut slab = |t: usize| {
            let idle = idle[t].as_mut().and_then(Vec::pop);
            idle.unwrap_or_else(|| Copies::new(claims[t].table.width))
        };
        let slabs: Vec<[_; N]> = (0..self.workers)
            .map(|_| array::from_fn(&mut slab))
            .collect();

        // Every worker runs, whichever fail, so that the error reported never depends on timing.
        let finished: Vec<Result<_>> = (slabs.into_par_iter().enumerate().with_max_len(1))
            .map(|(worker, slabs)| self.run_worker(worker, &claims, slabs, work))
            .collect();
        let (results, slabs): (Vec<R>, Vec<_>) = finished.into_iter().collect::<Result<_>>()?;
        let mut stats = RoundStats {
            copies: slabs.iter().flatten().map(Copies::len).sum(),
            work_time: started.elapsed(),
            ..RoundStats::default()
        };

        let computed: Vec<Result<_>> = (claims.par_iter().enumerate())
            .map(|(t, claim)| claim.compute(&slabs.iter().map(|s| &s[t]).collect::<Vec<_>>()))
            .collect();
        let computed = computed.into_iter().collect::<Result<Vec<_>>>()?;
        for collapsed in computed.iter().flatten() {
            stats.rows += collapsed.changed.len();
            stats.shared_rows += collapsed.shared_rows;
            stats.copied_tables += usize::from(collapsed.copied_table);
        }

        recycle(&claims, slabs);
        let mut published = claims
            .into_iter()
            .zip(computed)
            .map(|(c, next)| c.publish(next));
        let snapshots = array::from_fn(|_| published.next().expect("each table has a claim"));
        stats.collapse_time = started.elapsed().saturating_sub(stats.work_time);
        Ok(RoundOutcome {
            results,
            snapshots,
            stats,
        })
    }

    fn run_worker<T: Float, R, const N: usize>(
        &self,
        worker: usize,
        claims: &[Claim<'_, T>],
        slabs: [Copies<T>; N],
        work: impl Fn(usize, &mut [Writer<'_, T>; N]) -> Result<R>,
    ) -> Result<(R, [Copies<T>; N])> {
        let key = worker as u64;
        let mut each_claim = claims.iter();
        let mut writers = slabs.map(|slab| {
            let Claim { table, state, .. } = each_claim.next().expect("each table has a claim");
            let share = table.limits.copy_bytes / self.workers;
            Writer::in_round(table, key, state.sight(key), slab, share)
        });
        let result = work(worker, &mut writers)?;

        if !(writers.iter().zip(claims)).all(|(writer, claim)| writer.is_lent(claim.table, worker))
        {
            let reason = format!("worker {worker} did not leave them in their places");
            return Err(Error::invalid("writers", reason));
        }
        let slabs = writers.each_mut().map(Writer::take_copies);
        for (slab, claim) in slabs.iter().zip(claims) {
            claim.table.limits.check_copies(key, slab)?;
        }
        Ok((result, slabs))
    }
}

fn check_count(what: &'static str, count: usize, max: usize) -> Result<()> {
    if !(1..=max).contains(&count) {
        let reason = format!("expected 1 to {max}, got {count}");
        return Err(Error::invalid(what, reason));
    }
    Ok(())
}

/// Keeps the slabs so that each worker pops its own, which has the right size, in the next round.
fn recycle<T: Float, const N: usize>(claims: &[Claim<'_, T>], slabs: Vec<[Copies<T>; N]>) {
    let mut idle: [_; N] = array::from_fn(|_| Vec::with_capacity(slabs.len()));
    for of_worker in slabs.into_iter().rev() {
        for (idle, mut slab) in idle.iter_mut().zip(of_worker) {
            slab.clear();
            idle.push(slab);
        }
    }
    for (claim, idle) in claims.iter().zip(idle) {
        claim.table.round_slabs.put(idle);
    }
}

/// A round's exclusive right to write to a table. Dropping it releases the table.
struct Claim<'table, T: Float> {
    table: &'table AveragingProxy<T>,
    state: State<T>,
    /// The version to publish with the release.
    next: Option<TableSnapshot<T>>,
}

impl<'table, T: Float> Claim<'table, T> {
    fn new(table: &'table AveragingProxy<T>) -> Result<Self> {
        let state = table.try_transition(|state| {
            state.check_no_round()?;
            let reason = if !state.open.is_empty() {
                "it has open writers; commit or drop them before a round"
            } else if state.copies() > 0 {
                "it has pending copies; collapse or discard them before a round"
            } else {
                state.in_round = true;
                return Ok(state.clone());
            };
            Err(Error::Busy { reason })
        })?;
        let next = None;
        Ok(Self { table, state, next })
    }

    /// The next version, unless nothing was written.
    fn compute(&self, slabs: &[&Copies<T>]) -> Result<Option<Collapsed<T>>> {
        let written = slabs.iter().any(|slab| slab.len() > 0);
        let compute = || self.table.compute(&self.state.version, slabs, true);
        written.then(compute).transpose()
    }

    fn publish(mut self, collapsed: Option<Collapsed<T>>) -> TableSnapshot<T> {
        let current = self.state.version.clone();
        let Some(Collapsed {
            version, changed, ..
        }) = collapsed
        else {
            return current;
        };
        self.table.keep_spare(current, &version, changed);
        self.next = Some(version.clone());
        version
    }
}

impl<T: Float> Drop for Claim<'_, T> {
    fn drop(&mut self) {
        self.table.transition(|state| {
            if let Some(version) = &self.next {
                state.publish(version.clone());
            }
            state.in_round = false;
        });
    }
}
