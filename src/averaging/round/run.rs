//! Runs the workers of a round, and collapses what they wrote.

use std::array;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::claim::Claim;
use super::outcome::{RoundOutcome, RoundStats, publish};
use crate::averaging::collapse::Collapsed;
use crate::averaging::proxy::AveragingProxy;
use crate::averaging::writer::Writer;
use crate::error::{Error, Result};
use crate::rows::{Copies, Float, Slab};
use crate::sync::in_user_model;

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
#[must_use = "a round does nothing until it is run"]
pub struct Round {
    workers: usize,
    pool: Option<Arc<ThreadPool>>,
}

/// Each worker's copies in each table.
type ByWorker<T, const N: usize> = Vec<[Copies<T>; N]>;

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
    /// [`Error::Invalid`] unless `threads` is from 1 to 1,024, and [`Error::Exhausted`] if the
    /// system cannot start them.
    pub fn with_threads(mut self, threads: usize) -> Result<Self> {
        check_count("number of threads", threads, MAX_THREADS)?;
        if in_user_model() {
            return Ok(self);
        }
        let pool = ThreadPoolBuilder::new().num_threads(threads).build();
        let pool = pool.map_err(|cause| Error::exhausted(format!("{threads} threads"), cause))?;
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
        let (claims, started) = (Claim::all(&tables)?, Instant::now());
        let (results, copies) = self.run_workers(0..self.workers, &claims, &work)?;
        let stats = RoundStats {
            copies: copies.iter().flatten().map(Copies::len).sum(),
            work_time: started.elapsed(),
            ..RoundStats::default()
        };
        let slabs = |table: usize| Vec::from_iter(copies.iter().map(|of| of[table].slab()));
        let computed = self.compute(&claims, array::from_fn::<_, N, _>(slabs))?;
        recycle(&claims, copies);
        Ok(publish(claims, computed, results, stats, started))
    }

    /// Runs `work` on this round's threads.
    pub(super) fn install<R: Send>(&self, work: impl FnOnce() -> R + Send) -> R {
        match &self.pool {
            Some(pool) => pool.install(work),
            None => work(),
        }
    }

    /// The results and the checked copies of `workers`, in order.
    pub(super) fn run_workers<T: Float, R: Send, const N: usize>(
        &self,
        workers: Range<usize>,
        claims: &[Claim<'_, T>],
        work: &(impl Fn(usize, &mut [Writer<'_, T>; N]) -> Result<R> + Sync),
    ) -> Result<(Vec<R>, ByWorker<T, N>)> {
        let mut idle: [_; N] = array::from_fn(|t| claims[t].table.spares().take_round_slabs());
        let mut slab = |t: usize| {
            let idle = idle[t].pop();
            idle.unwrap_or_else(|| Copies::new(claims[t].table.width()))
        };
        let tasks = Vec::from_iter(workers.map(|worker| (worker, array::from_fn(&mut slab))));

        // Every worker runs, whichever fail, so that the error reported never depends on timing.
        let run = |(worker, slabs)| self.run_worker(worker, claims, slabs, work);
        let finished: Vec<_> = match in_user_model() {
            true => tasks.into_iter().map(run).collect(),
            false => self.install(|| tasks.into_par_iter().with_max_len(1).map(run).collect()),
        };
        finished.into_iter().collect()
    }

    /// The next version of each table that has copies in its `slabs`.
    pub(super) fn compute<T: Float, const N: usize>(
        &self,
        claims: &[Claim<'_, T>],
        slabs: [Vec<Slab<'_, T>>; N],
    ) -> Result<Vec<Option<Collapsed<T>>>> {
        let compute = |table: usize| claims[table].compute(&slabs[table]);
        let computed: Vec<_> = match in_user_model() {
            true => (0..N).map(compute).collect(),
            false => self.install(|| (0..N).into_par_iter().map(compute).collect()),
        };
        computed.into_iter().collect()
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
            let claim = each_claim.next().expect("each table has a claim");
            claim.writer(key, slab, self.workers)
        });
        let result = work(worker, &mut writers)?;

        if !(writers.iter().zip(claims)).all(|(writer, claim)| writer.is_lent(claim.table, worker))
        {
            let reason = format!("worker {worker} did not leave them in their places");
            return Err(Error::invalid("writers", reason));
        }
        let slabs = writers.each_mut().map(Writer::take_copies);
        for (slab, claim) in slabs.iter().zip(claims) {
            let checked = claim.table.limits().check_copies(key, slab);
            checked.map_err(|error| error.in_table(claim.position))?;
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
pub(super) fn recycle<T: Float, const N: usize>(claims: &[Claim<'_, T>], slabs: ByWorker<T, N>) {
    let mut idle: [_; N] = array::from_fn(|_| Vec::with_capacity(slabs.len()));
    for of_worker in slabs.into_iter().rev() {
        for (idle, mut slab) in idle.iter_mut().zip(of_worker) {
            slab.clear();
            idle.push(slab);
        }
    }
    for (claim, idle) in claims.iter().zip(idle) {
        claim.table.spares().put_round_slabs(idle);
    }
}
