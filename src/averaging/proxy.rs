//! The table: its settings, its queries, and the step that every change to it takes.

use std::convert::Infallible;
use std::fmt;

use ndarray::Array2;

use super::copies::Copies;
use super::limits::Limits;
use super::order::Order;
use super::state::State;
use super::{Combine, Float, TableSnapshot, Writer};
use crate::error::{Error, Result};
use crate::sync::{ArcCell, Slot};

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
    pub(super) state: ArcCell<State<T>>,
    pub(super) width: usize,
    pub(super) rule: Combine<T>,
    pub(super) limits: Limits,

    // Memory kept for reuse. Finding a slot empty costs time and changes no result.
    pub(super) spare: Slot<TableSnapshot<T>>,
    pub(super) order: Slot<Order>,
    pub(super) round_slabs: Slot<Vec<Copies<T>>>,
    writer_slabs: Box<[Slot<Copies<T>>]>,
}

/// Free-running writers share this many idle slabs, by key.
const WRITER_SLABS: usize = if cfg!(loom) { 1 } else { 64 };

impl<T: Float> AveragingProxy<T> {
    /// Takes `table` as the first version, without copying it if it is in row-major order.
    pub fn new(table: Array2<T>) -> Self {
        TableSnapshot::new(table).into()
    }

    /// Sets how a row's copies are combined. The default is [`Combine::Mean`].
    #[must_use]
    pub fn with_rule(mut self, rule: Combine<T>) -> Self {
        self.rule = rule;
        self
    }

    /// Refuses any commit, collapse or growth that has a row of Euclidean norm above `limit`,
    /// which catches a diverging run before its rows overflow.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `limit` is negative or NaN.
    pub fn with_norm_limit(mut self, limit: f64) -> Result<Self> {
        if limit.is_nan() || limit < 0.0 {
            let reason = format!("expected zero or more, got {limit}");
            return Err(Error::invalid("norm limit", reason));
        }
        self.limits.norm = Some(limit);
        Ok(self)
    }

    /// Limits the bytes of row data in copies. There is no limit by default.
    ///
    /// The limit applies to each open writer, which is refused a row before it allocates one, and
    /// to all committed copies together. In a round, each worker gets an equal share of it. It does
    /// not cover emptied memory that is kept for reuse: that of the last round, and that of up to 64
    /// keys, so reuse a few keys rather than counting up.
    #[must_use]
    pub fn with_copy_limit(mut self, bytes: usize) -> Self {
        self.limits.copy_bytes = bytes;
        self
    }

    /// The newest version, in O(1).
    pub fn snapshot(&self) -> TableSnapshot<T> {
        self.state.read(|state| state.version.clone())
    }

    /// The number of rows in the newest version.
    pub fn nrows(&self) -> usize {
        self.state.read(|state| state.version.nrows())
    }

    /// The number of elements in a row.
    pub fn ncols(&self) -> usize {
        self.width
    }

    /// Whether the table has no elements. This says nothing about copies.
    pub fn is_empty(&self) -> bool {
        self.nrows() == 0 || self.width == 0
    }

    /// Whether `key` has committed a copy of `row` that no collapse has consumed.
    #[doc(alias = "writeableExists")]
    pub fn is_written(&self, row: usize, key: u64) -> bool {
        self.state.read(|state| {
            let mut sets = [&state.pending, &state.sealed].into_iter();
            sets.any(|set| set.get(key).is_some_and(|copies| copies.get(row).is_some()))
        })
    }

    /// The number of committed copies that no collapse has consumed.
    pub fn pending_copies(&self) -> usize {
        self.state.read(State::copies)
    }

    /// Opens a writer on the newest version and the copies that `key` has committed since.
    ///
    /// Keys decide the order in which copies are combined. A worker's number makes a good one.
    ///
    /// # Errors
    ///
    /// [`Error::KeyInUse`] while another writer has `key`, and [`Error::Busy`] during a round.
    pub fn writer(&self, key: u64) -> Result<Writer<'_, T>> {
        let opened = self.try_transition(|state| {
            state.check_no_round()?;
            if state.open.get(&key).is_some() {
                return Err(Error::KeyInUse { key });
            }
            state.open.insert(key, ());
            Ok(state.clone())
        })?;
        let slab = self.writer_slab(key).take();
        let slab = slab.unwrap_or_else(|| Copies::new(self.width));
        Ok(Writer::new(self, key, opened.sight(key), slab))
    }

    /// Drops every committed copy that no collapse has consumed, and says whether there was one.
    /// This is the way on after a collapse has been refused.
    pub fn discard_pending(&self) -> bool {
        let discard = |state: &mut State<T>| (state.copies() > 0).then(|| state.discard());
        self.try_transition(|state| discard(state).ok_or(()))
            .is_ok()
    }

    /// Lets `change` edit the current state and installs the result, trying again on a newer
    /// state if another change came first. An error installs nothing.
    pub(super) fn try_transition<R, E>(
        &self,
        mut change: impl FnMut(&mut State<T>) -> Result<R, E>,
    ) -> Result<R, E> {
        loop {
            let current = self.state.load();
            let mut next = State::clone(&current);
            let outcome = change(&mut next)?;
            if self.state.replace(&current, next) {
                return Ok(outcome);
            }
        }
    }

    pub(super) fn transition(&self, mut change: impl FnMut(&mut State<T>)) {
        let Ok(()) = self.try_transition(|state| {
            change(state);
            Ok::<_, Infallible>(())
        });
    }

    /// Keeps a slab for the next writer with `key`.
    pub(super) fn recycle(&self, key: u64, mut slab: Copies<T>) {
        slab.clear();
        self.writer_slab(key).put(slab);
    }

    fn writer_slab(&self, key: u64) -> &Slot<Copies<T>> {
        &self.writer_slabs[(key % self.writer_slabs.len() as u64) as usize]
    }
}

/// Goes on from `first`, in O(1). The rule and the limits are the defaults.
impl<T: Float> From<TableSnapshot<T>> for AveragingProxy<T> {
    fn from(first: TableSnapshot<T>) -> Self {
        Self {
            width: first.ncols(),
            state: ArcCell::new(State::new(first)),
            rule: Combine::Mean,
            limits: Limits::NONE,
            spare: Slot::empty(),
            order: Slot::empty(),
            round_slabs: Slot::empty(),
            writer_slabs: (0..WRITER_SLABS).map(|_| Slot::empty()).collect(),
        }
    }
}

impl<T: Float> fmt::Debug for AveragingProxy<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AveragingProxy")
            .field("shape", &[self.nrows(), self.width])
            .field("rule", &self.rule)
            .field("pending_copies", &self.pending_copies())
            .finish()
    }
}
