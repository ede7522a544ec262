//! How one version of a table follows from the one before.

use std::sync::Arc;

use super::TensorId;

/// A tensor equals its `parent`, except in `rows` and in any rows past the parent's end.
#[derive(Clone)]
pub(crate) struct Lineage {
    pub(crate) parent: TensorId,
    /// Ascending.
    pub(crate) rows: Arc<Vec<usize>>,
}
