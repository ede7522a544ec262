//! Gradients that have been taken out of a writer.

use std::fmt;
use std::sync::Arc;

use crate::embedding::commit::Commit;
use crate::embedding::versions::Lease;
use crate::error::{Error, Result};

/// The gradients that were [taken](crate::embedding::StoreWriter::take_gradients) from a writer. No
/// step sees them unless it is [given](crate::embedding::NextStep::with_gradients) them, so
/// dropping them discards them, and their [sums](crate::embedding::EmbeddingStore::sum_gradients)
/// can be clipped first.
///
/// The gradients are immutable, clones share them, and they keep no old rows alive.
#[derive(Clone)]
#[must_use = "no step sees gradients unless it is given them"]
pub struct Gradients {
    pub(in crate::embedding) commit: Arc<Commit>,
    /// Identifies the store.
    pub(in crate::embedding) timeline: u64,
}

impl Gradients {
    /// Returns the commit of each of `all`, or an error if any belongs to a different store than
    /// `lease` does.
    pub(in crate::embedding) fn commits(all: &[Self], lease: &Lease) -> Result<Vec<Arc<Commit>>> {
        let commit = |gradients: &Self| match gradients.timeline == lease.timeline() {
            true => Ok(gradients.commit.clone()),
            false => Err(Error::invalid("gradients", "they belong to another store")),
        };
        all.iter().map(commit).collect()
    }
}

impl fmt::Debug for Gradients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut gradients = f.debug_struct("Gradients");
        gradients
            .field("key", &self.commit.key)
            .finish_non_exhaustive()
    }
}
