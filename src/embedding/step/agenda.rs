//! Which tables a step has to visit though no commit names them. All others cost it nothing.

use std::collections::BTreeSet;
use std::mem;

use crate::embedding::policy::Clock;
use crate::embedding::table::Maps;
use crate::embedding::versions::{Attempt, Step};

#[derive(Default)]
pub(super) struct Agenda {
    /// The tables that the next attempt visits in any case.
    next: Vec<usize>,
    /// Pairs of a leased step, and a table that keeps versions for it.
    leases: BTreeSet<(Step, usize)>,
    /// Pairs of a step, and a table that may have idle rows by then.
    idle: BTreeSet<(Step, usize)>,
    /// By the number of each table that has been visited, its step in `idle`.
    idle_steps: Vec<Option<Step>>,
}

impl Agenda {
    /// The tables that `attempt` visits, in order, if the store has ever had `count`, and these `tables` have changes. They stay on the agenda
    /// until [`finish`](Self::finish), so the attempt after a failed one visits them all again.
    pub(super) fn begin(
        &mut self,
        attempt: &Attempt<'_>,
        count: usize,
        mut tables: Vec<usize>,
    ) -> Vec<usize> {
        tables.append(&mut self.next);
        tables.extend(self.idle_steps.len()..count);
        self.idle_steps.resize(count, None);
        for &step in attempt.ended() {
            while let Some(&pair) = self.leases.range((step, 0)..(step.next(), 0)).next() {
                self.leases.remove(&pair);
                tables.push(pair.1);
            }
        }
        tables.extend(
            self.idle
                .range(..(attempt.step().next(), 0))
                .map(|&(_, table)| table),
        );
        tables.sort();
        tables.dedup();
        self.next.clone_from(&tables);
        tables
    }

    /// Comes once the attempt is sure to be published, and before each of its tables is [noted](Self::note).
    pub(super) fn finish(&mut self) {
        self.next.clear();
    }

    /// Notes when a table that was visited needs its next visit. `evict_idle` is its limit, if its `clock` is running.
    pub(super) fn note(
        &mut self,
        table: usize,
        maps: &Maps,
        clock: &Clock,
        evict_idle: Option<u64>,
    ) {
        self.leases.extend(
            maps.all()
                .flat_map(|map| map.new_leases())
                .map(|&step| (step, table)),
        );
        let is_unsettled = maps.all().any(|map| map.is_unsettled());
        self.next.extend(is_unsettled.then_some(table));
        let oldest = || maps.all().filter_map(|map| map.oldest_step()).min();
        let due = evict_idle
            .filter(|_| !is_unsettled)
            .and_then(|steps| clock.due(oldest()?, steps));
        self.set_due(table, due);
    }

    /// Sets the step at which a table may have idle rows.
    pub(super) fn set_due(&mut self, table: usize, due: Option<Step>) {
        if let Some(step) = self
            .idle_steps
            .get_mut(table)
            .and_then(|step| mem::replace(step, due))
        {
            self.idle.remove(&(step, table));
        }
        self.idle.extend(due.map(|step| (step, table)));
    }
}
