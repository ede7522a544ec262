//! Which steps can still be read.

use std::mem;

use super::step::Step;
use crate::sync::{self, Arc};

/// The right to read one published step. No version that the step sees is reused while it lives.
#[derive(Clone)]
pub(crate) struct Lease {
    pub(super) timeline: u64,
    pub(super) step: Step,
    holders: Arc<()>,
}

impl Lease {
    fn new(timeline: u64, step: Step) -> Self {
        let holders = Arc::new(());
        Self {
            timeline,
            step,
            holders,
        }
    }

    pub(crate) fn step(&self) -> Step {
        self.step
    }

    /// Identifies the timeline in this process.
    pub(crate) fn timeline(&self) -> u64 {
        self.timeline
    }

    /// Gives the lease back if it has other holders.
    fn end(self) -> Option<Self> {
        // Success acquires every other holder's release of the count, so their reads come before
        // any reuse. Merely reading the count would not.
        let holders = Arc::try_unwrap(self.holders).err()?;
        Some(Self { holders, ..self })
    }
}

/// A lease on each step that may still have readers. Only it makes leases on new steps.
pub(crate) struct Timeline {
    newest: Lease,
    /// In ascending order.
    older: Vec<Lease>,
    /// The steps whose last lease has gone since a step was published.
    ended: Vec<Step>,
}

impl Timeline {
    /// A timeline that starts at `step`, and a lease on that.
    pub(crate) fn new(step: Step) -> (Self, Lease) {
        let (newest, older) = (Lease::new(sync::unique_id(), step), Vec::new());
        let lease = newest.clone();
        (
            Self {
                newest,
                older,
                ended: Vec::new(),
            },
            lease,
        )
    }

    /// Begins an attempt at the next step.
    pub(crate) fn attempt(&mut self) -> Attempt<'_> {
        let ended = &mut self.ended;
        let still_held = |lease: Lease| {
            let step = lease.step;
            let held = lease.end();
            ended.extend(held.is_none().then_some(step));
            held
        };
        self.older = mem::take(&mut self.older)
            .into_iter()
            .filter_map(still_held)
            .collect();
        Attempt { timeline: self }
    }
}

/// One try at the next step. Every map that a failed try has changed must have begun it before it is published.
pub(crate) struct Attempt<'a> {
    timeline: &'a mut Timeline,
}

impl Attempt<'_> {
    /// The step that is being made.
    pub(crate) fn step(&self) -> Step {
        self.timeline.newest.step.next()
    }

    pub(super) fn timeline(&self) -> u64 {
        self.timeline.newest.timeline
    }

    /// The steps whose last lease has gone since a step was published.
    pub(crate) fn ended(&self) -> &[Step] {
        &self.timeline.ended
    }

    /// The newest step before `end` that has a lease. `end` is a published step.
    pub(super) fn leased_before(&self, end: Step) -> Option<Step> {
        let older = &self.timeline.older;
        let before = &older[..older.partition_point(|lease| lease.step < end)];
        before.last().map(Lease::step)
    }

    /// How many of the steps after `step`, and before the newest, have a lease.
    pub(super) fn leases_after(&self, step: Step) -> usize {
        let older = &self.timeline.older;
        older.len() - older.partition_point(|lease| lease.step <= step)
    }

    /// Makes the step readable. It takes `self`, so no map is still being written.
    pub(crate) fn publish(self) -> Lease {
        let lease = Lease::new(self.timeline(), self.step());
        let replaced = mem::replace(&mut self.timeline.newest, lease.clone());
        self.timeline.older.push(replaced);
        self.timeline.ended.clear();
        lease
    }
}
