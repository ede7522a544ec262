//! Which rank holds which shards.

use std::ops::Range;

use super::versions::{SHARDS, shard_of};
use crate::error::{Error, Result};

/// One of `size` ranks. Each holds consecutive shards, so a save's files need no other order.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Placement {
    pub(super) rank: usize,
    pub(super) size: usize,
}

impl Placement {
    /// That of a store in one process.
    pub(super) const WHOLE: Self = Self { rank: 0, size: 1 };

    pub(super) fn new(rank: usize, size: usize) -> Result<Self> {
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
        self.rank_of(id) == self.rank
    }

    pub(super) fn shards_of(self, rank: usize) -> Range<usize> {
        let first = |rank: usize| (rank * SHARDS).div_ceil(self.size);
        first(rank)..first(rank + 1)
    }

    pub(super) fn shards(self) -> Range<usize> {
        self.shards_of(self.rank)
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
