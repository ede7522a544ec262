//! The number of a step.

use std::fmt;

/// The number of a step. Steps are numbered from 1, and step 0 is the empty store before them.
///
/// A count of steps, such as an age or a half-life, is a plain `u64`. The public API and the stored
/// formats also use `u64`, and convert with [`new`](Self::new) and [`get`](Self::get).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Step(u64);

impl Step {
    /// The state before the first step. No row was made by it.
    pub(crate) const ZERO: Self = Self(0);
    /// An upper bound that excludes no step.
    pub(crate) const MAX: Self = Self(u64::MAX);

    #[inline(always)]
    pub(crate) fn new(number: u64) -> Self {
        Self(number)
    }

    #[inline(always)]
    pub(crate) fn get(self) -> u64 {
        self.0
    }

    #[inline(always)]
    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }

    #[inline(always)]
    pub(crate) fn previous(self) -> Self {
        Self(self.0 - 1)
    }

    /// How many steps this one comes after `earlier`.
    #[inline(always)]
    pub(crate) fn since(self, earlier: Self) -> u64 {
        self.0 - earlier.0
    }

    /// The step that comes `count` steps after this one, or [`MAX`](Self::MAX) on overflow.
    #[inline(always)]
    pub(crate) fn later_by(self, count: u64) -> Self {
        Self(self.0.saturating_add(count))
    }

    /// The step that came `count` steps before this one, unless that would be before step 0.
    #[inline(always)]
    pub(crate) fn earlier_by(self, count: u64) -> Option<Self> {
        self.0.checked_sub(count).map(Self)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
