//! What one commit asks of a step.

use std::sync::Arc;

use crate::embedding::plan::Push;
use crate::embedding::table::Table;

/// One call that assigns rows to `ids`, or removes them.
pub(crate) struct Edit {
    /// The table's number.
    pub(crate) table: usize,
    pub(crate) ids: Vec<u64>,
    /// A row for each id, or nothing for a removal.
    pub(crate) rows: Option<Vec<f32>>,
    /// Whether an id that has a row keeps its optimiser's state.
    pub(crate) keeps_state: bool,
}

/// In the order of the calls, each with its table, which gets the memory back. A push may have no id.
#[derive(Default)]
pub(crate) struct Pushes(pub(crate) Vec<(Table, Box<Push>)>);

impl Drop for Pushes {
    fn drop(&mut self) {
        self.0
            .drain(..)
            .for_each(|(table, push)| table.recycle(push));
    }
}

#[derive(Default)]
pub(crate) struct Commit {
    pub(crate) key: u64,
    /// In the order of the calls. They are shared so that a commit can be remade without its gradients.
    pub(crate) edits: Vec<Arc<Edit>>,
    pub(crate) pushes: Pushes,
    /// Why a writer of a sharded store had a call refused. The other ranks learn of it from the step.
    pub(crate) refusal: Option<String>,
}

impl Commit {
    pub(crate) fn new(key: u64) -> Self {
        Self {
            key,
            ..Self::default()
        }
    }

    /// Whether it has neither a gradient nor a refusal.
    pub(super) fn has_only_edits(&self) -> bool {
        self.refusal.is_none() && self.pushes.0.is_empty()
    }

    /// A commit of its assignments and removals alone, if it has any. No row is copied.
    pub(super) fn edits(&self) -> Option<Self> {
        (!self.edits.is_empty()).then(|| Self {
            edits: self.edits.clone(),
            ..Self::new(self.key)
        })
    }
}
