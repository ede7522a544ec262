//! The name of a slot.

use crate::sync::{AtomicU32, Ordering};

/// A slot's number, with the top bit set for a tombstone's. Only a claim makes one that leads to a slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::embedding::versions) struct Link(pub(super) u32);

impl Link {
    /// The end of a chain.
    pub(in crate::embedding::versions) const NONE: Self = Self(0);
    /// Among a lease's shortcuts, this stands for [`NONE`](Self::NONE), which there means that the id has no shortcut.
    pub(in crate::embedding::versions) const ABSENT: Self = Self(Self::TOMBSTONE);
    pub(super) const TOMBSTONE: u32 = 1 << 31;

    #[inline(always)]
    pub(in crate::embedding::versions) fn is_tombstone(self) -> bool {
        self.0 & Self::TOMBSTONE != 0
    }

    /// Whether it leads to a version that has a row.
    #[inline(always)]
    pub(in crate::embedding::versions) fn is_row(self) -> bool {
        self.0.cast_signed() > 0
    }

    #[inline(always)]
    pub(super) fn slot(self) -> u32 {
        self.0 & !Self::TOMBSTONE
    }
}

pub(in crate::embedding::versions) struct AtomicLink(AtomicU32);

impl AtomicLink {
    pub(in crate::embedding::versions) fn none() -> Self {
        Self(AtomicU32::new(Link::NONE.0))
    }

    #[inline(always)]
    pub(in crate::embedding::versions) fn load(&self, ordering: Ordering) -> Link {
        Link(self.0.load(ordering))
    }

    #[inline(always)]
    pub(in crate::embedding::versions) fn store(&self, link: Link, ordering: Ordering) {
        self.0.store(link.0, ordering);
    }
}
