//! Advice to the system about large blocks of memory.

#![allow(unsafe_code)]

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Asks for huge pages under the spare capacity of `list`. Faults on small pages would take most of the time of filling it.
#[allow(unused_variables, clippy::ptr_arg)]
pub(crate) fn ask_for_huge_pages<T>(list: &mut Vec<T>) {
    #[cfg(all(target_os = "linux", not(miri)))]
    {
        let spare = list.spare_capacity_mut();
        let (bytes, start) = (size_of_val(spare), spare.as_mut_ptr().cast::<u8>());
        if bytes >= 2 * HUGE_PAGE {
            let skipped = start.addr().next_multiple_of(HUGE_PAGE) - start.addr();
            // SAFETY: the range starts on a page of the list's own, and this advice changes no contents.
            unsafe {
                libc::madvise(
                    start.wrapping_add(skipped).cast(),
                    bytes - skipped,
                    libc::MADV_HUGEPAGE,
                )
            };
        }
    }
}

/// Has the allocator give the system the memory that it keeps free. Glibc's would keep tens of megabytes of a large step's lists.
pub(crate) fn return_free_memory() {
    #[cfg(all(
        target_os = "linux",
        target_env = "gnu",
        not(miri),
        not(fuzzing),
        not(tensorhold_model)
    ))]
    // SAFETY: the call has no requirement.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Asks the system to put so many `bytes` from `start` on huge pages now. Linux can from version 6.1 on.
#[allow(unused_variables)]
pub(crate) fn collapse_into_huge_pages(start: *const u8, bytes: usize) {
    #[cfg(all(target_os = "linux", not(miri)))]
    if bytes >= HUGE_PAGE && start.addr().is_multiple_of(HUGE_PAGE) {
        const MADV_COLLAPSE: libc::c_int = 25;
        // SAFETY: this advice changes no contents, whatever the range is.
        unsafe { libc::madvise(start.cast_mut().cast(), bytes, MADV_COLLAPSE) };
    }
}
