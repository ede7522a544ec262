//! Read-copy-update on an [`ArcCell`]: the one loop of load, copy and compare-and-swap.

use super::backend::ArcCell;
use super::user_model::SchedulingPoint;

impl<T> ArcCell<T> {
    /// Installs the value that `next` makes from the current one, and returns the outcome that came
    /// with it. An error installs nothing. Each try is one step of a user's loom model, at `point`.
    ///
    /// **Progress:** lock-free. `next` runs again only if another thread's change came first.
    #[inline]
    pub(crate) fn try_update<R, E>(
        &self,
        point: &SchedulingPoint,
        mut next: impl FnMut(&T) -> Result<(T, R), E>,
    ) -> Result<R, E> {
        loop {
            point.reach();
            let current = self.load();
            let outcome = match next(&current) {
                Ok((new, outcome)) => self.replace(&current, new).then_some(Ok(outcome)),
                Err(error) => Some(Err(error)),
            };
            drop(current); // Now, so that a panic in this drop does not leak `outcome`.
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
    }

    /// Like [`try_update`](Self::try_update), where `change` edits a clone of the current value.
    #[inline]
    pub(crate) fn try_edit<R, E>(
        &self,
        point: &SchedulingPoint,
        mut change: impl FnMut(&mut T) -> Result<R, E>,
    ) -> Result<R, E>
    where
        T: Clone,
    {
        self.try_update(point, |current| {
            let mut next = current.clone();
            change(&mut next).map(|outcome| (next, outcome))
        })
    }
}
