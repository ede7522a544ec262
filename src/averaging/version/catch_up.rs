//! Collapses share the work of bringing up a buffer that is far behind.
//!
//! Alone, the thread that took it would be outrun by the others, whose overlay would grow for as
//! long as it copied. So it announces the buffer, in chunks, and any collapse that is about to add
//! to an overlay first copies chunks until none is left. Whoever lets go last puts the buffer back.
//!
//! Nobody waits: a thread that stalls in a chunk delays only the reuse of that buffer. By then it may
//! be far behind again, and with more threads than cores it nearly always is. So the next collapse
//! takes it as its *base*, and keeps only the layers that are newer.

use std::mem;

use super::buffers::Buffers;
use super::draft::Draft;
use super::published::{Base, TableVersion};
use crate::rows::Float;
use crate::sync::{Arc, ArcCell, Chunks};
use crate::tensor::{Lineage, TensorId};

/// A buffer is far behind if catching up moves more bytes than this. A chunk moves about as many.
const FAR_BYTES: usize = if cfg!(tensorhold_model) {
    64
} else {
    256 << 10
};

/// The catching up that is under way on a table, if any.
pub(crate) struct CatchUp<T: Float>(ArcCell<Option<Task<T>>>);

struct Task<T: Float> {
    draft: Draft<T>,
    chunks: Chunks<T>,
    chunk_rows: usize,
}

impl<T: Float> CatchUp<T> {
    pub(crate) fn new() -> Self {
        Self(ArcCell::new(None))
    }

    pub(super) fn is_far(draft: &Draft<T>) -> bool {
        draft.rows_behind() * draft.version().width * size_of::<T>() > FAR_BYTES
    }

    /// What a collapse of `version` does before it adds to an overlay. It helps, and looks for a
    /// buffer that is newer than the version's own, but too far behind to write into.
    pub(super) fn shrink_overlay(&self, version: &TableVersion, buffers: &Buffers) -> Option<Base> {
        self.help();
        let census = buffers.census();
        let &(slot, number) = census
            .iter()
            .rfind(|&&(_, number)| version.can_move_to(number))?;
        let behind =
            (version.log.rows_since(number)).saturating_mul(version.width * size_of::<T>());
        let (buffer, contents) = (behind > FAR_BYTES).then(|| buffers.share(slot))??;
        version.moved_to(buffer, &contents)
    }

    /// Brings `draft`, which [is far](Self::is_far), up to its version, with any help that comes.
    pub(super) fn share(&self, mut draft: Draft<T>) {
        let (rows, width) = (draft.version().rows, draft.version().width);
        let chunk_rows =
            rows.div_ceil((draft.rows_behind() * width * size_of::<T>()).div_ceil(FAR_BYTES));
        let chunks = Chunks::new(mem::take(&mut draft.elements), chunk_rows * width);
        let task = Arc::new(Some(Task {
            draft,
            chunks,
            chunk_rows,
        }));
        // An earlier task would lose its helpers, so we finish handing it out first.
        while !self.0.replace_shared(&self.help(), task.clone()) {}
        work(&task);
        self.0.replace(&task, None);
    }

    /// Works on the announced task until it has no chunk left, and returns it.
    fn help(&self) -> Arc<Option<Task<T>>> {
        let task = self.0.load();
        work(&task);
        task
    }
}

fn work<T: Float>(task: &Option<Task<T>>) {
    let Some(Task {
        draft,
        chunks,
        chunk_rows,
    }) = task
    else {
        return;
    };
    while let Some((number, chunk)) = chunks.claim() {
        let start = number * chunk_rows;
        draft.catch_up(start..draft.version().rows.min(start + chunk_rows), chunk);
    }
}

impl<T: Float> Drop for Task<T> {
    /// The first handle worked until no chunk was left, and every other finished those that it took.
    fn drop(&mut self) {
        (self.draft).caught_up(self.chunks.take(), TensorId::new(), Lineage::default());
    }
}
