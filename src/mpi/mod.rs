//! Rounds and stores that span machines. Needs the feature `mpi`.
//!
//! A [`Communicator`] is the [`Transport`] of a [sharded](crate::embedding::EmbeddingStore::sharded) store.
//!
//! For rounds, every rank makes the same tables and calls [`Round::run_across`] in place of [`Round::run`]. The
//! result has the bits that one process would give.
//!
//! ```standalone_crate
//! use tensorhold::{AveragingProxy, Combine, Round, mpi::Communicator, ndarray::Array2};
//!
//! let mut world = Communicator::world()?;
//! let table = AveragingProxy::new(Array2::<f32>::zeros((1000, 16))).with_rule(Combine::Sum);
//! Round::new(8)?.run_across(&mut world, [&table], |worker, [table]| {
//!     table.writeable(worker % 2)?[0] += 1.0;
//!     Ok(())
//! })?;
//! assert_eq!(table.snapshot().row(1)?[0], 4.0); // On every rank.
//! # Ok::<(), tensorhold::Error>(())
//! ```
//!
//! Nothing here is lock-free: each call waits for all ranks. Readers of the tables still never wait.

mod link;

use std::fmt;
use std::ops::Range;

use self::link::Link;
use crate::averaging::{AveragingProxy, Round, RoundOutcome, Writer};
use crate::embedding::Transport;
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::exchange::{Ranks, Wire, share};
use crate::rows::Float;

/// A group of ranks that train together.
///
/// All its ranks must make the same calls in the same order. It stays on the thread that made it.
///
/// Dropping it waits until each other rank next uses or drops its own. If one rank drops it early,
/// the others thus get [`Error::Rank`] and do not hang. That cannot reach a rank that is waiting on
/// *another* communicator, so a program with several should abort the job on an error of one rank.
pub struct Communicator {
    rank: usize,
    size: usize,
    ranks: Ranks<Link>,
}

impl Communicator {
    /// Starts MPI, and gives all the ranks of the job. Dropping the result ends MPI for good, and
    /// waits until every rank does so.
    ///
    /// A program that has other uses for MPI starts it itself, and calls
    /// [`from_handle`](Self::from_handle).
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if MPI has been started before, or allows no other threads.
    pub fn world() -> Result<Self> {
        Link::world().map(Self::new)
    }

    /// The ranks of a communicator of your own, which is duplicated so that our messages never meet
    /// yours. `handle` is what `MPI_Comm_c2f` gives for it, which is an integer in every MPI.
    ///
    /// # Safety
    ///
    /// - `handle` stands for a live communicator.
    /// - MPI stays initialised until the result is dropped.
    /// - Until then, MPI's level of thread support allows this thread to make calls whenever the
    ///   result is used.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if MPI is not running or allows no other threads, or if `handle` is
    /// `MPI_COMM_NULL` or an inter-communicator.
    #[allow(unsafe_code)]
    pub unsafe fn from_handle(handle: i32) -> Result<Self> {
        // SAFETY: the caller guarantees a live `handle`, and that MPI stays usable on this thread.
        unsafe { Link::duplicate(handle) }.map(Self::new)
    }

    fn new(link: Link) -> Self {
        let (rank, size) = link.place();
        let ranks = Ranks::new(link);
        Self { rank, size, ranks }
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The workers of `round` that this rank runs. With more ranks than workers, some run none.
    pub fn local_workers(&self, round: &Round) -> Range<usize> {
        share(round.workers(), self.rank, self.size)
    }

    /// Gives every rank the `bytes` of every rank, in rank order: to add up a loss, say, or to agree
    /// to stop.
    ///
    /// # Errors
    ///
    /// [`Error::Rank`] if a rank has dropped its communicator, and [`Error::Invalid`] if one has
    /// begun a round instead.
    pub fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.ranks.all_gather(bytes)
    }
}

/// For a [sharded](crate::embedding::EmbeddingStore::sharded) store. Its errors are those of
/// [`all_gather`](Communicator::all_gather).
impl Transport for Communicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_to_all(&mut self, outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        self.ranks.all_to_all(&outgoing)
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .finish()
    }
}

impl Round {
    /// [`run`](Self::run), with the workers shared out among the ranks of `communicator`, which
    /// must all make this call. Each rank's tables end with the bits that `run` would give them.
    ///
    /// The outcome has the results of [this rank's workers](Communicator::local_workers) only.
    ///
    /// # Errors
    ///
    /// If the round fails on one rank it fails on all, and no table has changed. The rank with the
    /// lowest failing worker or row gets the error that `run` would give, and the others get its
    /// text in an [`Error::Rank`].
    ///
    /// [`Error::Invalid`], before any worker runs, if the ranks differ in the number of workers, or
    /// in a table's shape, type, rule, limits or values. Two custom rules are taken to be the same.
    ///
    /// # Panics
    ///
    /// Passes on a panic of `work` or of a custom rule, once the other ranks have been told.
    pub fn run_across<T: Float, R: Send, const N: usize>(
        &self,
        communicator: &mut Communicator,
        tables: [&AveragingProxy<T>; N],
        work: impl Fn(usize, &mut [Writer<'_, T>; N]) -> Result<R> + Sync,
    ) -> Result<RoundOutcome<R, T, N>> {
        communicator.ranks.run(self, tables, work)
    }
}
