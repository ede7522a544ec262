//! Rounds and stores that span machines. Needs the feature `mpi`.
//!
//! A [`Communicator`] is a [`Transport`], for a [sharded](crate::embedding::EmbeddingStore::sharded)
//! store or for rounds.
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
use crate::averaging::Round;
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::ranks::{Group, Transport};

/// A group of ranks that train together.
///
/// All its ranks must make the same calls in the same order. It stays on the thread that made it.
///
/// Dropping it waits until each other rank next uses or drops its own. If one rank drops it early,
/// the others thus get [`Error::Rank`] and do not hang. That cannot reach a rank that is waiting on
/// *another* communicator, so a program with several should abort the job on an error of one rank.
pub struct Communicator(Link);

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
        Link::world().map(Self)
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
        unsafe { Link::duplicate(handle) }.map(Self)
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// The workers of `round` that this rank runs. With more ranks than workers, some run none.
    pub fn local_workers(&self, round: &Round) -> Range<usize> {
        round.local_workers(self)
    }

    /// Gives every rank the `bytes` of every rank, in rank order: to add up a loss, say, or to agree
    /// to stop.
    ///
    /// # Errors
    ///
    /// [`Error::Rank`] if a rank has dropped its communicator, and [`Error::Invalid`] if one has
    /// made another call instead.
    pub fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let ((), received) = Group::new(self)?.begin("all_gather", |messages| {
            messages.iter_mut().for_each(|to| to.list(bytes));
            Ok((String::new(), ()))
        })?;
        received.iter().map(|from| from.list()).collect()
    }
}

/// An exchange fails with [`Error::Rank`] if a rank has dropped its communicator. A rank that has no
/// memory for the messages that it is sent aborts, which ends the job: their senders are already waiting.
impl Transport for Communicator {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_to_all(&mut self, outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        self.0.all_to_all(outgoing)
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish()
    }
}
