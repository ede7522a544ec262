//! Uninitialised memory that never moves, on huge pages where it is large enough.

#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr::NonNull;

pub(super) const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

pub(super) struct Chunk {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: a chunk owns its memory and never accesses it.
unsafe impl Send for Chunk {}
// SAFETY: sharing gives out only an address.
unsafe impl Sync for Chunk {}

impl Chunk {
    /// Room for `count` items of `size` bytes. The system backs a page once it is touched.
    pub(super) fn new(count: usize, size: usize) -> Option<Self> {
        let bytes = count.checked_mul(size)?.max(1);
        let huge = bytes >= HUGE_PAGE;
        let layout =
            Layout::from_size_align(bytes, if huge { HUGE_PAGE } else { CACHE_LINE }).ok()?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) })?;
        #[cfg(all(target_os = "linux", not(miri)))]
        if huge {
            // SAFETY: the range is ours and starts on a page, and this advice changes no contents.
            // A refusal only costs speed.
            unsafe { libc::madvise(start.as_ptr().cast(), bytes, libc::MADV_HUGEPAGE) };
        }
        Some(Self { start, layout })
    }

    #[inline(always)]
    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}
