//! Which waiting ids a table drops when more wait than `max_waiting` allows.
//!
//! Dropping the oldest would admit nothing from ordered passes over too many ids, since each would go
//! just before it came again. So an id draws a *class* when it begins to wait: half of all ids draw class 0,
//! a quarter class 1, and so on. The fullest class then loses its oldest id.
//!
//! A rare class therefore keeps its ids for long, and whatever the gap between two passes, some class
//! spans it. The ids of that class are admitted, and those that were dropped draw again in the next pass.
//! Ids that never come again cannot block the table, since every class takes new ids and drops old ones.

use crate::embedding::versions::{CLASS_SHIFT, Step, mix};

/// A waiting id's row has one word, which has its class. Its extra word counts its occurrences so far.
pub(crate) const WAITING_WORDS: usize = 1;

const CLASSES: usize = 32;

/// The class of an `id` that begins to wait in `step`.
#[inline(always)]
pub(crate) fn draw_class(step: Step, id: u64) -> u32 {
    mix(id ^ mix(step.get()))
        .leading_zeros()
        .min(CLASSES as u32 - 1)
}

/// The word of a waiting id of this `class`.
#[inline(always)]
pub(crate) fn word_of(class: u32) -> u32 {
    class.min(CLASSES as u32 - 1) << CLASS_SHIFT
}

/// The number of classes under a `limit`, where any higher class counts as the last. There are no more classes than
/// places, so each can keep an id.
pub(crate) fn classes(limit: usize) -> usize {
    limit.min(CLASSES)
}

/// How many ids each class loses, if the fullest loses one until `limit` are left. Of equals, the lowest class loses first.
pub(crate) fn excess(counts: &[usize], limit: usize) -> Vec<usize> {
    let kept = |level: usize| counts.iter().map(|&count| count.min(level)).sum::<usize>();
    // The highest level to which all classes can be filled.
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
