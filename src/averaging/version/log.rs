//! Which rows recent collapses changed, so that an old buffer can catch up by those alone.
//!
//! Usually that is two or three lists. While a buffer is held they add up, so older ones are merged
//! as in an exponential histogram: few remain, and the one in which a given collapse falls is no
//! longer than those after it together.

use std::sync::Arc;

use crate::tensor::union;

/// Ascending.
pub(super) type RowList = Arc<Vec<usize>>;

/// The rows that the collapses numbered `after + 1` to `after + span` changed.
#[derive(Clone)]
struct Segment {
    after: usize,
    span: usize,
    rows: RowList,
}

/// The most segments of one span, and the number of the newest that no bound removes.
const KEPT: usize = 3;

#[derive(Clone, Default)]
pub(super) struct Log {
    /// How many collapses there have been.
    number: usize,
    /// Consecutive, up to the last collapse.
    segments: Vec<Segment>,
}

impl Log {
    pub(super) fn number(&self) -> usize {
        self.number
    }

    /// Whether the log reaches back to the version with this `number`.
    pub(super) fn covers(&self, number: usize) -> bool {
        (self
            .segments
            .first()
            .map_or(self.number, |first| first.after)..=self.number)
            .contains(&number)
    }

    /// This log after a collapse of the `changed` rows. It reaches back to the version numbered
    /// `oldest`, if that takes at most `most_rows`.
    pub(super) fn then(&self, changed: RowList, oldest: usize, most_rows: usize) -> Self {
        let needed = (self.segments.iter()).filter(|segment| segment.after + segment.span > oldest);
        let newest = Segment {
            after: self.number,
            span: 1,
            rows: changed,
        };
        let mut segments = Vec::from_iter(needed.cloned().chain([newest]));

        let mut end = segments.len();
        while end > KEPT && segments[end - KEPT - 1].span == segments[end - 1].span {
            end -= KEPT;
            let (newer, older) = (segments.remove(end), &mut segments[end - 1]);
            older.span += newer.span;
            older.rows = Arc::new(union(&older.rows, &newer.rows));
        }

        let mut rows: usize = segments.iter().map(|segment| segment.rows.len()).sum();
        while rows > most_rows && segments.len() > KEPT {
            rows -= segments.remove(0).rows.len();
        }
        let number = self.number + 1;
        Self { number, segments }
    }

    fn segments_since(&self, number: usize) -> &[Segment] {
        let is_older = |segment: &Segment| segment.after + segment.span <= number;
        &self.segments[self.segments.partition_point(is_older)..]
    }

    /// At least as many as the rows that have changed since the version numbered `number`.
    pub(super) fn rows_since(&self, number: usize) -> usize {
        match self.covers(number) {
            true => (self
                .segments_since(number)
                .iter()
                .map(|segment| segment.rows.len()))
            .sum(),
            false => usize::MAX,
        }
    }

    /// The rows in which a buffer may differ from the newest version, if it equals the version
    /// numbered `number` outside the `dirty` rows. The log must cover that version.
    pub(super) fn stale_since(&self, number: usize, dirty: &RowList) -> RowList {
        let (lists, dirty) = match self.segments_since(number) {
            // This very list was logged, so the collapse that wrote those rows was published.
            [next, later @ ..] if Arc::ptr_eq(&next.rows, dirty) => (later, None),
            all => (all, Some(dirty).filter(|dirty| !dirty.is_empty())),
        };
        let newest_first = lists.iter().rev().map(|segment| &segment.rows).chain(dirty);
        let all = newest_first
            .cloned()
            .reduce(|all, rows| Arc::new(union(&all, &rows)));
        all.unwrap_or_default()
    }
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use super::*;

    /// The collapse that follows version `n` changes row `n`.
    fn log(collapses: usize, oldest: impl Fn(usize) -> usize, most_rows: usize) -> Log {
        (0..collapses).fold(Log::default(), |log, n| {
            log.then(Arc::new(vec![n]), oldest(n), most_rows)
        })
    }

    #[test]
    fn a_long_log_has_few_segments_and_at_most_doubles_any_buffers_work() {
        for collapses in [1, 7, 64, 500] {
            let log = log(collapses, |_| 0, usize::MAX);
            assert!(log.segments.len() <= KEPT * (collapses.ilog2() as usize + 1));
            for number in 0..=collapses {
                let stale = log.stale_since(number, &Arc::default());
                assert!(stale.ends_with(&Vec::from_iter(number..collapses)));
                assert!(log.covers(number) && stale.len() <= 2 * (collapses - number));
            }
        }
    }

    #[test]
    fn a_log_keeps_only_what_a_buffer_needs_and_what_fits() {
        assert_eq!(
            log(100, |n| n.saturating_sub(1), usize::MAX).segments.len(),
            2
        );
        let bounded = log(1000, |_| 0, 100);
        assert!(!bounded.covers(899) && bounded.covers(950) && !bounded.covers(1001));
    }

    #[test]
    fn the_rows_of_a_collapse_are_stale_unless_it_was_the_one_published() {
        let (won, lost) = (Arc::new(vec![1]), Arc::new(vec![2]));
        let log = Log::default()
            .then(won.clone(), 0, 9)
            .then(Arc::new(vec![3]), 0, 9);
        assert_eq!(*log.stale_since(0, &won), [3]);
        assert_eq!(*log.stale_since(0, &lost), [1, 2, 3]);
    }
}
