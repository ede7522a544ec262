//! A follower's tables and their handles, from one save to the next.

use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;

use crate::embedding::config::{Setup, TableConfig};
use crate::embedding::row::{Format, Precision};
use crate::embedding::saves::format::SavedTable;
use crate::embedding::saves::read::Stage;
use crate::embedding::state::{State, TableState, Tables};
use crate::embedding::table::{Storage, Table};
use crate::embedding::versions::Lease;
use crate::error::{Error, Result};

/// Tracks which tables a follower has, and keeps their handles valid from one save to the next.
pub(super) struct Roster {
    /// The state after the last save that was applied, without that save's dense weights.
    pub(super) state: State,
    /// The precision to serve all tables in, or `None` if each keeps the one it was saved in.
    precision: Option<Precision>,
    /// The tables that saves have dropped but that someone still has a handle on. Such a table may
    /// come back after a rollback, and the handle must then work again.
    dropped: Vec<Table>,
}

impl Roster {
    pub(super) fn new(lease: Lease, precision: Option<Precision>) -> Self {
        let state = State {
            is_followed: true,
            ..State::empty(lease, 0)
        };
        Self {
            state,
            precision,
            dropped: Vec::new(),
        }
    }

    /// The id of the last save that was applied.
    pub(super) fn save(&self) -> Option<u64> {
        self.state.origin.as_ref().map(|origin| origin.base.id)
    }

    /// The settings that a table is served with. A served table has no optimiser state, and evicts
    /// nothing.
    pub(super) fn setup(&self, saved: &SavedTable) -> Result<Setup> {
        let config = saved.settings.config();
        let setup = Setup::new(TableConfig::new(config.dim).dtype(config.dtype))?;
        let precision = self.precision.unwrap_or(setup.format.precision);
        Ok(Setup {
            format: Format::new(config.dim, precision, 0, false),
            ..setup
        })
    }

    /// Refuses the `newest` save if it is from another run and also lacks a table that is being
    /// served, or has that table with another width.
    pub(super) fn check(&self, folder: &Path, newest: &Stage<'_>) -> Result<()> {
        if newest.save.run() == self.state.identity.run {
            return Ok(());
        }
        let saved = newest
            .contents
            .tables
            .iter()
            .map(|table| (&*table.settings.name, table.settings.config().dim));
        let saved = HashMap::from_iter(saved);
        for TableState { table, .. } in self.state.tables.iter() {
            let (name, ours) = (table.name(), table.dim());
            let theirs = match saved.get(name) {
                Some(&theirs) if theirs == ours => continue,
                Some(theirs) => format!("now has rows of {theirs}"),
                None => "is now missing".into(),
            };
            return Err(Error::OtherModel {
                path: folder.into(),
                reason: format!("table `{name}` had rows of {ours}, and {theirs}"),
            });
        }
        Ok(())
    }

    /// Builds the set of tables that the `newest` save has, and returns it with the number of each
    /// saved table in turn. A table keeps its handle as long as its width is the same, and keeps
    /// its rows as long as its precision is also the same.
    pub(super) fn arrange(&self, seed: u64, newest: &[SavedTable]) -> Result<(Tables, Vec<usize>)> {
        let (lease, ours) = (&self.state.lease, &self.state.tables);
        let handles = self
            .dropped
            .iter()
            .chain(ours.iter().map(|state| &state.table));
        let handles = HashMap::from_iter(handles.map(|table| ((table.name(), table.dim()), table)));
        let (mut tables, mut numbers) = (ours.emptied(), Vec::new());
        for saved in newest {
            let (name, setup) = (&*saved.settings.name, self.setup(saved)?);
            let table = match handles.get(&(name, setup.config.dim)) {
                Some(&table) => table.clone(),
                None => Table::new(lease, seed, tables.end(), name, &setup.config)?,
            };
            numbers.push(table.0.number);
            let mut state = match ours
                .get(table.0.number)
                .filter(|state| state.storage.setup.format == setup.format)
            {
                Some(state) => state.clone(),
                None => TableState::new(table, Storage::for_serving(lease, setup)?),
            };
            state.want(Setup::new(saved.next_config())?);
            tables.insert(state);
        }
        Ok((tables, numbers))
    }

    /// Records that `stage` has been applied, and that its result is `tables` as of `lease`.
    pub(super) fn advance(&mut self, lease: Lease, tables: Tables, stage: &Stage<'_>) {
        let is_dropped = |table: &Table| tables.get(table.0.number).is_none();
        self.dropped
            .retain(|table| is_dropped(table) && Arc::strong_count(&table.0) > 1);
        let ours = self.state.tables.iter().map(|state| &state.table);
        self.dropped
            .extend(ours.filter(|table| is_dropped(table)).cloned());

        let state = &mut self.state;
        (state.lease, state.tables) = (lease, tables);
        (state.seed, state.identity.run) = (stage.contents.seed, stage.save.run());
        state.origin = Some(Arc::new(stage.origin(state)));
    }
}
