//! Allocates the large chunks that slots and indexes live in. It asks for huge pages, and gives a
//! freed chunk's pages back to the system.

#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ops::Deref;
use std::ptr::NonNull;
use std::slice;

use crate::sync::HUGE_PAGE;

pub(super) const CACHE_LINE: usize = 64;

fn layout(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(
        bytes.max(1),
        if bytes >= HUGE_PAGE {
            HUGE_PAGE
        } else {
            CACHE_LINE
        },
    )
    .ok()
}

/// Allocates `bytes` uninitialized bytes, aligned to a cache line. The system supplies each page
/// only when it is first touched.
pub(super) fn allocate(bytes: usize) -> Option<NonNull<u8>> {
    // SAFETY: the size is not zero.
    let start = NonNull::new(unsafe { alloc::alloc(layout(bytes)?) })?;
    #[cfg(all(target_os = "linux", not(miri)))]
    if bytes >= HUGE_PAGE {
        // SAFETY: the range is ours, starts on a page, and has no contents yet. Small pages that
        // the allocator has used before must go, or they would stay small. A refusal only costs
        // speed.
        unsafe {
            libc::madvise(start.as_ptr().cast(), bytes, libc::MADV_HUGEPAGE);
            release_pages(start, bytes);
        }
    }
    Some(start)
}

/// # Safety
///
/// `start` came from [`allocate`] with the same `bytes`, and nothing uses that memory any longer.
pub(super) unsafe fn free(start: NonNull<u8>, bytes: usize) {
    // SAFETY: the caller gives the memory up, and `allocate` made the same layout.
    unsafe {
        // The allocator would keep these pages, in a hole that may be too small for any later
        // chunk.
        release_pages(start, bytes);
        alloc::dealloc(start.as_ptr(), layout(bytes).expect("it was allocated"));
    }
}

/// Gives back to the system each whole page within the `bytes` bytes from `start`. It does nothing
/// for less than 64 KiB, or on a system other than Linux.
///
/// # Safety
///
/// The caller owns the range, and no longer needs its contents.
#[allow(unused_variables)]
unsafe fn release_pages(start: NonNull<u8>, bytes: usize) {
    #[cfg(all(target_os = "linux", not(miri)))]
    if bytes >= 1 << 16 {
        // SAFETY: the call has no requirement.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let skipped = start.addr().get().next_multiple_of(page) - start.addr().get();
        let bytes = bytes.saturating_sub(skipped) / page * page;
        // SAFETY: the pages lie within the caller's range.
        unsafe {
            libc::madvise(
                start.as_ptr().wrapping_add(skipped).cast(),
                bytes,
                libc::MADV_DONTNEED,
            )
        };
    }
}

/// A boxed slice in a chunk of its own. It never drops its items.
pub(in crate::embedding::versions) struct Array<T> {
    start: NonNull<T>,
    len: usize,
}

// SAFETY: an array owns its items, as a box does.
unsafe impl<T: Send> Send for Array<T> {}
// SAFETY: sharing it gives out only shared references to them.
unsafe impl<T: Sync> Sync for Array<T> {}

impl<T> Array<T> {
    pub(in crate::embedding::versions) fn new(
        len: usize,
        mut item: impl FnMut() -> T,
    ) -> Option<Self> {
        const { assert!(!std::mem::needs_drop::<T>() && align_of::<T>() <= CACHE_LINE) };
        let start = allocate(len.checked_mul(size_of::<T>())?)?.cast::<T>();
        // SAFETY: the chunk has room for `len` items, and is aligned for them.
        (0..len).for_each(|position| unsafe { start.add(position).write(item()) });
        Some(Self { start, len })
    }
}

impl<T> Deref for Array<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: `new` wrote every item.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T> Drop for Array<T> {
    fn drop(&mut self) {
        // SAFETY: `new` allocated this many bytes, and no borrow of them is left.
        unsafe { free(self.start.cast(), self.len * size_of::<T>()) };
    }
}
