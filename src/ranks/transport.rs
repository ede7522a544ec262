//! What ranks need from the network.

use crate::error::Result;

/// Carries bytes between the processes of a job, which are called ranks.
///
/// A [sharded](crate::embedding::EmbeddingStore::sharded) store and a
/// [round across ranks](crate::Round::run_across) run on any transport. With the feature `mpi`, a
/// `mpi::Communicator` is one. All ranks must run one release of this crate, on machines of one byte
/// order, and make the same collective calls in the same order.
pub trait Transport {
    /// This rank's number, from 0. It never changes.
    fn rank(&self) -> usize;

    /// The number of ranks. It never changes.
    fn size(&self) -> usize;

    /// Sends `outgoing[r]` to each rank `r`, this one too, and returns what each sent here, in rank
    /// order. It must deliver exactly the bytes that were sent, since messages have no checksum. It is
    /// called on the thread that made the collective call.
    ///
    /// # Errors
    ///
    /// It must fail, or end the process, rather than wait for a rank that has gone. After that the
    /// ranks may be at different steps, so end the job and restore it. [`Error::other`](crate::Error::other) makes
    /// an error of yours.
    fn all_to_all(&mut self, outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>>;
}

/// The transport of a job that has only one rank.
#[cfg(feature = "checkpoint")]
pub(crate) struct Alone;

#[cfg(feature = "checkpoint")]
impl Transport for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn all_to_all(&mut self, outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        Ok(outgoing)
    }
}
