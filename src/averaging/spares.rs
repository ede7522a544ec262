//! What a table keeps for reuse. Finding nothing here costs time and changes no result.

use super::limits::Limits;
use crate::rows::{Copies, Float, Order};
use crate::sync::Slot;
use crate::tensor::TensorId;

/// Free-running writers share this many idle slabs, by key.
const WRITER_SLABS: usize = if cfg!(tensorhold_model) { 1 } else { 64 };

pub(crate) struct Spares<T> {
    order: Slot<Order>,
    round_slabs: Slot<Vec<Copies<T>>>,
    writer_slabs: Box<[Slot<Copies<T>>]>,
    /// The version that the last round across ranks made, and the stamp that all ranks gave it.
    stamp: Slot<(TensorId, u64)>,
}

impl<T: Float> Spares<T> {
    pub(super) fn new() -> Self {
        Self {
            order: Slot::empty(),
            round_slabs: Slot::empty(),
            writer_slabs: (0..WRITER_SLABS).map(|_| Slot::empty()).collect(),
            stamp: Slot::empty(),
        }
    }

    /// Lends `work` the memory in which to sort a collapse's copies.
    pub(crate) fn with_order<R>(&self, work: impl FnOnce(&mut Order) -> R) -> R {
        let mut order = self.order.take().unwrap_or_default();
        let outcome = work(&mut order);
        self.order.put(order);
        outcome
    }

    /// The emptied slabs of the last round, with the first worker's last.
    pub(super) fn take_round_slabs(&self) -> Vec<Copies<T>> {
        self.round_slabs.take().unwrap_or_default()
    }

    pub(super) fn put_round_slabs(&self, slabs: Vec<Copies<T>>) {
        self.round_slabs.put(slabs);
    }

    /// Takes the stamp of `version`, if a round across ranks made that version.
    pub(super) fn take_stamp(&self, version: TensorId) -> Option<u64> {
        let stamped = self.stamp.take().filter(|&(id, _)| id == version);
        stamped.map(|(_, stamp)| stamp)
    }

    pub(super) fn put_stamp(&self, version: TensorId, stamp: u64) {
        self.stamp.put((version, stamp));
    }

    pub(super) fn take_writer_slab(&self, key: u64) -> Option<Copies<T>> {
        self.writer_slab(key).take()
    }

    /// Empties a slab, and keeps it for the next writer with `key`. Idle slabs together get at most
    /// half of the limit on copies' memory.
    pub(super) fn put_writer_slab(&self, key: u64, mut slab: Copies<T>, limits: Limits) {
        if limits.memory_fits(&slab, 2 * WRITER_SLABS) {
            slab.clear();
            self.writer_slab(key).put(slab);
        }
    }

    fn writer_slab(&self, key: u64) -> &Slot<Copies<T>> {
        &self.writer_slabs[(key % self.writer_slabs.len() as u64) as usize]
    }
}
