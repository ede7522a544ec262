//! The clock that measures how long a table's rows have been idle. Its *time* is the number of
//! steps that have counted towards `evict_idle`. It pauses while the table is frozen, and during a
//! load.
//!
//! A row records only the step that last wrote it, so the clock keeps a list of its pauses to
//! convert steps to times. The list is bounded. Forgetting a pause makes the rows from before it
//! seem younger, and never older.

use std::sync::Arc;

use crate::embedding::versions::Step;

const MOST_PAUSES: usize = 64;

/// The last step of a pause, and the time that the clock showed throughout it.
type Pause = (Step, u64);

#[derive(Clone, Default)]
pub(crate) struct Clock(
    /// The pauses, in ascending order. Most tables have never paused, and allocate nothing.
    Option<Arc<Vec<Pause>>>,
);

impl Clock {
    /// Returns a clock with the pauses that a save lists, or `None` if they could not have arisen
    /// in a run that has reached step `newest`.
    #[cfg(feature = "checkpoint")]
    pub(crate) fn with_pauses(saved: &[[u64; 2]], newest: Step) -> Option<Self> {
        let pauses = Vec::from_iter(saved.iter().map(|&[end, time]| (Step::new(end), time)));
        let follows = |(end, time): Pause, &(next_end, next_time): &Pause| {
            let is_possible =
                next_time.checked_sub(time)? <= next_end.get().checked_sub(end.get())?;
            is_possible.then_some((next_end, next_time))
        };
        let (end, _) = pauses.iter().try_fold((Step::ZERO, 0), follows)?;
        (end <= newest && pauses.len() <= MOST_PAUSES)
            .then(|| Self((!pauses.is_empty()).then(|| pauses.into())))
    }

    /// The pauses as a save lists them.
    #[cfg(feature = "checkpoint")]
    pub(crate) fn saved_pauses(&self) -> Vec<[u64; 2]> {
        Vec::from_iter(self.pauses().iter().map(|&(end, time)| [end.get(), time]))
    }

    fn pauses(&self) -> &[Pause] {
        self.0.as_deref().map_or(&[], Vec::as_slice)
    }

    /// Returns the last pause for which `is_passed` holds, and the pause after it. If `is_passed`
    /// holds for none, the start of the run stands in for the first of the two.
    fn around(&self, is_passed: impl Fn(&Pause) -> bool) -> (Pause, Option<&Pause>) {
        let (passed, later) = (self.pauses()).split_at(self.pauses().partition_point(is_passed));
        (passed.last().copied().unwrap_or_default(), later.first())
    }

    /// The number of steps that had counted by the end of `step`.
    pub(crate) fn time_of(&self, step: Step) -> u64 {
        let ((end, time), next) = self.around(|&(end, _)| end <= step);
        (time + step.since(end)).min(next.map_or(u64::MAX, |&(_, time)| time))
    }

    /// The last step at whose end the clock showed no more than `time`.
    fn step_of(&self, time: u64) -> Step {
        let ((end, shown), _) = self.around(|&(_, shown)| shown <= time);
        end.later_by(time - shown)
    }

    /// The newest step whose rows have been idle for at least `idle` counted steps by the end of
    /// `step`, if there is one.
    pub(crate) fn last_idle_step(&self, step: Step, idle: u64) -> Option<Step> {
        Some(self.step_of(self.time_of(step).checked_sub(idle)?))
    }

    /// The step at which a row that was written in `step` will have been idle for `idle` counted
    /// steps, if the clock does not pause again.
    pub(crate) fn due(&self, step: Step, idle: u64) -> Option<Step> {
        let last_kept = self.step_of(self.time_of(step).checked_add(idle - 1)?);
        (last_kept < Step::MAX).then(|| last_kept.next())
    }

    /// Pauses the clock for `step`, so that this step does not count.
    ///
    /// If the list of pauses is full, one is forgotten. That is the oldest, if even the second
    /// oldest is beyond the table's limit of `idle` steps. Otherwise it is the one whose neighbours
    /// are closest in time.
    pub(crate) fn pause(&mut self, step: Step, idle: Option<u64>) {
        let time = self.time_of(step.previous());
        let pauses = Arc::make_mut(self.0.get_or_insert_default());
        pauses.pop_if(|&mut (_, shown)| shown == time);
        pauses.push((step, time));

        if pauses.len() > MOST_PAUSES && idle.is_some_and(|idle| time - pauses[1].1 >= idle) {
            pauses.remove(0);
        } else if pauses.len() > MOST_PAUSES {
            let span = |&middle: &usize| pauses[middle + 1].1 - pauses[middle - 1].1;
            let least_missed = (1..MOST_PAUSES).min_by_key(span);
            pauses.remove(least_missed.expect("there are many"));
        }
    }

    /// Extends the last pause to the end of `step`. If there is no pause yet, the table is taken to
    /// have been frozen from its start.
    pub(crate) fn prolong_pause(&mut self, step: Step) {
        let pauses = Arc::make_mut(self.0.get_or_insert_default());
        let (_, time) = pauses.pop().unwrap_or_default();
        pauses.push((step, time));
    }
}
