//! The calls to MPI.

#![allow(unsafe_code)]

use std::marker::PhantomData;

use rsmpi::environment::{self, Universe};
use rsmpi::topology::SimpleCommunicator;
use rsmpi::traits::{Communicator, CommunicatorCollectives, Destination, FromRaw, Source};
use rsmpi::{Threading, ffi, request};

use crate::error::{Error, Result};
use crate::exchange::{Wire, Word};

/// MPI counts in 32 bits, so a message travels in pieces of 64 MiB. Pieces between two ranks
/// arrive in the order they were sent.
const PIECE_WORDS: usize = 1 << 23;

/// A communicator that only we use.
pub(super) struct Link {
    /// First, so that it is freed before MPI ends.
    communicator: SimpleCommunicator,
    /// Ends MPI when dropped, if we started it.
    _universe: Option<Universe>,
    /// MPI may allow calls from one thread only.
    same_thread: PhantomData<*const ()>,
}

fn refusal(reason: &str) -> Error {
    Error::invalid("communicator", reason)
}

fn check_threads() -> Result<()> {
    let allowed = environment::threading_support() >= Threading::Funneled;
    (allowed.then_some(())).ok_or_else(|| refusal("a round needs MPI_THREAD_FUNNELED or more"))
}

impl Link {
    pub(super) fn world() -> Result<Self> {
        let (universe, _) = rsmpi::initialize_with_threading(Threading::Funneled)
            .ok_or_else(|| refusal("MPI can be started only once; use `from_handle`"))?;
        check_threads()?;
        Ok(Self {
            communicator: universe.world().duplicate(),
            _universe: Some(universe),
            same_thread: PhantomData,
        })
    }

    /// # Safety
    ///
    /// `handle` stands for a live communicator. Until the result is dropped, MPI stays initialised
    /// and allows this thread to make calls whenever the result is used.
    pub(super) unsafe fn duplicate(handle: i32) -> Result<Self> {
        if !environment::is_initialized() || environment::is_finalized() {
            return Err(refusal("MPI is not running"));
        }
        check_threads()?;
        // SAFETY: MPI is running, and the caller vouches for the handle and the thread. The
        // duplicate is a new intra-communicator that nobody else frees, as `from_raw` requires.
        let communicator = unsafe {
            let (theirs, mut ours) = (ffi::RSMPI_Comm_f2c(handle), ffi::RSMPI_COMM_NULL);
            let mut is_inter = 0;
            if theirs == ffi::RSMPI_COMM_NULL {
                return Err(refusal("it is MPI_COMM_NULL"));
            }
            if ffi::MPI_Comm_test_inter(theirs, &mut is_inter) != 0 || is_inter != 0 {
                return Err(refusal("it is not an intra-communicator"));
            }
            if ffi::MPI_Comm_dup(theirs, &mut ours) != 0 {
                return Err(refusal("MPI cannot duplicate it"));
            }
            // The `mpi` crate reads no return codes, so a lost message must end the job.
            ffi::MPI_Comm_set_errhandler(ours, ffi::RSMPI_ERRORS_ARE_FATAL);
            SimpleCommunicator::from_raw(ours)
        };
        Ok(Self {
            communicator,
            _universe: None,
            same_thread: PhantomData,
        })
    }
}

impl Wire for Link {
    fn place(&self) -> (usize, usize) {
        (
            self.communicator.rank() as usize,
            self.communicator.size() as usize,
        )
    }

    fn all_to_all(&self, words: &[Word]) -> Vec<Word> {
        let mut received = vec![0; words.len()];
        self.communicator.all_to_all_into(words, &mut received[..]);
        received
    }

    fn swap(&self, outgoing: &[&[Word]], incoming: &mut [&mut [Word]]) {
        let (rank, size) = self.place();
        let peer = |rank: usize| self.communicator.process_at_rank(rank as i32);
        request::scope(|scope| {
            let mut requests = Vec::new();
            for (from, message) in incoming.iter_mut().enumerate() {
                let pieces = message.chunks_mut(PIECE_WORDS);
                requests
                    .extend(pieces.map(|piece| peer(from).immediate_receive_into(scope, piece)));
            }
            // Each rank starts with its neighbour, so that they do not all start with rank 0.
            for to in (rank..size).chain(0..rank) {
                let pieces = outgoing[to].chunks(PIECE_WORDS);
                requests.extend(pieces.map(|piece| peer(to).immediate_send(scope, piece)));
            }
            requests
                .into_iter()
                .for_each(|request| request.wait_without_status());
        });
    }
}
