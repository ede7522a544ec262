//! What the stores of all ranks must have in common before a collective call goes ahead.

use std::hash::Hash;

use crate::embedding::state::{State, Tables};
use crate::ranks::Description;

/// A store's seed, its step and the settings of its tables.
pub(crate) struct StoreDescription {
    /// The facts that are not about one table, each on a line.
    lines: String,
    tables: Tables,
    /// Whether the ranks must have the same learning rates too. A program may set those at any time
    /// between two steps, so they need not agree during a fetch.
    with_rates: bool,
}

impl StoreDescription {
    pub(in crate::embedding) fn new(state: &State, with_rates: bool) -> Self {
        let (seed, step, count) = (state.seed, state.step(), state.tables.len());
        Self {
            lines: format!("the seed {seed}\nthe store of step {step}\n{count} tables"),
            tables: state.tables.clone(),
            with_rates,
        }
    }

    /// Adds a fact.
    #[cfg(feature = "checkpoint")]
    pub(crate) fn and(mut self, line: &str) -> Self {
        self.lines = format!("{}\n{line}", self.lines);
        self
    }
}

impl Description for StoreDescription {
    fn text(&self) -> String {
        let mut lines = vec![self.lines.clone()];
        for state in self.tables.iter() {
            let (name, config) = (state.table.name(), &state.setup().config);
            lines.push(format!("{name:?} as table {}", state.table.0.number));
            let rate = format!("the learning rate {}", state.learning_rate);
            let restarts = format!("{} restarts of the optimiser", state.setup().restarts);
            let facts = (self.with_rates.then_some(rate).into_iter())
                .chain(config.describe())
                .chain([restarts]);
            lines.extend(facts.map(|fact| format!("{fact} for table {name:?}")));
        }
        lines.join("\n")
    }

    /// The tables keep hashes of their settings, so this costs the same however many there are.
    fn summary(&self) -> impl Hash {
        let rates = self.with_rates.then_some(self.tables.rates_hash);
        (&self.lines, self.tables.settings_hash, rates)
    }
}
