//! A round's exclusive right to write to a table.

use std::ptr;

use crate::averaging::collapse::{Collapsed, Plan};
use crate::averaging::proxy::AveragingProxy;
use crate::averaging::state::State;
use crate::averaging::table::Table;
use crate::averaging::version::TableSnapshot;
use crate::averaging::writer::Writer;
use crate::error::{Error, Result};
use crate::rows::{Copies, Float, Slab};
use crate::sync::in_user_model;

/// Dropping it releases the table.
pub(super) struct Claim<'table, T: Float> {
    pub(super) table: &'table Table<T>,
    state: State<T>,
    /// The table's place in its round, for errors, unless it is the only one.
    pub(super) position: Option<usize>,
    /// The version to publish with the release.
    next: Option<TableSnapshot<T>>,
}

impl<'table, T: Float> Claim<'table, T> {
    /// Claims all of `tables`, or none.
    pub(super) fn all(tables: &[&'table AveragingProxy<T>]) -> Result<Vec<Self>> {
        let claim = |(position, &table): (usize, &&'table AveragingProxy<T>)| {
            if let Some(first) = tables[..position].iter().position(|&t| ptr::eq(t, table)) {
                let reason = format!("numbers {first} and {position} are the same table");
                return Err(Error::invalid("tables", reason));
            }
            let position = (tables.len() > 1).then_some(position);
            Self::new(table.table(), position).map_err(|error| error.in_table(position))
        };
        tables.iter().enumerate().map(claim).collect()
    }

    fn new(table: &'table Table<T>, position: Option<usize>) -> Result<Self> {
        table.check_loaded_rows()?;
        let state = table.try_transition(|state| {
            state.check_no_round()?;
            let reason = if !state.open.is_empty() {
                "it has open writers; commit or drop them before a round"
            } else if state.copies() > 0 {
                "it has pending copies; collapse or discard them before a round"
            } else {
                state.in_round = true;
                return Ok(state.clone());
            };
            Err(Error::busy(reason))
        })?;
        let next = None;
        Ok(Self {
            table,
            state,
            position,
            next,
        })
    }

    /// The version that the round starts from.
    pub(super) fn version(&self) -> &TableSnapshot<T> {
        &self.state.version
    }

    /// The writer of one of the round's `workers`, which fills the empty `slab`.
    pub(super) fn writer(&self, key: u64, slab: Copies<T>, workers: usize) -> Writer<'table, T> {
        let table = (self.table, self.position);
        Writer::in_round(table, key, self.state.view(key), slab, workers)
    }

    pub(super) fn plan<'a>(&'a self, slabs: &'a [Slab<'a, T>]) -> Plan<'a, T> {
        Plan::new(self.table, self.version(), slabs, !in_user_model())
    }

    /// The next version, unless nothing was written.
    pub(super) fn compute(&self, slabs: &[Slab<'_, T>]) -> Result<Option<Collapsed<T>>> {
        let written = slabs.iter().any(|slab| !slab.rows.is_empty());
        let compute = || self.plan(slabs).run();
        let computed = written.then(compute).transpose();
        computed.map_err(|error| error.in_table(self.position))
    }

    /// Releases the table with the `collapsed` version, if any, and returns what it then holds.
    pub(super) fn publish(mut self, collapsed: Option<Collapsed<T>>) -> TableSnapshot<T> {
        let Some(Collapsed { version, .. }) = collapsed else {
            return self.state.version.clone();
        };
        self.next = Some(version.clone());
        version
    }
}

impl<T: Float> Drop for Claim<'_, T> {
    fn drop(&mut self) {
        self.table.transition(|state| {
            if let Some(version) = &self.next {
                state.publish(version.clone());
            }
            state.in_round = false;
        });
    }
}
