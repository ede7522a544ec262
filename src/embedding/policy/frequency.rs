//! Eviction by frequency. Each row counts how often its id has been pushed, and that count halves
//! in every *half-life*, which is a number of steps.
//!
//! Counts decay lazily. A row stores its count as of the step that last wrote it, and the binary
//! exponent of that count is the row's *class*. A row of class `c` decays to a count of one after
//! `c` half-lives, so rows are evicted in the order of `step + c · half-life`. Within a class that
//! is the order of the steps, which a map keeps anyway.
//!
//! The half-life adapts to the number of ids that are pushed to the table, so that one rule suits
//! any size of batch and of table.

use crate::embedding::versions::{CLASS_SHIFT, Step};

/// The number of classes. Any higher class counts as the last.
pub(crate) const CLASSES: usize = 24;

/// A half-life is the number of steps in which `IDS_FOR_A_ROW * max_rows` ids are pushed to the
/// table.
const IDS_FOR_A_ROW: u128 = 16;

/// The bits of 1.0. A row's last word stores its count as the bits of an `f32` minus `ONE`, so the
/// word's high bits are the count's exponent, which is the row's class.
const ONE: u32 = 1.0_f32.to_bits();
const _: () = assert!(CLASS_SHIFT == f32::MANTISSA_DIGITS - 1);

/// The stored count of a row whose id has occurred once.
pub(crate) const FRESH: u32 = 0;

/// Stored counts of this value or more do not encode a finite number.
#[cfg(feature = "checkpoint")]
pub(crate) const INFINITE: u32 = f32::INFINITY.to_bits() - ONE;

/// The number of `ids` that have been pushed to a table, on all ranks, in the steps after `since`.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Traffic {
    pub(crate) since: Step,
    pub(crate) ids: u64,
}

impl Traffic {
    /// Returns the traffic after `step` has pushed `ids` more ids.
    pub(crate) fn and(self, step: Step, ids: usize) -> Self {
        Self {
            since: if self.ids == 0 {
                step.previous()
            } else {
                self.since
            },
            ids: self.ids.saturating_add(ids as u64),
        }
    }

    /// Computes the rate at which counts decay in `step`, for a table with this `max_rows`.
    pub(crate) fn decay(self, step: Step, max_rows: usize) -> Decay {
        let steps =
            (IDS_FOR_A_ROW * max_rows as u128).saturating_mul(step.since(self.since).into());
        let half_life = (steps / u128::from(self.ids.max(1))).clamp(1, 1 << 48) as u64;
        Decay {
            step,
            half_life,
            bits_in_a_step: f64::from(1 << CLASS_SHIFT) / half_life as f64,
        }
    }
}

/// The rate at which counts decay, as of one step.
#[derive(Clone, Copy)]
pub(crate) struct Decay {
    step: Step,
    pub(crate) half_life: u64,
    /// How much a stored count decreases in each step.
    bits_in_a_step: f64,
}

impl Decay {
    /// Returns the new stored count of a row whose id was pushed `occurrences` times in this step.
    /// `old` has the row's previous stored count, and the step that wrote it.
    ///
    /// The decay subtracts from the float's bits. That halves the count exactly in each half-life,
    /// and nearly smoothly in between.
    #[inline(always)]
    pub(crate) fn count(self, old: Option<(u32, Step)>, occurrences: u32) -> u32 {
        let decayed = old.map_or(0, |(word, step)| {
            (word + ONE).saturating_sub((self.step.since(step) as f64 * self.bits_in_a_step) as u32)
        });
        (f32::from_bits(decayed) + occurrences as f32)
            .max(1.0)
            .to_bits()
            - ONE
    }
}
