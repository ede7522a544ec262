//! A short array that never changes, in one block whose memory the epoch reclaims.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::slice;

use crate::map::key::MODEL_OR_FUZZING;
use crate::sync::{self, RaceDetector};

/// A block has room for one of these numbers of items.
const SMALL: usize = if MODEL_OR_FUZZING { 1 } else { 2 };
const MEDIUM: usize = if MODEL_OR_FUZZING { 2 } else { 8 };
pub(super) const MAX_LEN: usize = if MODEL_OR_FUZZING { 3 } else { 32 };

/// Every capacity has the same offsets, so any block can be read as one of capacity zero.
#[repr(C)]
pub(super) struct List<T, const CAPACITY: usize = 0> {
    len: usize,
    race_detector: RaceDetector,
    items: [MaybeUninit<T>; CAPACITY],
}

impl<T: Copy> List<T> {
    /// A list of the `len` items that `item` returns in turn. Only [`retire`](Self::retire) frees it.
    #[inline]
    pub(super) fn allocate(len: usize, mut item: impl FnMut(usize) -> T) -> NonNull<Self> {
        let list = match len {
            _ if len <= SMALL => Self::with_capacity::<SMALL>(len),
            _ if len <= MEDIUM => Self::with_capacity::<MEDIUM>(len),
            _ => Self::with_capacity::<MAX_LEN>(len),
        };
        // SAFETY: the block is ours alone, and has room for `len` items.
        (0..len).for_each(|index| unsafe { Self::start(list).add(index).write(item(index)) });
        list
    }

    #[inline]
    fn with_capacity<const CAPACITY: usize>(len: usize) -> NonNull<Self> {
        assert!(len <= CAPACITY, "a list is too long");
        let list = || List::<T, CAPACITY> {
            len,
            race_detector: RaceDetector::new(),
            items: [const { MaybeUninit::uninit() }; CAPACITY],
        };
        sync::allocate(list).cast()
    }

    #[inline]
    fn start(list: NonNull<Self>) -> *mut T {
        (list
            .as_ptr()
            .wrapping_byte_add(std::mem::offset_of!(Self, items)))
        .cast()
    }

    /// # Safety
    ///
    /// `list` came from [`allocate`](Self::allocate), and stays allocated for `'a`.
    #[inline]
    pub(super) unsafe fn items<'a>(list: NonNull<Self>) -> &'a [T] {
        // SAFETY: `allocate` wrote the length and that many items, and nothing changes them.
        unsafe {
            list.as_ref().race_detector.read();
            slice::from_raw_parts(Self::start(list), list.as_ref().len)
        }
    }

    /// # Safety
    ///
    /// `list` came from [`allocate`](Self::allocate), is retired once, and is out of reach of any
    /// later pin.
    #[inline]
    pub(super) unsafe fn retire(list: NonNull<Self>) {
        // SAFETY: the length gives the capacity with which the block was allocated.
        unsafe {
            match Self::items(list).len() {
                len if len <= SMALL => sync::retire(list.cast::<List<T, SMALL>>()),
                len if len <= MEDIUM => sync::retire(list.cast::<List<T, MEDIUM>>()),
                _ => sync::retire(list.cast::<List<T, MAX_LEN>>()),
            }
        }
    }
}
