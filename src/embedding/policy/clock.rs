//! The clock by which a table's rows grow idle. It stands still while the table is frozen, and during a load.
//!
//! A row knows only the step that last wrote it, so the clock keeps a list of its pauses to turn steps into times.
//! The list is bounded. Forgetting a pause makes the rows from before it seem younger, and never older.

use std::sync::Arc;

use crate::embedding::versions::Step;

const MOST_PAUSES: usize = 64;

/// The last step of a pause, and the time that the clock showed throughout it.
type Pause = (Step, u64);

#[derive(Clone, Default)]
pub(crate) struct Clock(
    /// In ascending order. Most tables have never paused, and allocate nothing.
    Option<Arc<Vec<Pause>>>,
);

impl Clock {
    /// The clock with the pauses that a save lists, unless no run that has reached step `newest` could have made them.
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

    /// The last pause for which `is_passed` holds, or the start of the run, and the pause after that.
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

    /// The newest step whose rows have been `idle` for so long at `step`.
    pub(crate) fn last_idle_step(&self, step: Step, idle: u64) -> Option<Step> {
        Some(self.step_of(self.time_of(step).checked_sub(idle)?))
    }

    /// The step at which a row that `step` wrote will have been `idle` for so long, if the clock pauses no more.
    pub(crate) fn due(&self, step: Step, idle: u64) -> Option<Step> {
        let last_kept = self.step_of(self.time_of(step).checked_add(idle - 1)?);
        (last_kept < Step::MAX).then(|| last_kept.next())
    }

    /// Leaves `step` out. Pauses from before the table's limit of `idle` steps are the first to be forgotten.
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

    /// Makes the last pause go on to the end of `step`. A table that has had none was frozen from its start.
    pub(crate) fn prolong_pause(&mut self, step: Step) {
        let pauses = Arc::make_mut(self.0.get_or_insert_default());
        let (_, time) = pauses.pop().unwrap_or_default();
        pauses.push((step, time));
    }
}
