//! A vector that several threads fill, each in the chunks that it claims. Claiming is lock-free.

#![allow(unsafe_code)]

use std::{mem, slice};

use super::{AtomicUsize, Ordering, RaceDetector};

pub(crate) struct Chunks<T> {
    /// Not touched while it is shared: all accesses go through `start`.
    vector: Vec<T>,
    start: *mut T,
    len: usize,
    chunk_len: usize,
    next: AtomicUsize,
    race_detectors: Box<[RaceDetector]>,
}

// SAFETY: `start` points into the vector, which is owned.
unsafe impl<T: Send> Send for Chunks<T> {}
// SAFETY: sharing gives each element to one thread, which needs only `Send`.
unsafe impl<T: Send> Sync for Chunks<T> {}

impl<T> Chunks<T> {
    pub(crate) fn new(mut vector: Vec<T>, chunk_len: usize) -> Self {
        let count = vector.len().div_ceil(chunk_len);
        Self {
            start: vector.as_mut_ptr(),
            len: vector.len(),
            vector,
            chunk_len,
            next: AtomicUsize::new(0),
            race_detectors: (0..count).map(|_| RaceDetector::new()).collect(),
        }
    }

    /// A chunk that nobody has had, and its number.
    #[allow(clippy::mut_from_ref)]
    pub(crate) fn claim(&self) -> Option<(usize, &mut [T])> {
        let count = self.race_detectors.len();
        // ORDERING: Relaxed, since atomicity alone makes the numbers distinct. The elements came with
        // the reference to `self`, and go back with the end of it.
        let relaxed = Ordering::Relaxed;
        let number = self
            .next
            .fetch_update(relaxed, relaxed, |next| (next < count).then_some(next + 1))
            .ok()?;
        self.race_detectors[number].write();
        let offset = number * self.chunk_len;
        // SAFETY: the range is in the vector, and no other call gets this number.
        let chunk = unsafe {
            slice::from_raw_parts_mut(
                self.start.add(offset),
                self.chunk_len.min(self.len - offset),
            )
        };
        Some((number, chunk))
    }

    /// The vector, after which there is nothing to claim.
    pub(crate) fn take(&mut self) -> Vec<T> {
        mem::take(&mut self.race_detectors)
            .iter()
            .for_each(RaceDetector::write);
        mem::take(&mut self.vector)
    }
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use super::*;

    #[test]
    fn each_chunk_goes_to_one_thread() {
        let mut chunks = Chunks::new(vec![0; 7], 2);
        let fill = || {
            while let Some((number, chunk)) = chunks.claim() {
                chunk.iter_mut().for_each(|element| *element += number + 1);
            }
        };
        std::thread::scope(|scope| drop([scope.spawn(fill), scope.spawn(fill)]));
        assert_eq!(chunks.take(), [1, 1, 2, 2, 3, 3, 4]);
        assert!(chunks.claim().is_none());
    }
}
