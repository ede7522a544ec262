//! A free buffer, while it is brought up to a version and becomes that or the next.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use ndarray::{Array1, Array2};
use rayon::prelude::*;

use super::buffers::{Buffers, Census, Contents, Owned, Prefer};
use super::log::RowList;
use super::overlay::Layer;
use super::published::TableVersion;
use crate::error::{Error, Result};
use crate::rows::Float;
use crate::rows::kernel::prefetch;
use crate::sync;
use crate::tensor::{Lineage, Tensor, TensorId, union};

/// Dropping it puts the buffer back, with a true record of what it holds.
pub(crate) struct Draft<T: Float> {
    version: sync::Arc<TableVersion>,
    /// Where the buffer belongs, until it has been put back or if the table is gone.
    home: Option<(Arc<Buffers>, usize)>,
    /// As long as the version. It has the version's first `valid` rows, except the `stale` ones.
    pub(super) elements: Vec<T>,
    valid: usize,
    stale: RowList,
    /// The rows that may have been overwritten with the next version's.
    changed: RowList,
    /// Whether the whole table has to be copied.
    copies_table: bool,
}

/// A buffer that has to grow gets this part of its size to spare, so that growth is amortised.
const SPARE_SHARE: usize = 8;

/// An overlay of this size never earns a buffer.
const SMALL_OVERLAY: usize = 16 << 10;

/// One task of a parallel copy moves this many bytes.
const TASK_BYTES: usize = 4 << 20;

/// How many stale rows ahead of the one being copied to prefetch.
const LOOKAHEAD: usize = 10;

/// Whether an overlay of `bytes` is worth one more buffer than the `count` that a table has.
fn earns_buffer(bytes: usize, table_bytes: usize, count: usize) -> bool {
    match count {
        0 | 1 => true,
        2 => bytes > SMALL_OVERLAY.max(table_bytes / 16),
        _ => bytes > SMALL_OVERLAY.max(table_bytes / 2),
    }
}

impl<T: Float> Draft<T> {
    /// A buffer for a collapse of `changed` rows of `version`: a free one, or a new one if the
    /// overlay that the collapse would otherwise make has earned it.
    pub(super) fn for_collapse(
        version: &sync::Arc<TableVersion>,
        buffers: &Arc<Buffers>,
        census: &Census,
        changed: usize,
    ) -> Result<Option<Self>> {
        if let Some(free) = Self::in_free_buffer(version, buffers, census, Prefer::Oldest)? {
            buffers.shed(census, changed, version.rows);
            return Ok(Some(free));
        }
        // What the newest buffer has, even one that is still being filled, has been paid for. But the
        // table may never get to use that buffer, so half of the overlay counts regardless.
        let (number, newest) = (version.log.number(), census.last().map_or(0, |last| last.1));
        let row_bytes = version.width * size_of::<T>() + Layer::INDEX_BYTES;
        let since_newest = version.log.rows_since(newest).saturating_mul(row_bytes);
        let overlay = version.overlay_bytes();
        let overlay = since_newest.clamp(overlay / 2, overlay) + changed * row_bytes;
        if newest > number || !earns_buffer(overlay, version.bytes::<T>(), census.len()) {
            return Ok(None);
        }
        let slot = buffers.reserve(census, number);
        slot.map(|slot| Self::in_new_buffer(version, Some((buffers.clone(), slot))))
            .transpose()
    }

    pub(super) fn in_free_buffer(
        version: &sync::Arc<TableVersion>,
        buffers: &Arc<Buffers>,
        census: &Census,
        prefer: Prefer,
    ) -> Result<Option<Self>> {
        let Some(Owned {
            slot,
            elements,
            contents,
        }) = buffers.take(census, version.log.number(), prefer)
        else {
            return Ok(None);
        };
        Self::new(version, Some((buffers.clone(), slot)), elements, contents).map(Some)
    }

    fn in_new_buffer(
        version: &sync::Arc<TableVersion>,
        home: Option<(Arc<Buffers>, usize)>,
    ) -> Result<Self> {
        Self::new(version, home, Vec::new(), Contents::default())
    }

    fn new(
        version: &sync::Arc<TableVersion>,
        home: Option<(Arc<Buffers>, usize)>,
        elements: Vec<T>,
        Contents {
            number,
            rows,
            dirty,
            ..
        }: Contents,
    ) -> Result<Self> {
        let (valid, stale) = match rows > 0 && version.log.covers(number) {
            true => (
                rows.min(version.rows),
                version.log.stale_since(number, &dirty),
            ),
            false => (0, RowList::default()),
        };
        let mut draft = Self {
            version: version.clone(),
            home,
            elements,
            valid,
            stale,
            changed: RowList::default(),
            copies_table: valid == 0,
        };
        draft
            .resize(version.rows * version.width)
            .ok_or_else(|| Error::out_of_memory("the table's next version"))?;
        Ok(draft)
    }

    fn resize(&mut self, len: usize) -> Option<()> {
        if self.elements.is_empty() {
            // The system zeroes pages as they are first touched, so this does no work yet.
            self.elements = bytemuck::try_zeroed_vec(len).ok()?;
        } else if len > self.elements.capacity() {
            let more = len + len / SPARE_SHARE - self.elements.len();
            self.elements.try_reserve_exact(more).ok()?;
            self.copies_table = true;
        }
        self.elements.resize(len, T::zero());
        Some(())
    }

    /// The tensor that `version` is, in a free buffer if there is one and otherwise in a new one.
    pub(super) fn fold(version: &sync::Arc<TableVersion>, lineage: &Lineage) -> Result<Tensor> {
        let mut draft = match version.buffers.upgrade() {
            None => Self::in_new_buffer(version, None)?,
            // A reservation fails only because another thread's has succeeded.
            Some(buffers) => loop {
                let census = buffers.census();
                if let Some(free) =
                    Self::in_free_buffer(version, &buffers, &census, Prefer::Newest)?
                {
                    break free;
                }
                if let Some(slot) = buffers.reserve(&census, version.log.number()) {
                    break Self::in_new_buffer(version, Some((buffers, slot)))?;
                }
            },
        };
        let mut elements = mem::take(&mut draft.elements);
        draft.catch_up(0..version.rows, &mut elements);
        Ok(draft.caught_up(elements, version.id, lineage.clone()))
    }

    pub(crate) fn copies_table(&self) -> bool {
        self.copies_table
    }

    pub(super) fn version(&self) -> &TableVersion {
        &self.version
    }

    /// The rows that have to be copied before the buffer equals its version.
    pub(super) fn rows_behind(&self) -> usize {
        self.stale.len() + self.version.rows - self.valid
    }

    /// Makes `out`, the part of the buffer that has `rows`, equal to the version.
    pub(super) fn catch_up(&self, rows: Range<usize>, out: &mut [T]) {
        let (version, width) = (&*self.version, self.version.width);
        let missing = self.valid.clamp(rows.start, rows.end);
        let [start, end] =
            [rows.start, missing].map(|at| self.stale.partition_point(|&row| row < at));
        let within = |row: usize| (row - rows.start) * width..(row - rows.start + 1) * width;
        for batch in self.stale[start..end].chunks(LOOKAHEAD) {
            let mut sources = [&[][..]; LOOKAHEAD];
            for (source, &row) in sources.iter_mut().zip(batch) {
                *source = version.row::<T>(row);
                prefetch(source);
                prefetch(&out[within(row)]);
            }
            (sources.iter().zip(batch))
                .for_each(|(source, &row)| out[within(row)].copy_from_slice(source));
        }
        version.copy_to(
            missing..rows.end,
            &mut out[(missing - rows.start) * width..],
        );
    }

    /// Puts the buffer back, given its `elements`, all of which have [caught up](Self::catch_up).
    pub(super) fn caught_up(&mut self, elements: Vec<T>, id: TensorId, lineage: Lineage) -> Tensor {
        (self.elements, self.valid) = (elements, self.version.rows);
        self.freeze(id, lineage)
    }

    /// The buffer, for a caller that will write the `changed` rows and the stale ones, which are
    /// returned too. It has all other rows. `parallel` lets this use the current rayon pool.
    pub(crate) fn write(&mut self, changed: RowList, parallel: bool) -> (&mut [T], &[usize]) {
        let (version, first) = (&*self.version, self.valid);
        let task_rows = (TASK_BYTES / size_of::<T>()).div_ceil(version.width.max(1));
        let copy = |(task, out): (usize, &mut [T])| {
            let start = first + task * task_rows;
            version.copy_to(start..version.rows.min(start + task_rows), out);
        };
        let (missing, task_len) = (
            &mut self.elements[first * version.width..],
            task_rows * version.width.max(1),
        );
        match parallel && missing.len() > task_len {
            true => missing.par_chunks_mut(task_len).enumerate().for_each(copy),
            false => missing.chunks_mut(task_len).enumerate().for_each(copy),
        }
        (self.valid, self.changed) = (version.rows, changed);
        let stale = self.stale.partition_point(|&row| row < first);
        (&mut self.elements, &self.stale[..stale])
    }

    /// The next version's tensor, for a caller that has done all its [writing](Self::write).
    pub(super) fn finish(mut self) -> Tensor {
        let lineage = self.version.child(self.changed.clone());
        self.freeze(TensorId::new(), lineage)
    }

    fn freeze(&mut self, id: TensorId, lineage: Lineage) -> Tensor {
        let shape = (self.version.rows, self.version.width);
        let array = Array2::from_shape_vec(shape, mem::take(&mut self.elements));
        let array = array.expect("a draft has the elements of its shape");
        let tensor = Tensor::with_id(id, array.into_dyn(), Some(lineage));
        self.put_back(tensor.clone(), self.changed.clone(), true);
        tensor
    }

    fn put_back(&mut self, tensor: Tensor, dirty: RowList, is_whole: bool) {
        let (number, rows) = (self.version.log.number(), self.valid);
        if let Some((buffers, slot)) = self.home.take() {
            buffers.put(
                slot,
                tensor,
                Contents {
                    number,
                    rows,
                    dirty,
                    is_whole,
                },
            );
        }
    }
}

impl<T: Float> Drop for Draft<T> {
    fn drop(&mut self) {
        match &self.home {
            None => {}
            Some((buffers, slot)) if self.elements.is_empty() => buffers.vacate(*slot),
            Some(_) => {
                let tensor = Array1::from(mem::take(&mut self.elements)).into();
                self.put_back(tensor, Arc::new(union(&self.stale, &self.changed)), false);
            }
        }
    }
}
