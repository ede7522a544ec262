//! The end of a round: its tables are published, and its work is reported.

use std::array;
use std::time::{Duration, Instant};

use super::claim::Claim;
use crate::averaging::collapse::Collapsed;
use crate::averaging::version::TableSnapshot;
use crate::rows::Float;

/// What a [`Round`](crate::Round) gives back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RoundOutcome<R, T, const N: usize> {
    /// What each worker returned, in order. Across ranks, each rank has those of its own workers.
    pub results: Vec<R>,
    /// Each table as this round left it. Serve and save these: separate calls of
    /// [`snapshot`](crate::AveragingProxy::snapshot) may fall either side of a round.
    pub snapshots: [TableSnapshot<T>; N],
    /// How much work the round was.
    pub stats: RoundStats,
}

/// The work of one round, over all its tables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoundStats {
    /// The copies of rows that the workers made.
    pub copies: usize,
    /// The rows that had a copy.
    pub rows: usize,
    /// The rows that had several, and so went through the rule.
    pub shared_rows: usize,
    /// The tables that were copied whole, into a new buffer or one that had to be enlarged.
    pub copied_tables: usize,
    /// The bytes that this rank sent to the others, if the round spanned several.
    pub bytes_sent: u64,
    /// The time until the last worker in this process finished.
    pub work_time: Duration,
    /// The time taken to combine and publish, with any exchange between ranks.
    pub collapse_time: Duration,
}

/// Ends a round that began at `started`, and completes its `stats`.
pub(super) fn publish<T: Float, R, const N: usize>(
    claims: Vec<Claim<'_, T>>,
    computed: Vec<Option<Collapsed<T>>>,
    results: Vec<R>,
    mut stats: RoundStats,
    started: Instant,
) -> RoundOutcome<R, T, N> {
    for collapsed in computed.iter().flatten() {
        stats.rows += collapsed.changed.len();
        stats.shared_rows += collapsed.shared_rows;
        stats.copied_tables += usize::from(collapsed.copied_table);
    }
    let mut published = (claims.into_iter().zip(computed)).map(|(claim, next)| claim.publish(next));
    let snapshots = array::from_fn(|_| published.next().expect("each table has a claim"));
    stats.collapse_time = started.elapsed().saturating_sub(stats.work_time);
    RoundOutcome {
        results,
        snapshots,
        stats,
    }
}
