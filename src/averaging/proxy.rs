//! The table's public type and methods.

use std::fmt;
use std::ops::Range;

use ndarray::{Array2, ArrayView2};

use super::collapse::collapse;
use super::growth::grow;
use super::rule::Combine;
use super::state::State;
use super::table::Table;
use super::version::TableSnapshot;
use super::writer::Writer;
use crate::error::{Error, Result};
use crate::rows::Float;

/// A matrix whose rows many threads train at once, each on copies of its own.
///
/// A [`Writer`] copies a row when it first writes to it. A [collapse](Self::collapse) combines the
/// committed copies of each row by a [rule](Combine) and publishes the result as a new version.
/// Readers take [snapshots](Self::snapshot), which never wait and never show half a collapse. For
/// training that gives the same bits on any number of threads, use a [`Round`](crate::Round).
///
/// Every method is lock-free, apart from the allocator and a custom rule.
///
/// ```
/// use tensorhold::{AveragingProxy, ndarray::Array2};
///
/// let table = AveragingProxy::new(Array2::<f32>::ones((100, 5)));
/// for (key, value) in [(0, 2.0), (1, 4.0)] {
///     let mut writer = table.writer(key)?;
///     writer.writeable(1)?.fill(value);
///     writer.commit()?;
/// }
/// assert!(table.collapse()?);
/// assert_eq!(table.snapshot().row(1)?, [3.0; 5]);
/// # Ok::<(), tensorhold::Error>(())
/// ```
#[doc(alias = "AveragingArrayProxy")]
pub struct AveragingProxy<T: Float = f32> {
    table: Table<T>,
}

impl<T: Float> AveragingProxy<T> {
    /// Takes `table` as the first version, without copying it if it is in row-major order.
    pub fn new(table: Array2<T>) -> Self {
        let table = Table::new(TableSnapshot::first(table));
        Self { table }
    }

    /// Sets how a row's copies are combined. The default is [`Combine::Mean`].
    #[must_use]
    pub fn with_rule(mut self, rule: Combine<T>) -> Self {
        self.table.set_rule(rule);
        self
    }

    /// Refuses any commit, collapse or growth that has a row of Euclidean norm above `limit`,
    /// which catches a diverging run before its rows overflow.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `limit` is negative or NaN. [`Error::NormLimit`] or
    /// [`Error::NotFinite`] if a row that the table already has is past it, which takes a pass over
    /// the table.
    pub fn with_norm_limit(mut self, limit: f64) -> Result<Self> {
        if limit.is_nan() || limit < 0.0 {
            let reason = format!("expected zero or more, got {limit}");
            return Err(Error::invalid("norm limit", reason));
        }
        self.table.limits_mut().norm = Some(limit);
        self.table.check_rows()?;
        Ok(self)
    }

    /// Limits the memory that copies take, with their indexes, their spare room and the emptied slabs
    /// that are kept for reuse. A copy counts as twice its data and 128 bytes, and each key after the
    /// first as 512 bytes, which is right to within 2 times.
    ///
    /// There is no limit by default. It applies to all committed copies together, and separately to
    /// each open writer, which is refused a row before it allocates one. In a round, each worker gets
    /// an equal share of it.
    #[must_use]
    pub fn with_copy_memory_limit(mut self, bytes: usize) -> Self {
        self.table.limits_mut().copy_memory = bytes;
        self
    }

    /// The newest version, in O(1).
    pub fn snapshot(&self) -> TableSnapshot<T> {
        self.table.read(|state| state.version.clone())
    }

    /// The number of rows in the newest version.
    pub fn nrows(&self) -> usize {
        self.table.read(|state| state.version.nrows())
    }

    /// The number of elements in a row.
    pub fn ncols(&self) -> usize {
        self.table.width()
    }

    /// Whether the table has no elements. This says nothing about copies.
    pub fn is_empty(&self) -> bool {
        self.nrows() == 0 || self.table.width() == 0
    }

    /// Whether `key` has committed a copy of `row` that no collapse has consumed.
    #[doc(alias = "writeableExists")]
    pub fn is_written(&self, row: usize, key: u64) -> bool {
        self.table.read(|state| {
            let mut sets = [&state.pending, &state.sealed].into_iter();
            sets.any(|set| set.get(key).is_some_and(|copies| copies.get(row).is_some()))
        })
    }

    /// The number of committed copies that no collapse has consumed.
    pub fn pending_copies(&self) -> usize {
        self.table.read(State::copies)
    }

    /// Opens a writer on the newest version and the copies that `key` has committed since.
    ///
    /// Keys decide the order in which copies are combined. A worker's number makes a good one.
    ///
    /// # Errors
    ///
    /// [`Error::KeyInUse`] while another writer has `key`, and [`Error::Busy`] during a round.
    /// [`Error::NotFinite`] if the table was [resumed](Self::from) from values that have a NaN.
    pub fn writer(&self, key: u64) -> Result<Writer<'_, T>> {
        Writer::open(&self.table, key)
    }

    /// Combines each row's committed copies in key order, consumes them, and publishes one new
    /// version. Returns whether this call published one: false if nothing was pending, or if a
    /// racing collapse published it first.
    ///
    /// On return, every commit that ended before the call is in the table. A commit that overlaps
    /// the call is either in it too, or stays pending as if made after it.
    ///
    /// This runs on the caller's thread, and its cost follows the rows that have changed, whatever
    /// readers and other collapses do. It copies the whole table only to add a buffer: in a table's
    /// first collapse, and if all are held while a sixteenth of the table changes. While open writers
    /// hold the buffers, it may end by yielding its core to them, which waits for nothing.
    ///
    /// # Errors
    ///
    /// [`Error::NotFinite`] or [`Error::NormLimit`] if a new row would be so. Its copies and all
    /// others stay pending, until overwritten or [discarded](Self::discard_pending). A call that met
    /// another collapse in progress may have published that one's version first.
    /// [`Error::Exhausted`] if there is no memory for a copy of the table, and [`Error::Busy`] if
    /// the caller is this table's own rule, in a collapse. In a round there is nothing to collapse.
    ///
    /// # Panics
    ///
    /// Passes on a panic of a custom rule. The copies stay pending, as after an error.
    #[doc(alias = "collapseWrites")]
    pub fn collapse(&self) -> Result<bool> {
        collapse(&self.table)
    }

    /// Appends `rows` in a new version, and returns their numbers. Old rows keep their bits, and
    /// pending copies stay pending. Writers that are already open do not see the new rows.
    ///
    /// This costs the new rows, amortised as in a `Vec`, and never makes a collapse start again.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the rows have another width or are too many to number,
    /// [`Error::Exhausted`] if there is no memory for them, [`Error::NotFinite`] or
    /// [`Error::NormLimit`] for a bad row, and [`Error::Busy`] in a round.
    pub fn grow(&self, rows: ArrayView2<'_, T>) -> Result<Range<usize>> {
        grow(&self.table, rows)
    }

    /// Drops every committed copy that no collapse has consumed, and says whether there was one.
    /// Call this to go on after a collapse has been refused.
    pub fn discard_pending(&self) -> bool {
        let discard = |state: &mut State<T>| (state.copies() > 0).then(|| state.discard());
        self.table
            .try_transition(|state| discard(state).ok_or(()))
            .is_ok()
    }

    pub(crate) fn table(&self) -> &Table<T> {
        &self.table
    }
}

/// Starts a table from `first`, in O(1). The rule and the limits are the defaults.
///
/// Values that came from no table, such as a checkpoint's, are checked by the first writer or round:
/// a NaN or an infinity among them gives [`Error::NotFinite`].
impl<T: Float> From<TableSnapshot<T>> for AveragingProxy<T> {
    fn from(first: TableSnapshot<T>) -> Self {
        let table = Table::new(first.restarted());
        Self { table }
    }
}

impl<T: Float> fmt::Debug for AveragingProxy<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AveragingProxy")
            .field("shape", &[self.nrows(), self.table.width()])
            .field("rule", self.table.rule())
            .field("pending_copies", &self.pending_copies())
            .finish()
    }
}
