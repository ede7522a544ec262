//! Adding, changing and dropping a store's tables.
//!
//! Each call is one compare-and-swap on the published state. New settings wait in that state,
//! beside the settings that the rows were written under, until a step applies them and publishes
//! the rows and the settings together.

use super::config::{Setup, TableConfig};
use super::row::check_rate;
use super::savable;
use super::state::{State, TableState};
use super::store::EmbeddingStore;
use super::table::{Storage, Table};
use crate::error::{Error, Result};
use crate::sync;

impl EmbeddingStore {
    /// Adds an empty table. It may be called at any time, also while a step runs.
    ///
    /// **Progress:** lock-free.
    ///
    /// # Errors
    ///
    /// [`Error::TableExists`] if the name is taken. [`Error::Invalid`] if it is longer than 1,024
    /// bytes, if a setting is out of range, or if the store has 4,096 tables, which is the most
    /// that can be saved.
    pub fn add_table(&self, name: &str, config: TableConfig) -> Result<Table> {
        self.transition(|state| match state.table(name) {
            Some(_) => Err(Error::TableExists { name: name.into() }),
            None => add(state, name, &config),
        })
    }

    /// [Adds](Self::add_table) a table, or [reconfigures](Self::reconfigure) the one of this name.
    /// So the same code serves a new store and a restored one, and `config` takes precedence over
    /// the restored settings.
    ///
    /// **Progress:** lock-free.
    ///
    /// # Errors
    ///
    /// Those of `add_table` or of `reconfigure`.
    pub fn ensure_table(&self, name: &str, config: TableConfig) -> Result<Table> {
        self.transition(|state| match state.table(name).cloned() {
            Some(table) => reconfigure(state, &table, &config).map(|()| table),
            None => add(state, name, &config),
        })
    }

    /// The table named `name`.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if there is none.
    pub fn table(&self, name: &str) -> Result<Table> {
        let table = self.cell().read(|state| state.table(name).cloned());
        table.ok_or_else(|| Error::no_such_table(name))
    }

    /// The settings of the table's next step.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store, and [`Error::NotFound`] for one that has
    /// been dropped.
    pub fn config(&self, table: &Table) -> Result<TableConfig> {
        self.cell()
            .read(|state| Ok(state.find(table)?.setup().config.clone()))
    }

    /// Gives the table new settings, which the next step that begins takes up before it applies its
    /// commits. Snapshots of earlier steps read as before.
    ///
    /// - Another [`Method`](super::Method) of optimiser keeps the weights and starts its state
    ///   afresh. New settings for the same method keep the state. The learning rate is set if the
    ///   optimiser's method or rate is new.
    /// - Another `dtype` rounds the weights to the nearest. If one does not fit, the step fails.
    /// - A lower limit evicts in that step, and the memory that this leaves spare goes back to the
    ///   system.
    ///
    /// ```
    /// use tensorhold::embedding::{EmbeddingStore, Optimizer, TableConfig};
    ///
    /// let store = EmbeddingStore::new(1);
    /// let items = store.add_table("items", TableConfig::new(16).max_rows(1000))?;
    /// let config = store.config(&items)?.max_rows(5000).optimizer(Optimizer::adagrad(0.1));
    /// store.reconfigure(&items, config)?;
    /// assert_eq!(store.config(&items)?.max_rows, Some(5000));
    /// # Ok::<(), tensorhold::Error>(())
    /// ```
    ///
    /// **Progress:** lock-free. **Memory:** for another method, `dtype` or `evict_by`, that step
    /// copies the table.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for another width, a setting that is out of range or a table of another
    /// store, and [`Error::NotFound`] for a table that has been dropped.
    pub fn reconfigure(&self, table: &Table, config: TableConfig) -> Result<()> {
        self.transition(|state| reconfigure(state, table, &config))
    }

    /// Resets the state of the table's optimiser in the next step that begins, as a change of
    /// method would. The weights stay.
    ///
    /// **Progress:** lock-free. **Memory:** that step copies the table.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store, and [`Error::NotFound`] for one that has
    /// been dropped.
    pub fn restart_optimizer(&self, table: &Table) -> Result<()> {
        self.transition(|state| {
            let mut setup = state.find(table)?.setup().clone();
            if setup.format.state > 0 {
                setup.restarts += 1;
                state.tables.reconfigure(table.0.number, setup);
            }
            Ok(())
        })
    }

    /// Removes a table, and frees its name. Earlier snapshots and writers still read it, and later
    /// ones get [`Error::NotFound`]. Steps ignore whatever has been committed to it.
    ///
    /// **Progress:** lock-free. **Memory:** its rows are freed by the first step that ends after
    /// the last of those readers.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store, and [`Error::NotFound`] for one that has
    /// been dropped.
    pub fn drop_table(&self, table: &Table) -> Result<()> {
        self.transition(|state| {
            state.find(table)?;
            state.tables.remove(table.0.number);
            Ok(())
        })
    }

    /// The learning rate of the table's next step.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store, and [`Error::NotFound`] for one that has
    /// been dropped.
    pub fn learning_rate(&self, table: &Table) -> Result<f64> {
        self.cell()
            .read(|state| Ok(state.find(table)?.learning_rate))
    }

    /// Sets the table's learning rate, for the steps that begin from now on.
    ///
    /// **Progress:** lock-free.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a rate that is negative or not finite, or a table of another store,
    /// and [`Error::NotFound`] for a table that has been dropped.
    pub fn set_learning_rate(&self, table: &Table, rate: impl Into<f64>) -> Result<()> {
        let rate = rate.into();
        check_rate(rate).map_err(|error| error.about_table(table.name()))?;
        self.transition(|state| {
            state.find(table)?;
            state.tables.set_learning_rate(table.0.number, rate);
            Ok(())
        })
    }
}

fn add(state: &mut State, name: &str, config: &TableConfig) -> Result<Table> {
    savable::check_table(state, name)?;
    sync::with_enough_stack(|| {
        let table = Table::new(&state.lease, state.seed, state.tables.end(), name, config)?;
        let storage = Storage::empty(&state.lease, config.clone())?;
        state.tables.insert(TableState::new(table.clone(), storage));
        Ok(table)
    })
}

fn reconfigure(state: &mut State, table: &Table, config: &TableConfig) -> Result<()> {
    let (old, number) = (state.find(table)?.setup().config.clone(), table.0.number);
    let naming = |error: Error| error.about_table(table.name());
    if config.dim != old.dim {
        let reason = format!(
            "its rows have {} weights, and that cannot become {}",
            old.dim, config.dim
        );
        return Err(naming(Error::invalid("dimension", reason)));
    }
    let setup = Setup::new(config.clone()).map_err(naming)?;
    let (from, to) = (old.optimizer, config.optimizer);
    if (from.method, from.learning_rate) != (to.method, to.learning_rate) {
        state.tables.set_learning_rate(number, to.learning_rate);
    }
    if *config != old {
        let restarts = state.tables[number].setup().restarts;
        state
            .tables
            .reconfigure(number, Setup { restarts, ..setup });
    }
    Ok(())
}
