//! Memory as the system sees it: chunks that never move, huge pages, and pages that are given back.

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

/// Gives the system the pages under `memory`, which is about to be freed. The allocator would keep
/// those of an outgrown index, in a hole too small for the next.
pub(super) fn release_pages<T>(memory: Box<[T]>) {
    const { assert!(!std::mem::needs_drop::<T>()) };
    let mut memory = memory.into_vec();
    memory.clear();
    #[cfg(all(target_os = "linux", not(miri)))]
    {
        // SAFETY: the call has no requirement.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let memory = memory.spare_capacity_mut();
        let start = memory.as_mut_ptr().cast::<u8>();
        let skipped = start.addr().next_multiple_of(page) - start.addr();
        let bytes = size_of_val(memory).saturating_sub(skipped) / page * page;
        if bytes > 0 {
            // SAFETY: the pages lie within the vector's spare capacity, whose contents do not matter.
            unsafe { libc::madvise(start.add(skipped).cast(), bytes, libc::MADV_DONTNEED) };
        }
    }
}
