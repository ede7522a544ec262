//! Which waiting ids a table drops when more wait than `max_waiting` allows.
//!
//! Always dropping the oldest id would admit nothing when the data makes ordered passes over too
//! many ids, because each id would be dropped just before it came again. So an id draws a random
//! *class* when it begins to wait: half of all ids draw class 0, a quarter class 1, and so on. When
//! too many ids wait, the class with the most ids drops its oldest.
//!
//! A rare class therefore keeps its ids for a long time. However long the gap between two passes
//! is, some class keeps its ids for that long. The ids of that class are admitted, and the ids that
//! were dropped draw again in the next pass. Ids that never come again cannot block the table,
//! since every class takes new ids and drops old ones.

use crate::embedding::versions::{CLASS_SHIFT, Step, mix};

/// The number of words in a waiting id's row. That one word holds the id's class, and the row's
/// `extra` word counts the id's occurrences so far.
pub(crate) const WAITING_WORDS: usize = 1;

const CLASSES: usize = 32;

/// The class of an `id` that begins to wait in `step`.
#[inline(always)]
pub(crate) fn draw_class(step: Step, id: u64) -> u32 {
    mix(id ^ mix(step.get()))
        .leading_zeros()
        .min(CLASSES as u32 - 1)
}

/// Encodes a `class` as the word that a waiting id's row holds.
#[inline(always)]
pub(crate) fn word_of(class: u32) -> u32 {
    class.min(CLASSES as u32 - 1) << CLASS_SHIFT
}

/// The number of classes to use when at most `limit` ids may wait. Any higher class counts as the
/// last. There are never more classes than `limit`, so each class can keep an id.
pub(crate) fn classes(limit: usize) -> usize {
    limit.min(CLASSES)
}

/// Given the `counts` of ids in each class, returns how many ids each must drop. The result is that
/// of dropping one id from the fullest class until `limit` ids are left, with ties going against
/// the lowest class.
pub(crate) fn excess(counts: &[usize], limit: usize) -> Vec<usize> {
    let kept = |level: usize| counts.iter().map(|&count| count.min(level)).sum::<usize>();
    // Binary search for the highest cap on every class's size that leaves at most `limit` ids.
    let (mut level, mut too_high) = (0, counts.iter().max().map_or(0, |most| most + 1));
    while level + 1 < too_high {
        let middle = level.midpoint(too_high);
        *(if kept(middle) <= limit {
            &mut level
        } else {
            &mut too_high
        }) = middle;
    }
    let mut spare = limit - kept(level);
    let mut excess = Vec::from_iter(counts.iter().map(|count| count.saturating_sub(level)));
    for lost in excess.iter_mut().rev().filter(|lost| **lost > 0) {
        *lost -= spare.min(1);
        spare = spare.saturating_sub(1);
    }
    excess
}
