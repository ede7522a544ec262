//! Eviction by frequency. Each row counts its pushed occurrences, and a count halves with every *half-life* of steps.
//!
//! No count is touched to make it decay. A row has its count as of the step that wrote it, and the count's power of
//! two is the row's *class*. A row of class `c` has decayed to a count of one after `c` half-lives, so rows go in the order
//! of `step + c · half-life`. Within a class that is the order of the steps, which a map keeps anyway.
//!
//! The half-life follows the table's traffic, so that one rule suits any size of batch and of table.

use crate::embedding::versions::{CLASS_SHIFT, Step};

/// Any higher class counts as the last.
pub(crate) const CLASSES: usize = 24;

/// A half-life is the steps in which a table is pushed so many ids for each row that it may have.
const IDS_FOR_A_ROW: u128 = 16;

/// A row's last word is the bits of its count, as an `f32`, less those of one. So its class is the count's exponent.
const ONE: u32 = 1.0_f32.to_bits();
const _: () = assert!(CLASS_SHIFT == f32::MANTISSA_DIGITS - 1);

/// The word of a row that has occurred once.
pub(crate) const FRESH: u32 = 0;

/// The words from this one on are no finite count.
#[cfg(feature = "checkpoint")]
pub(crate) const INFINITE: u32 = f32::INFINITY.to_bits() - ONE;

/// How many ids a table has been pushed, on all ranks, in the steps after `since`.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Traffic {
    pub(crate) since: Step,
    pub(crate) ids: u64,
}

impl Traffic {
    /// The traffic once `step` has brought so many more `ids`.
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

    /// How counts decay in `step`, in a table of `max_rows`.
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

#[derive(Clone, Copy)]
pub(crate) struct Decay {
    step: Step,
    pub(crate) half_life: u64,
    bits_in_a_step: f64,
}

impl Decay {
    /// The new word of a row that has so many `occurrences` in this step. `old` has its word so far, and the step that wrote that.
    ///
    /// Taking from a float's bits halves it exactly in each half-life, and nearly smoothly in between.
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
