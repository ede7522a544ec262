//! The ids whose rows differ between two snapshots.

use super::snapshot::StoreSnapshot;
use crate::embedding::state::Rows;
use crate::embedding::table::Table;
use crate::error::Result;
use crate::rows::room;

const WHAT: &str = "a list of changed ids";

/// The number of weights that are compared at a time.
const BATCH: usize = 1 << 16;

/// What [has changed](StoreSnapshot::changes) in a table. Each list is in ascending order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Changes {
    /// The ids whose rows are new, or have other weights.
    pub changed: Vec<u64>,
    /// The ids that have lost their rows.
    pub removed: Vec<u64>,
}

impl StoreSnapshot {
    /// How a table differs from what it was in another snapshot of the same store or follower. Use
    /// it to keep an index outside the store up to date. In a sharded store it covers this rank's
    /// ids.
    ///
    /// **Progress:** lock-free. It passes over the table's index, or, in a follower with a cache,
    /// over the parts of the index that have changed.
    ///
    /// # Errors
    ///
    /// Those of [`lookup`](Self::lookup), in either snapshot.
    pub fn changes(&self, table: &Table, since: &Self) -> Result<Changes> {
        self.0.check(table).and(since.0.check(table))?;
        let (newer, older, mut ids) = (self.0.rows(table), since.0.rows(table), Vec::new());
        let note = &mut |id| room::push(&mut ids, id, WHAT);
        match (newer, older) {
            (Rows::Fixed(newer), Rows::Fixed(older)) => newer.for_each_difference(older, note)?,
            (Rows::Versioned(newer), Rows::Versioned(older)) if newer.follows(older) => {
                let mut added = 0;
                newer.for_each_id_since(older.step(), |id| {
                    added += usize::from(older.get(id).is_none());
                    note(id)
                })?;
                if since.len(table) + added > self.len(table) {
                    older.for_each_id(|id| newer.get(id).map_or_else(|| note(id), |_| Ok(())))?;
                }
            }
            _ => [newer, older]
                .into_iter()
                .try_for_each(|rows| rows.for_each_id(&mut *note))?,
        }
        ids.sort_unstable();
        ids.dedup();

        let mut changes = Changes::default();
        for ids in ids.chunks(BATCH / table.dim()) {
            let (has, had) = (self.found(table, ids)?, since.found(table, ids)?);
            let (now, then) = (self.lookup(table, ids)?, since.lookup(table, ids)?);
            for (position, &id) in ids.iter().enumerate() {
                match (has[position], had[position]) {
                    (true, true) if now.row(position) == then.row(position) => {}
                    (true, _) => room::push(&mut changes.changed, id, WHAT)?,
                    (false, true) => room::push(&mut changes.removed, id, WHAT)?,
                    (false, false) => {}
                }
            }
        }
        Ok(changes)
    }
}
