//! Links, which are 32-bit references to slots.

use crate::error::Result;
use crate::map::MODEL_OR_FUZZING;
use crate::rows::room;
use crate::sync::{AtomicU32, Ordering};

/// A slot's position in its arena. Rows and tombstones have an arena each, so only a [`Link`]
/// identifies a slot within a map.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SlotNumber(pub(super) u32);

/// A reference to a slot: its number, with the top bit set if it is a tombstone's slot. Every link
/// other than `NONE` and `ABSENT` originates from [`Claims::claim`](super::Claims::claim).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::embedding::versions) struct Link(pub(super) u32);

impl Link {
    /// The end of a chain.
    pub(in crate::embedding::versions) const NONE: Self = Self(0);
    /// In a lease's shortcuts, this says that the lease sees no version of the id.
    /// [`NONE`](Self::NONE) cannot say that there, because it means that the id has no shortcut.
    pub(in crate::embedding::versions) const ABSENT: Self = Self(Self::TOMBSTONE);
    const TOMBSTONE: u32 = 1 << 31;

    #[inline(always)]
    pub(super) fn new(slot: SlotNumber, is_tombstone: bool) -> Self {
        Self(slot.0 | if is_tombstone { Self::TOMBSTONE } else { 0 })
    }

    #[inline(always)]
    pub(in crate::embedding::versions) fn is_tombstone(self) -> bool {
        self.0 & Self::TOMBSTONE != 0
    }

    /// Whether the link leads to a row, and so is neither `NONE` nor a tombstone's.
    #[inline(always)]
    pub(in crate::embedding::versions) fn is_row(self) -> bool {
        self.0.cast_signed() > 0
    }

    #[inline(always)]
    pub(super) fn slot(self) -> SlotNumber {
        SlotNumber(self.0 & !Self::TOMBSTONE)
    }

    /// Like [`slot`](Self::slot) for a link to a row, without masking the tombstone bit. For a
    /// tombstone's link the result is higher than the number of any slot.
    #[inline(always)]
    pub(super) fn row_slot(self) -> SlotNumber {
        SlotNumber(self.0)
    }
}

/// A [`Link`] that readers may load while the writer stores it.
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

/// A bitset of links to rows, which sorts them into the order of their memory. It covers a limited
/// range of slots, so a very large table takes [several passes](Self::for_the_rest).
pub(in crate::embedding::versions) struct LinkSet {
    bits: Vec<u64>,
    /// The first slot of the range.
    first: SlotNumber,
    /// The lowest slot that has been offered and lies above the range.
    next: Option<SlotNumber>,
}

impl LinkSet {
    /// The number of slots in the range. It limits the bitset to 2 MiB.
    const RANGE: u32 = if MODEL_OR_FUZZING { 64 } else { 1 << 24 };

    pub(in crate::embedding::versions) fn new() -> Self {
        Self {
            bits: Vec::new(),
            first: SlotNumber(0),
            next: None,
        }
    }

    /// Adds `link` to the set if its slot is in the range.
    #[inline(always)]
    pub(in crate::embedding::versions) fn offer(&mut self, link: Link) -> Result<()> {
        let slot = link.row_slot();
        let place = slot.0.wrapping_sub(self.first.0);
        if let Some(word) = self.bits.get_mut(place as usize / 64) {
            *word |= 1 << (place % 64);
        } else if place < Self::RANGE {
            room::resize(
                &mut self.bits,
                (place as usize / 64 + 1).next_power_of_two(),
                "a scan of a table",
            )?;
            self.bits[place as usize / 64] = 1 << (place % 64);
        } else if slot > self.first {
            self.next = Some(self.next.map_or(slot, |next| next.min(slot)));
        }
        Ok(())
    }

    /// Visits the links in the set, in ascending order.
    #[inline(always)]
    pub(in crate::embedding::versions) fn for_each(
        &self,
        mut visit: impl FnMut(Link) -> Result<()>,
    ) -> Result<()> {
        for (start, mut word) in (self.first.0..).step_by(64).zip(self.bits.iter().copied()) {
            while word != 0 {
                visit(Link(start + word.trailing_zeros()))?;
                word &= word - 1;
            }
        }
        Ok(())
    }

    /// Returns an empty set whose range starts at the lowest offered slot that lay above this
    /// range, or `None` if there was no such slot.
    pub(in crate::embedding::versions) fn for_the_rest(self) -> Option<Self> {
        self.next.map(|first| Self {
            first,
            ..Self::new()
        })
    }
}
