//! An allocator that calls a hook, so that a test can stop a thread in the middle of an operation
//! that runs no callback.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::thread;

thread_local! {
    static HOOK: Cell<Option<fn()>> = const { Cell::new(None) };
}

/// Runs `work`, and calls `hook` whenever that allocates or frees. `hook` must not panic.
pub fn interrupting<T>(hook: fn(), work: impl FnOnce() -> T) -> T {
    struct Unhook;

    impl Drop for Unhook {
        fn drop(&mut self) {
            HOOK.set(None);
        }
    }

    let _unhook = Unhook;
    HOOK.set(Some(hook));
    work()
}

fn interrupt() {
    // Taking the hook lets it allocate. A panicking thread may hold the lock on the output.
    if let Some(hook) = HOOK.take().filter(|_| !thread::panicking()) {
        hook();
        HOOK.set(Some(hook));
    }
}

struct Interrupting;

#[global_allocator]
static ALLOCATOR: Interrupting = Interrupting;

// SAFETY: every request goes to `System` unchanged, and hooks do not unwind.
unsafe impl GlobalAlloc for Interrupting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        interrupt();
        // SAFETY: our caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        interrupt();
        // SAFETY: `memory` came from `System`, through `alloc`, with this layout.
        unsafe { System.dealloc(memory, layout) }
    }
}
