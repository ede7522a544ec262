//! Advice to the system about large blocks of memory.

#![allow(unsafe_code)]

/// Asks for huge pages under the spare capacity of `list`. Faults on small pages would take most of the time of filling it.
#[allow(unused_variables, clippy::ptr_arg)]
pub(crate) fn ask_for_huge_pages<T>(list: &mut Vec<T>) {
    #[cfg(all(target_os = "linux", not(miri)))]
    {
        const HUGE_PAGE: usize = 2 << 20;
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
