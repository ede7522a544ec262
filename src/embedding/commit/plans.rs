//! The [plans](crate::embedding::plan) that a writer's lookups leave for its pushes.

use std::fmt;
use std::sync::Arc;

use crate::embedding::plan::Push;
use crate::embedding::table::Table;

type Plan = (Table, Box<Push>);

/// What a [writer](super::StoreWriter)'s last lookup in each table found out about its ids, which
/// makes a push and a step of the same ids quicker. No result depends on it.
///
/// Unlike a writer, it keeps no old rows alive. So it is cheap to keep for a backward pass that may
/// never come.
#[derive(Default)]
pub struct Plans(
    /// Each plan with its table's number, sorted by that number and then in the order that the
    /// plans were made. A plan that has been taken leaves `None` behind.
    Vec<(usize, Option<Plan>)>,
);

impl Plans {
    /// The positions of the plans for `table`. Usually there is one plan for each of a run of
    /// consecutive tables, so the position is guessed from the table's number before any search.
    fn of(&self, table: &Table) -> std::ops::Range<usize> {
        let (plans, number) = (&self.0, table.0.number);
        let guess = plans.first().map_or(0, |&(first, _)| {
            number.saturating_sub(first).min(plans.len())
        });
        let is_before = |&(ours, _): &(usize, _)| ours < number;
        let is_right =
            plans[..guess].last().is_none_or(is_before) && !plans.get(guess).is_some_and(is_before);
        let start = if is_right {
            guess
        } else {
            plans.partition_point(is_before)
        };
        start
            ..start
                + plans[start..]
                    .iter()
                    .take_while(|&&(ours, _)| ours == number)
                    .count()
    }

    /// Forgets the plans for `table`.
    pub(super) fn forget(&mut self, table: &Table) {
        let range = self.of(table);
        self.0.drain(range).for_each(recycle);
    }

    pub(super) fn add(&mut self, table: &Table, plan: Box<Push>) {
        let end = self.of(table).end;
        self.0
            .insert(end, (table.0.number, Some((table.clone(), plan))));
    }

    /// Takes the first remaining plan for `table`, together with its handle on the table. So a push
    /// of the same features as a lookup gets their plans in the right order.
    pub(super) fn take(&mut self, table: &Table) -> Option<Plan> {
        let range = self.of(table);
        self.0[range]
            .iter_mut()
            .find_map(|(_, plan)| plan.take_if(|(ours, _)| Arc::ptr_eq(&ours.0, &table.0)))
    }
}

fn recycle((_, plan): (usize, Option<Plan>)) {
    plan.into_iter()
        .for_each(|(table, plan)| table.recycle(plan));
}

impl Drop for Plans {
    fn drop(&mut self) {
        self.0.drain(..).for_each(recycle);
    }
}

impl fmt::Debug for Plans {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plans").finish_non_exhaustive()
    }
}
