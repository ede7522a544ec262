//! Tracks which steps still have readers, by keeping a reference count for each published step.

use std::mem;

use super::step::Step;
use crate::sync::{self, Arc};

/// The right to read one published step. While any clone of the lease lives, the slots of the
/// versions that its step sees are not reused.
#[derive(Clone)]
pub(crate) struct Lease {
    /// The id of the [`Timeline`] that made this lease.
    pub(super) timeline: u64,
    pub(super) step: Step,
    /// The reference count that all clones of this lease share.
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

    /// Ends the lease and returns `None` if this is its last clone. Otherwise returns the lease.
    fn end(self) -> Option<Self> {
        // Success acquires every other holder's release of the count, so their reads come before
        // any reuse. Merely reading the count would not.
        let holders = Arc::try_unwrap(self.holders).err()?;
        Some(Self { holders, ..self })
    }
}

/// The history of one store's steps. It keeps a clone of the lease on each step that may still have
/// readers, and it is the only source of leases on new steps.
pub(crate) struct Timeline {
    newest: Lease,
    /// The leases on earlier steps that have not been found to have ended, by ascending step.
    older: Vec<Lease>,
    /// The steps whose leases were found to have ended since the last step was published.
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

    /// Begins an attempt at the next step, and ends each older lease that no reader holds any
    /// longer.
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

/// One try at the next step. Dropping it without [publishing](Self::publish) makes it a failed
/// attempt.
///
/// A failed attempt leaves its versions in the maps that it changed, and the next attempt has the
/// same step number. That attempt must therefore [begin](super::Editor::begin) on each of those
/// maps, which undoes the changes, before it is published. `step/agenda.rs` keeps their tables
/// listed until an attempt succeeds.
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

    /// The steps whose leases were found to have ended since the last step was published.
    pub(crate) fn ended(&self) -> &[Step] {
        &self.timeline.ended
    }

    /// The newest step before `end` that has a lease. `end` is a published step.
    pub(super) fn leased_before(&self, end: Step) -> Option<Step> {
        let older = &self.timeline.older;
        let before = &older[..older.partition_point(|lease| lease.step < end)];
        before.last().map(Lease::step)
    }

    /// Counts the leased steps that are later than `step`, not including the newest published step.
    pub(super) fn leases_after(&self, step: Step) -> usize {
        let older = &self.timeline.older;
        older.len() - older.partition_point(|lease| lease.step <= step)
    }

    /// Makes the step readable, and returns its lease. Every editor borrows the attempt, so taking
    /// `self` proves that no map is still being written.
    pub(crate) fn publish(self) -> Lease {
        let lease = Lease::new(self.timeline(), self.step());
        let replaced = mem::replace(&mut self.timeline.newest, lease.clone());
        self.timeline.older.push(replaced);
        self.timeline.ended.clear();
        lease
    }
}
