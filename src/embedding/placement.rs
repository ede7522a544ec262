//! Which rank holds which shards.

use super::versions::{SHARDS, shard_of};
use crate::error::{Error, Result};
use crate::ranks::Transport;

/// One of `size` ranks. Each holds consecutive shards, so a save's files need no other order.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Placement {
    pub(super) rank: usize,
    pub(super) size: usize,
}

impl Placement {
    /// That of a store in one process.
    pub(super) const WHOLE: Self = Self { rank: 0, size: 1 };

    pub(super) fn of(transport: &dyn Transport) -> Result<Self> {
        let (rank, size) = (transport.rank(), transport.size());
        if rank < size && size <= SHARDS {
            return Ok(Self { rank, size });
        }
        let reason =
            format!("a store spans from 1 to {SHARDS} ranks, and this is rank {rank} of {size}");
        Err(Error::invalid("transport", reason))
    }

    #[inline]
    pub(super) fn rank_of(self, id: u64) -> usize {
        shard_of(id) * self.size / SHARDS
    }

    #[inline]
    pub(super) fn holds(self, id: u64) -> bool {
        self.size == 1 || self.rank_of(id) == self.rank
    }

    #[cfg(feature = "checkpoint")]
    pub(super) fn shards(self) -> std::ops::Range<usize> {
        let first = |rank: usize| (rank * SHARDS).div_ceil(self.size);
        first(self.rank)..first(self.rank + 1)
    }

    /// Of a list with an item for each rank, those of the other ranks, with their numbers.
    pub(super) fn others<T>(self, items: &mut [T]) -> impl Iterator<Item = (usize, &mut T)> {
        items
            .iter_mut()
            .enumerate()
            .filter(move |&(rank, _)| rank != self.rank)
    }

    /// Refuses a `call` from another place than the store's.
    pub(super) fn check(self, call: Self) -> Result<()> {
        let Self { rank, size } = self;
        let reason = match call {
            _ if call == self => return Ok(()),
            Self::WHOLE => "so it needs `step_across` and `save_across`, with its transport".into(),
            _ if self == Self::WHOLE => "so make it with `sharded` or `restore_across`".into(),
            _ => format!("and the transport is rank {} of {}", call.rank, call.size),
        };
        Err(Error::invalid(
            "store",
            format!("it has the shards of rank {rank} of {size}, {reason}"),
        ))
    }
}
