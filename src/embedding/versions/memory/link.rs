//! The name of a slot.

use crate::error::Result;
use crate::map::MODEL_OR_FUZZING;
use crate::rows::room;
use crate::sync::{AtomicU32, Ordering};

/// A slot's position in its arena. Rows and tombstones have an arena each, so only a [`Link`]
/// identifies a slot within a map.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SlotNumber(pub(super) u32);

/// A slot's number, with the top bit set for a tombstone's. Only a claim makes one that leads to a slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::embedding::versions) struct Link(pub(super) u32);

impl Link {
    /// The end of a chain.
    pub(in crate::embedding::versions) const NONE: Self = Self(0);
    /// Among a lease's shortcuts, this stands for [`NONE`](Self::NONE), which there means that the id has no shortcut.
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

    /// Whether it leads to a version that has a row.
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

/// Some links of rows, with a bit for each slot of one range. It gives them back in the order of their memory.
pub(in crate::embedding::versions) struct LinkSet {
    bits: Vec<u64>,
    first: SlotNumber,
    /// The lowest slot above the range that it has been offered.
    next: Option<SlotNumber>,
}

impl LinkSet {
    /// Its bits take at most 2 MiB.
    const RANGE: u32 = if MODEL_OR_FUZZING { 64 } else { 1 << 24 };

    pub(in crate::embedding::versions) fn new() -> Self {
        Self {
            bits: Vec::new(),
            first: SlotNumber(0),
            next: None,
        }
    }

    /// Takes the link if it is in the range.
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

    /// Visits the links that it has taken.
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

    /// An empty set for the next range that had any of the links.
    pub(in crate::embedding::versions) fn for_the_rest(self) -> Option<Self> {
        self.next.map(|first| Self {
            first,
            ..Self::new()
        })
    }
}
