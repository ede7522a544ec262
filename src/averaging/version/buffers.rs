//! A table's buffers, in use or free.
//!
//! # Protocol
//!
//! The table keeps a handle on each of its buffers, in a [`Slot`]. So a reader's handle is never the
//! last, and no reader frees one. A buffer is *free* when the table's handle is the only one. The
//! thread that takes that handle from its slot, and then takes its reference count from one to zero,
//! owns the memory: every reader's accesses came before, and nobody can reach it again.
//!
//! The table lets go of a held buffer in two cases: when it needs more than [`SLOTS`], and when its
//! first version came from a tensor, which another table could be keeping in the same way.
//!
//! What a buffer holds is recorded beside it: a *published* version, except in some *dirty* rows. A
//! collapse records its input, with the rows that it wrote as dirty. That is true whether or not its
//! result is ever published, so a collapse that loses a race, fails or panics has nothing to undo.
//!
//! A buffer can only catch up, since the log says what changed and not what it was before. So it
//! serves no version older than its own.

use arrayvec::ArrayVec;

use super::log::RowList;
use crate::sync::{AtomicUsize, Ordering, Slot};
use crate::tensor::{Element, Tensor};

/// The most buffers that a table keeps track of. Beyond that the oldest is left to its holders.
const SLOTS: usize = if cfg!(tensorhold_model) { 3 } else { 8 };

/// The buffers that a table keeps for good, once it has needed them.
const KEPT: usize = 3;

/// What a buffer holds: the first `rows` rows of the version numbered `number`, but for the `dirty`.
#[derive(Clone, Default)]
pub(super) struct Contents {
    pub(super) number: usize,
    pub(super) rows: usize,
    pub(super) dirty: RowList,
    /// Whether it is a matrix with all of that version's rows.
    pub(super) is_whole: bool,
}

struct Buffer {
    tensor: Tensor,
    contents: Contents,
    /// Whether another table may have a handle on it too. Then neither would ever find it free.
    maybe_shared: bool,
}

/// A buffer that one thread owns, and must [put back](Buffers::put).
pub(super) struct Owned<T> {
    pub(super) slot: usize,
    pub(super) elements: Vec<T>,
    pub(super) contents: Contents,
}

/// Which free buffer to take.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Prefer {
    /// So that none falls far behind.
    Oldest,
    /// For the least work now.
    Newest,
}

pub(crate) struct Buffers {
    slots: [Slot<Buffer>; SLOTS],
    /// For each slot, one more than its buffer's `number`, also while that is taken. Zero if it has
    /// none. These are hints: a wrong one costs time or memory, and changes no value.
    hints: [AtomicUsize; SLOTS],
    /// The rows that have been collapsed since there was last no buffer to spare.
    rows_while_idle: AtomicUsize,
}

/// The occupied slots and their buffers' numbers, oldest first.
pub(super) type Census = ArrayVec<(usize, usize), SLOTS>;

impl Buffers {
    /// Starts with the buffer of version 0, unless that has an overlay.
    pub(super) fn new(first: Option<&Tensor>, maybe_shared: bool) -> Self {
        let buffer = first.map(|tensor| Buffer {
            contents: Contents {
                rows: tensor.shape()[0],
                ..Contents::default()
            },
            tensor: tensor.clone(),
            maybe_shared,
        });
        let mut first = buffer.into_iter();
        Self {
            hints: std::array::from_fn(|slot| AtomicUsize::new(usize::from(slot < first.len()))),
            slots: std::array::from_fn(|_| Slot::new(first.next())),
            rows_while_idle: AtomicUsize::new(0),
        }
    }

    pub(super) fn census(&self) -> Census {
        // ORDERING: Relaxed, since a hint publishes no data.
        let hints = self.hints.iter().map(|hint| hint.load(Ordering::Relaxed));
        let occupied = hints.enumerate().filter(|&(_, hint)| hint > 0);
        let mut census: Census = occupied.map(|(slot, hint)| (slot, hint - 1)).collect();
        census.sort_unstable_by_key(|&(slot, number)| (number, slot));
        census
    }

    /// A free buffer that is no newer than the version numbered `number`.
    pub(super) fn take<T: Element>(
        &self,
        census: &Census,
        number: usize,
        prefer: Prefer,
    ) -> Option<Owned<T>> {
        let mut candidates = census.iter().filter(|&&(_, hint)| hint <= number);
        let take = |&(slot, _): &(usize, usize)| self.take_if_free(slot, number);
        match prefer {
            Prefer::Oldest => candidates.find_map(take),
            Prefer::Newest => candidates.rev().find_map(take),
        }
    }

    fn take_if_free<T: Element>(&self, slot: usize, number: usize) -> Option<Owned<T>> {
        let Buffer {
            tensor,
            contents,
            maybe_shared,
        } = self.slots[slot].take()?;
        let unique = match contents.number <= number {
            true => tensor.try_into_unique::<T>(),
            false => Err(tensor),
        };
        match unique.map(|array| array.into_raw_vec_and_offset()) {
            Ok((elements, Some(0) | None)) => {
                return Some(Owned {
                    slot,
                    elements,
                    contents,
                });
            }
            // A first version can be a slice that does not start its allocation.
            Ok(_) => self.set_hint(slot, 0),
            Err(_) if maybe_shared && number > 0 => self.set_hint(slot, 0),
            Err(tensor) => self.slots[slot].put(Buffer {
                tensor,
                contents,
                maybe_shared,
            }),
        }
        None
    }

    /// A handle on the buffer in `slot`, free or not, and what it holds.
    pub(super) fn share(&self, slot: usize) -> Option<(Tensor, Contents)> {
        self.inspect(slot, |buffer| {
            (buffer.tensor.clone(), buffer.contents.clone())
        })
    }

    fn inspect<R>(&self, slot: usize, look: impl FnOnce(&Buffer) -> R) -> Option<R> {
        let buffer = self.slots[slot].take()?;
        let seen = look(&buffer);
        self.slots[slot].put(buffer);
        Some(seen)
    }

    /// A slot for a new buffer of the version numbered `number`. Of the threads that race with one
    /// `census`, one gets it.
    pub(super) fn reserve(&self, census: &Census, number: usize) -> Option<usize> {
        let vacant = (0..SLOTS).find(|&slot| census.iter().all(|&(occupied, _)| occupied != slot));
        let (slot, hint) = vacant.map_or_else(|| (census[0].0, census[0].1 + 1), |slot| (slot, 0));
        // ORDERING: Relaxed, since a hint publishes no data.
        let relaxed = Ordering::Relaxed;
        let reserved = self.hints[slot].compare_exchange(hint, number + 1, relaxed, relaxed);
        reserved.is_ok().then_some(slot)
    }

    pub(super) fn put(&self, slot: usize, tensor: Tensor, contents: Contents) {
        self.set_hint(slot, contents.number + 1);
        self.slots[slot].put(Buffer {
            tensor,
            contents,
            maybe_shared: false,
        });
    }

    /// Gives up a slot that was reserved or taken.
    pub(super) fn vacate(&self, slot: usize) {
        self.slots[slot].take();
        self.set_hint(slot, 0);
    }

    fn set_hint(&self, slot: usize, hint: usize) {
        // ORDERING: Relaxed, since a hint publishes no data.
        self.hints[slot].swap(hint, Ordering::Relaxed);
    }

    /// Frees a buffer beyond those that are kept, once keeping it up to date has cost as much as a
    /// new one would. A collapse of `changed` rows out of `rows` calls this.
    pub(super) fn shed(&self, census: &Census, changed: usize, rows: usize) {
        if census.len() <= KEPT {
            return;
        }
        let is_free =
            |&slot: &usize| self.inspect(slot, |buffer| buffer.tensor.is_unique()) == Some(true);
        let spare = census.iter().map(|&(slot, _)| slot).filter(is_free).nth(1);
        // ORDERING: Relaxed, since the sum only decides when to free.
        let idle = self.rows_while_idle.fetch_add(changed, Ordering::Relaxed) + changed;
        match spare {
            Some(slot) if idle >= rows => match self.slots[slot].take() {
                Some(buffer) if buffer.tensor.is_unique() => self.set_hint(slot, 0),
                Some(taken_meanwhile) => self.slots[slot].put(taken_meanwhile),
                None => {}
            },
            Some(_) => {}
            // ORDERING: Relaxed, since the sum only decides when to free.
            None => drop(self.rows_while_idle.swap(0, Ordering::Relaxed)),
        }
    }
}
