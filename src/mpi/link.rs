//! The calls to MPI.
//!
//! In an exchange the ranks first swap the lengths of their messages, and then the messages. A rank
//! whose link is dropped takes part in one last swap of lengths, to say that it is leaving. The others
//! then get an error, and never wait for it again.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem;

use rsmpi::environment::{self, Universe};
use rsmpi::topology::SimpleCommunicator;
use rsmpi::traits::{Communicator, CommunicatorCollectives, Destination, FromRaw, Source};
use rsmpi::{Threading, ffi, request};

use crate::error::{Error, Result};

/// MPI counts in 32 bits, so a message travels in pieces of 64 MiB. Pieces between two ranks
/// arrive in the order they were sent.
const PIECE_BYTES: usize = 1 << 26;

/// A rank whose link is being dropped sends this in place of the length of a message.
const LEAVING: u64 = u64::MAX;

/// A communicator that only we use.
pub(super) struct Link {
    /// First, so that it is freed before MPI ends.
    communicator: SimpleCommunicator,
    /// Ends MPI when dropped, if we started it.
    _universe: Option<Universe>,
    /// A rank that has left. After that there are no exchanges.
    departed: Option<usize>,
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
            departed: None,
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
            departed: None,
            same_thread: PhantomData,
        })
    }

    pub(super) fn rank(&self) -> usize {
        self.communicator.rank() as usize
    }

    pub(super) fn size(&self) -> usize {
        self.communicator.size() as usize
    }

    /// Sends one message to each rank, and returns the message from each.
    pub(super) fn all_to_all(&mut self, mut outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let (given, rank, size) = (outgoing.len(), self.rank(), self.size());
        if given != size {
            let reason = format!("there are {given}, for {size} ranks");
            return Err(Error::invalid("messages", reason));
        }
        let own = mem::take(&mut outgoing[rank]);
        let lengths = self.swap_lengths(outgoing.iter().map(|to| to.len() as u64).collect())?;
        let mut incoming = Vec::from_iter(lengths.into_iter().map(|len| vec![0; len as usize]));

        let peer = |rank: usize| self.communicator.process_at_rank(rank as i32);
        request::scope(|scope| {
            let mut requests = Vec::new();
            for (from, message) in incoming.iter_mut().enumerate() {
                let pieces = message.chunks_mut(PIECE_BYTES);
                requests
                    .extend(pieces.map(|piece| peer(from).immediate_receive_into(scope, piece)));
            }
            // Each rank starts with its neighbour, so that they do not all start with rank 0.
            for to in (rank..size).chain(0..rank) {
                let pieces = outgoing[to].chunks(PIECE_BYTES);
                requests.extend(pieces.map(|piece| peer(to).immediate_send(scope, piece)));
            }
            requests
                .into_iter()
                .for_each(|request| request.wait_without_status());
        });
        incoming[rank] = own;
        Ok(incoming)
    }

    fn swap_lengths(&mut self, ours: Vec<u64>) -> Result<Vec<u64>> {
        let mut theirs = vec![0; ours.len()];
        if self.departed.is_none() {
            self.communicator
                .all_to_all_into(&ours[..], &mut theirs[..]);
            self.departed = theirs.iter().position(|&len| len == LEAVING);
        }
        match self.departed {
            Some(rank) => Err(Error::rank(rank, "it has dropped its communicator".into())),
            None => Ok(theirs),
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let _ = self.swap_lengths(vec![LEAVING; self.size()]);
    }
}
