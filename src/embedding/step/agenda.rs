//! Tracks which tables a step has to visit even though no commit names them. A table that is not
//! visited costs the step nothing.

use std::collections::BTreeSet;
use std::mem;

use crate::embedding::policy::Clock;
use crate::embedding::table::Maps;
use crate::embedding::versions::{Attempt, Step};

/// The reasons for which tables will need a visit: work left over from their last step, the end of
/// a lease that they retain versions for, or rows that become idle.
#[derive(Default)]
pub(super) struct Agenda {
    /// The tables that the next attempt visits in any case.
    next: Vec<usize>,
    /// Pairs of a leased step, and a table that keeps versions for it.
    leases: BTreeSet<(Step, usize)>,
    /// Pairs of a step, and a table that may have idle rows to evict from that step on.
    idle: BTreeSet<(Step, usize)>,
    /// For each table number that an attempt has seen, the step under which the table is in `idle`.
    idle_steps: Vec<Option<Step>>,
}

impl Agenda {
    /// Returns the numbers of the tables that `attempt` has to visit, in ascending order. `tables`
    /// are those that have changes, and `count` is the number of tables that the store has ever
    /// had.
    ///
    /// They all stay on the agenda until [`finish`](Self::finish), so the attempt after a failed
    /// one visits them again.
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

    /// Takes the visited tables off the agenda. Call it once the attempt is sure to be published,
    /// and then [`note`](Self::note) each of those tables.
    pub(super) fn finish(&mut self) {
        self.next.clear();
    }

    /// Schedules the next visit to a table that has just been visited. `evict_idle` is the table's
    /// setting, or `None` if the table is frozen.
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

    /// Sets the step from which a table may have idle rows, or clears it if `due` is `None`.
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
