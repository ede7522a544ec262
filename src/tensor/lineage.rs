//! How one version of a table follows from the one before.

use std::sync::Arc;

use super::TensorId;

/// A tensor equals its `parent`, except in `rows` and in any rows past the parent's end.
#[derive(Default)]
pub(crate) struct Lineage {
    /// `None` in a table's first version.
    pub(crate) parent: Option<TensorId>,
    /// Ascending.
    pub(crate) rows: Arc<Vec<usize>>,
}
