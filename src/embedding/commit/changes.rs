//! The contents of a commit: what one writer asks a step to do.

use std::sync::Arc;

use crate::embedding::plan::Push;
use crate::embedding::table::Table;

/// One call that assigns rows to `ids`, or removes them. *Edit* is the common name for both.
pub(crate) struct Edit {
    /// The table's number.
    pub(crate) table: usize,
    pub(crate) ids: Vec<u64>,
    /// A row for each id, or `None` for a removal.
    pub(crate) rows: Option<Vec<f32>>,
    /// Whether an id that has a row keeps its optimiser's state.
    pub(crate) keeps_state: bool,
}

/// A commit's pushes in the order of the calls, each with its table. A push may have no ids. When
/// the list is dropped, each push's memory goes back to its table for reuse.
#[derive(Default)]
pub(crate) struct Pushes(pub(crate) Vec<(Table, Box<Push>)>);

impl Drop for Pushes {
    fn drop(&mut self) {
        self.0
            .drain(..)
            .for_each(|(table, push)| table.recycle(push));
    }
}

/// All calls of one writer, which a step applies together.
#[derive(Default)]
pub(crate) struct Commit {
    /// The writer's key, which decides where this commit comes in a step's order.
    pub(crate) key: u64,
    /// The assignments and removals, in the order of the calls. They are reference-counted so that
    /// the commit can be rebuilt without its gradients.
    pub(crate) edits: Vec<Arc<Edit>>,
    pub(crate) pushes: Pushes,
    /// The error message of a call that was refused, in a sharded store. It makes the next step
    /// fail, which is how the other ranks learn of the error.
    pub(crate) refusal: Option<String>,
}

impl Commit {
    pub(crate) fn new(key: u64) -> Self {
        Self {
            key,
            ..Self::default()
        }
    }

    /// Whether the commit has neither a push nor a refusal.
    pub(super) fn has_only_edits(&self) -> bool {
        self.refusal.is_none() && self.pushes.0.is_empty()
    }

    /// Returns a commit with only the edits of this one, or `None` if there are no edits. No row is
    /// copied.
    pub(super) fn edits(&self) -> Option<Self> {
        (!self.edits.is_empty()).then(|| Self {
            edits: self.edits.clone(),
            ..Self::new(self.key)
        })
    }
}
