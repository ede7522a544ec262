//! Chooses each model's preemption bound, and the models of the fast set.
//!
//! Costs are counted in executions rather than seconds, so that the bounds come out the same on
//! any machine under any load.

use crate::Model;
use crate::model::{Bound, TWIN};
use crate::record::Row;

/// The quick tier uses a model's recorded bound if that takes at most this many executions.
const QUICK_EXECUTIONS: usize = 20_000;

/// The fast set has every model that takes at most this many executions.
const FAST_EXECUTIONS: usize = 10_000;

/// The fast set also has these: the main race of each protocol that no cheap model covers.
pub(crate) const ALSO_FAST: [&str; 7] = [
    "catch_up::collapse_against_collapse",
    "dependency::two_removers_of_one_tensor",
    "holder::set_against_set",
    "holder::update_against_update",
    "pool::give_against_take",
    "table::collapse_against_collapse",
    "table::commit_against_collapse",
];

/// How deep to go.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Tier {
    /// The recorded bound where that is cheap, and otherwise the minimum.
    Quick,
    /// The recorded bound.
    Full,
    /// This bound, for every model that may have one.
    Fixed(usize),
    /// No bound if that takes fewer than this many executions, or else the recorded one.
    Tune(usize),
}

impl Model {
    /// Whether this is in the fast set. A model that has no `recorded` row yet is.
    pub(crate) fn is_fast(&self, recorded: Option<&Row>) -> bool {
        // A twin with a bound says little that its model does not.
        let is_telling = |row: &Row| row.bound.is_none() || !self.name.starts_with(TWIN);
        recorded.is_none_or(|row| row.executions <= FAST_EXECUTIONS && is_telling(row))
            || ALSO_FAST.contains(&self.name.as_str())
    }

    /// Whether it gets a twin: it has two threads, and is `recorded` with a bound.
    pub(crate) fn needs_a_twin(&self, recorded: Option<&Row>) -> bool {
        self.threads == 2
            && !self.always_unbounded
            && recorded.is_some_and(|row| row.bound.is_some())
    }

    fn minimum_bound(&self) -> Bound {
        (!self.always_unbounded).then_some(3)
    }

    /// Checks the model as deeply as `tier` and its `recorded` row say, and returns the new row.
    pub(crate) fn run(&self, tier: Tier, recorded: Option<Row>) -> Row {
        let given_up = recorded.map_or(0, |row| row.given_up);
        let bound = match (tier, recorded) {
            _ if self.always_unbounded => None,
            (Tier::Tune(budget), _) => return self.tune(budget, recorded),
            (Tier::Fixed(bound), _) => Some(bound),
            (Tier::Full, Some(row)) => row.bound,
            (Tier::Quick, Some(row)) if row.executions <= QUICK_EXECUTIONS => row.bound,
            (Tier::Full | Tier::Quick, _) => self.minimum_bound(),
        };
        self.run_to_the_end(bound, given_up)
    }

    fn run_to_the_end(&self, bound: Bound, given_up: usize) -> Row {
        let row = self.attempt(bound, usize::MAX, given_up);
        row.expect("no search is that long")
    }

    fn attempt(&self, bound: Bound, budget: usize, given_up: usize) -> Option<Row> {
        Some(Row {
            threads: self.threads,
            bound,
            executions: self.check(bound, budget)?,
            given_up,
        })
    }

    /// Tries no bound, and failing that keeps the `recorded` one or takes the minimum. A search that
    /// is recorded as given up is not repeated.
    fn tune(&self, budget: usize, recorded: Option<Row>) -> Row {
        let given_up = recorded.map_or(0, |row| row.given_up);
        let unbounded = (given_up < budget).then(|| self.attempt(None, budget, 0));
        let bound = recorded.and_then(|row| row.bound).or(self.minimum_bound());
        (unbounded.flatten()).unwrap_or_else(|| self.run_to_the_end(bound, budget.max(given_up)))
    }
}
