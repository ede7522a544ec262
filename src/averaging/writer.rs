//! One key's private view of a table, and its commit.

use std::borrow::Borrow;
use std::{fmt, mem, ptr};

use super::claim::Claim;
use super::committed::Committed;
use super::copies::Copies;
use super::kernel::{prefetch, rebase, same_bits};
use super::limits::check_bytes;
use super::state::{Sight, State};
use super::{AveragingProxy, Float, Rows};
use crate::error::{Error, Result};
use crate::sync::Arc;

/// Reads and writes rows of an [`AveragingProxy`] for one key.
///
/// A writer sees the version that it was opened on, plus its key's own copies. Nobody else sees
/// its changes before it [commits](Self::commit) and the table collapses. Dropping it discards
/// them. Reading and writing rows write no shared memory.
///
/// It keeps the version that it was opened on allocated.
#[must_use = "a writer's changes are discarded unless it commits"]
pub struct Writer<'table, T: Float = f32> {
    table: &'table AveragingProxy<T>,
    key: u64,
    opened: Sight<T>,
    copies: Copies<T>,
    /// The bytes that `copies` may take.
    allowance: usize,
    /// Whether this writer has its key to give back. In a round, the round has the whole table.
    holds_key: bool,
    /// The table's place in a round that has several.
    position: Option<usize>,
    /// Scratch space for [`Writer::rows`].
    slots: Vec<usize>,
}

impl<'table, T: Float> Writer<'table, T> {
    /// The writer that has just taken `key`.
    pub(super) fn new(
        table: &'table AveragingProxy<T>,
        key: u64,
        opened: Sight<T>,
        copies: Copies<T>,
    ) -> Self {
        Self {
            table,
            key,
            opened,
            copies,
            allowance: table.limits.copy_bytes,
            holds_key: true,
            position: None,
            slots: Vec::new(),
        }
    }

    /// The writer of one of a round's `workers`.
    pub(super) fn in_round(
        claim: &Claim<'table, T>,
        key: u64,
        copies: Copies<T>,
        workers: usize,
    ) -> Self {
        let mut writer = Self::new(claim.table, key, claim.state.sight(key), copies);
        writer.allowance /= workers;
        (writer.holds_key, writer.position) = (false, claim.position);
        writer
    }

    /// This writer's key. In a round it is the worker's number.
    pub fn key(&self) -> u64 {
        self.key
    }

    /// The number of rows in the version that this writer sees.
    pub fn nrows(&self) -> usize {
        self.opened.version.nrows()
    }

    /// This key's copy of `row` if there is one, and otherwise the table's row. Copies nothing.
    ///
    /// # Errors
    ///
    /// [`Error::NoSuchRow`] if `row` is out of range.
    #[inline]
    pub fn readable(&self, row: usize) -> Result<&[T]> {
        let found = self
            .copies
            .get(row)
            .map_or_else(|| self.opened.row(row), Ok);
        found.map_err(|error| error.in_table(self.position))
    }

    /// This key's copy of `row`, made on first use. It enters the collapse, changed or not.
    ///
    /// # Errors
    ///
    /// [`Error::NoSuchRow`] if `row` is out of range, or [`Error::CopyLimit`].
    #[inline]
    pub fn writeable(&mut self, row: usize) -> Result<&mut [T]> {
        let slot = self.slot(row)?;
        Ok(self.copies.at_mut(slot))
    }

    /// Makes several rows [writeable](Self::writeable) and borrows them all. A row may repeat.
    ///
    /// # Errors
    ///
    /// As for [`writeable`](Self::writeable), and then none of the rows has been copied.
    #[inline]
    pub fn rows(&mut self, rows: impl IntoIterator<Item: Borrow<usize>>) -> Result<Rows<'_, T>> {
        let before = self.copies.len();
        self.slots.clear();
        for row in rows {
            let slot = self.slot(*row.borrow());
            let slot = slot.inspect_err(|_| self.copies.truncate(before))?;
            self.slots.push(slot);
        }
        Ok(Rows::new(&mut self.copies, &self.slots))
    }

    /// Whether this key has a copy of `row`, from this writer or from an earlier commit.
    pub fn is_written(&self, row: usize) -> bool {
        self.copies.get(row).is_some() || self.opened.copy(row).is_some()
    }

    /// Hints that `row` will be used soon. A row out of range is ignored.
    #[inline]
    pub fn prefetch(&self, row: usize) {
        if let Ok(values) = self.readable(row) {
            prefetch(values);
        }
    }

    /// Hands the rows that this writer wrote to the next collapse, all at one instant, and frees
    /// the key. Lock-free.
    ///
    /// If a row has moved on since the writer first saw it as `start`, the copy becomes
    /// `current + (copy - start)`, so that every change counts once.
    ///
    /// # Errors
    ///
    /// [`Error::NotFinite`], [`Error::NormLimit`] or [`Error::CopyLimit`]. The commit is refused
    /// whole, and the writer's changes are discarded.
    pub fn commit(mut self) -> Result<()> {
        if !self.holds_key {
            return Err(Error::busy("a round commits its own writers").in_table(self.position));
        }
        if self.copies.len() == 0 {
            return Ok(());
        }
        let (table, key) = (self.table, self.key);
        let written = Arc::new(self.take_copies());
        // Other keys' commits make us retry the swap, but not this work.
        let mut prepared: Option<(u64, Committed<T>)> = None;
        table.try_transition(|state| {
            let (_, committed) = match &mut prepared {
                Some(prepared) if prepared.0 == state.generation => prepared,
                outdated => outdated.insert((state.generation, self.prepare(state, &written)?)),
            };
            state.pending.set(key, committed.clone());
            state.open.remove(&key);
            check_bytes::<T>(key, state.copies(), table.width, table.limits.copy_bytes)
        })?;
        self.holds_key = false;
        Ok(())
    }

    /// The key's pending copies in `state`, with the `written` ones added.
    fn prepare(&self, state: &State<T>, written: &Arc<Copies<T>>) -> Result<Committed<T>> {
        let newer = (state.generation != self.opened.generation).then(|| state.sight(self.key));
        let copies = match &newer {
            Some(now) => self.rebased(written, now)?,
            None => written.clone(),
        };
        self.table.limits.check_copies(self.key, &copies)?;

        let now = newer.as_ref().unwrap_or(&self.opened);
        let mut committed = now.pending.clone();
        if state.is_sealed() {
            let mut starts = Copies::new(copies.width());
            for &row in copies.rows() {
                starts.insert(row, now.under_pending(row));
            }
            committed.add_provisional(copies, starts);
        } else {
            committed.add(copies);
        }
        Ok(committed)
    }

    /// The `written` copies, as changes to what the key sees `now`.
    fn rebased(&self, written: &Arc<Copies<T>>, now: &Sight<T>) -> Result<Arc<Copies<T>>> {
        let mut superseded = false;
        for &row in written.rows() {
            superseded = superseded || !same_bits(self.opened.row(row)?, now.row(row)?);
        }
        if !superseded {
            return Ok(written.clone());
        }
        let mut rebased = Copies::new(written.width());
        for (row, copy) in written.iter() {
            let slot = rebased.insert(row, copy);
            rebase(rebased.at_mut(slot), self.opened.row(row)?, now.row(row)?);
        }
        Ok(Arc::new(rebased))
    }

    #[inline]
    fn slot(&mut self, row: usize) -> Result<usize> {
        let copies = self.copies.len() + 1;
        let slot = self.copies.slot_or_copy(row, || {
            let start = self.opened.row(row)?;
            check_bytes::<T>(self.key, copies, start.len(), self.allowance)?;
            Ok(start)
        });
        slot.map_err(|error| error.in_table(self.position))
    }

    /// Whether this is the writer that a round lent to `worker` for `table`.
    pub(super) fn is_lent(&self, table: &AveragingProxy<T>, worker: usize) -> bool {
        !self.holds_key && ptr::eq(self.table, table) && self.key == worker as u64
    }

    pub(super) fn take_copies(&mut self) -> Copies<T> {
        mem::replace(&mut self.copies, Copies::new(self.table.width))
    }
}

impl<T: Float> Drop for Writer<'_, T> {
    fn drop(&mut self) {
        if self.holds_key {
            let slab = self.take_copies();
            self.table.recycle(self.key, slab);
            self.table
                .transition(|state| drop(state.open.remove(&self.key)));
        }
    }
}

impl<T: Float> fmt::Debug for Writer<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writer")
            .field("key", &self.key)
            .field("copies", &self.copies.len())
            .finish()
    }
}
