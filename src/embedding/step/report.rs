//! What a step did.

/// What a [step](crate::embedding::EmbeddingStore::step) did, over all tables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepReport {
    /// The number of steps that have been taken, with this one.
    pub step: u64,
    /// The commits that it applied. Those of writers that were given nothing do not count.
    pub commits: usize,
    /// The rows that the optimiser ran for, new ones included.
    pub updated: usize,
    /// The rows that a gradient created.
    pub admitted: usize,
    /// The rows that were assigned.
    pub assigned: usize,
    /// The rows that writers removed.
    pub removed: usize,
    /// The rows that `evict_idle` or `max_rows` removed.
    pub evicted: usize,
}

impl StepReport {
    pub(super) fn add_rows(&mut self, other: &Self) {
        self.updated += other.updated;
        self.admitted += other.admitted;
        self.assigned += other.assigned;
        self.removed += other.removed;
        self.evicted += other.evicted;
    }
}
