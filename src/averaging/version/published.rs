//! One version of a table, of either element type.

use std::ops::Range;
use std::sync::{Arc, Weak};

use super::buffers::{Buffers, Contents};
use super::log::{Log, RowList};
use super::overlay::{Layer, Overlay};
use crate::rows::Float;
use crate::sync::OnceSlot;
use crate::tensor::{Lineage, Tensor, TensorId};

pub(super) struct TableVersion {
    pub(super) rows: usize,
    pub(super) width: usize,
    /// A matrix in row-major order, which has every row that the overlay lacks.
    buffer: Tensor,
    buffer_len: usize,
    overlay: Overlay,
    /// The id of the tensor that this version is. It is the buffer's unless that needs folding.
    pub(super) id: TensorId,
    /// That tensor's lineage, and the tensor once it has been made, unless it is the buffer.
    pub(super) fold: Option<(Lineage, OnceSlot<Tensor>)>,
    pub(super) log: Log,
    pub(super) buffers: Weak<Buffers>,
}

/// A version's values in other memory: a newer buffer, and the layers that it does not have.
pub(crate) struct Base(Tensor, Overlay);

/// The log may take this part of the table's size.
const LOG_SHARE: usize = 8;

impl TableVersion {
    /// The version that is all in `buffer`, a matrix in row-major order.
    pub(super) fn flat(buffer: Tensor, log: Log, buffers: Weak<Buffers>) -> Self {
        let &[rows, width] = buffer.shape() else {
            unreachable!("a table has two axes");
        };
        Self {
            rows,
            width,
            buffer_len: rows * width,
            id: buffer.id(),
            buffer,
            overlay: Overlay::default(),
            fold: None,
            log,
            buffers,
        }
    }

    /// The tensor that this version is, if there is one yet.
    #[inline]
    pub(super) fn tensor(&self) -> Option<&Tensor> {
        self.fold
            .as_ref()
            .map_or(Some(&self.buffer), |(_, folded)| folded.get())
    }

    /// Whether a buffer with the version numbered `number` would need less of the overlay.
    pub(super) fn can_move_to(&self, number: usize) -> bool {
        let sheds_a_layer = self.overlay.oldest().is_some_and(|oldest| oldest < number);
        sheds_a_layer && number <= self.log.number()
    }

    /// This version's values on another `buffer`, if the layers that stay hide its dirty rows.
    pub(super) fn moved_to(&self, buffer: Tensor, contents: &Contents) -> Option<Base> {
        let overlay = self.overlay.since(contents.number);
        let is_hidden = |&row: &usize| overlay.has(row);
        (contents.is_whole
            && self.can_move_to(contents.number)
            && contents.dirty.iter().all(is_hidden))
        .then(|| Base(buffer, overlay))
    }

    /// A version with this one's values, then `layer`'s, and `rows` rows in all.
    pub(super) fn with_layer(
        &self,
        base: Option<Base>,
        layer: Option<Arc<Layer>>,
        rows: usize,
        lineage: Lineage,
        log: Log,
    ) -> Self {
        let Base(buffer, mut overlay) = match self.tensor() {
            Some(whole) => Base(whole.clone(), Overlay::default()),
            None => base.unwrap_or_else(|| Base(self.buffer.clone(), self.overlay.clone())),
        };
        layer
            .into_iter()
            .for_each(|layer| overlay.push(log.number(), layer, rows));
        Self {
            rows,
            overlay,
            id: TensorId::new(),
            fold: Some((lineage, OnceSlot::empty())),
            ..Self::flat(buffer, log, self.buffers.clone())
        }
    }

    /// These values as version 0 of a table with other `buffers`.
    pub(super) fn restarted(&self, buffers: Weak<Buffers>) -> Self {
        let mut first = self.with_layer(None, None, self.rows, Lineage::default(), Log::default());
        first.overlay.renumber(0);
        Self { buffers, ..first }
    }

    /// The lineage of a successor in which `rows` have changed.
    pub(super) fn child(&self, rows: RowList) -> Lineage {
        let parent = Some(self.id);
        Lineage { parent, rows }
    }

    /// The log of the successor in which a collapse has changed `rows`. `numbers` are the buffers'.
    pub(super) fn next_log<T>(&self, rows: RowList, numbers: impl Iterator<Item = usize>) -> Log {
        let oldest = numbers.filter(|&number| self.log.covers(number)).min();
        let most_rows = self.bytes::<T>() / LOG_SHARE / size_of::<usize>();
        self.log
            .then(rows, oldest.unwrap_or(self.log.number()), most_rows)
    }

    pub(super) fn bytes<T>(&self) -> usize {
        self.rows * self.width * size_of::<T>()
    }

    pub(super) fn buffer_bytes<T>(&self) -> usize {
        self.buffer_len * size_of::<T>()
    }

    /// The bytes of the overlay that a successor would start from.
    pub(super) fn overlay_bytes(&self) -> usize {
        self.tensor().map_or_else(|| self.overlay.bytes(), |_| 0)
    }

    pub(super) fn has_overlay(&self) -> bool {
        !self.overlay.is_empty()
    }

    /// Whether the values came from a tensor that was no version of a table.
    pub(super) fn is_foreign(&self) -> bool {
        self.buffer.lineage().is_none()
    }

    #[inline]
    #[allow(unsafe_code)]
    fn buffer<T: Float>(&self) -> &[T] {
        let array = self.buffer.array::<T>().expect("a version holds `T`s");
        // SAFETY: `flat` was given a matrix of this many elements in row-major order, and a tensor
        // never changes. (The safe `as_slice` would check the strides for every row read.)
        unsafe { std::slice::from_raw_parts(array.as_ptr(), self.buffer_len) }
    }

    /// All elements, if they are in the buffer.
    #[inline]
    pub(super) fn as_flat<T: Float>(&self) -> Option<&[T]> {
        self.fold.is_none().then(|| self.buffer())
    }

    #[inline]
    pub(super) fn row<T: Float>(&self, row: usize) -> &[T] {
        if !self.overlay.is_empty()
            && let Some(newer) = self.overlay.get(row, self.width)
        {
            return newer;
        }
        &self.buffer()[row * self.width..][..self.width]
    }

    /// Writes `rows` to `out`, which is exactly as long.
    pub(super) fn copy_to<T: Float>(&self, rows: Range<usize>, out: &mut [T]) {
        let buffered = self
            .buffer()
            .get(rows.start * self.width..)
            .unwrap_or_default();
        let len = buffered.len().min(out.len());
        out[..len].copy_from_slice(&buffered[..len]);
        self.overlay.copy_to(rows, self.width, out);
    }
}
