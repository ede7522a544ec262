//! Allocates the map's blocks, retires them, and reclaims them once no pinned thread can see them.
//!
//! A write of one key makes and retires about five small blocks. Left to the epoch one by one, and
//! then to the allocator in bursts that overflow its own caches, they would cost more than the
//! rest of the write. So each thread hands the epoch a batch at a time, and keeps some of the
//! blocks that come back. No block passes between threads, except through the epoch.

#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::epoch::pin;
use super::user_model::with_enough_stack;

/// A sanitizer sees a late access only if the block really is freed, and soon.
const SANITIZED: bool = cfg!(any(fuzzing, crossbeam_sanitize));

const BATCH: usize = if SANITIZED || cfg!(miri) { 2 } else { 128 };
/// The most that one thread keeps for reuse.
const FREE_LIST_BYTES: usize = if SANITIZED { 0 } else { 160 << 10 };

/// Sizes are rounded up to a multiple of this, so that types can share blocks.
const STEP: usize = 16;
const CLASSES: usize = 16;

/// The epoch has stalled once a thread has retired this many batches, and nobody has reclaimed one.
const STALLED_BATCHES: usize = 3;

/// Counts the batches that all threads have reclaimed.
static RECLAIMED: AtomicUsize = AtomicUsize::new(0);

struct Block {
    memory: NonNull<u8>,
    layout: Layout,
}

/// A free block starts with the address of the next one in its class.
type Link = Option<NonNull<u8>>;

struct Local {
    retired: Cell<Vec<Block>>,
    free: [Cell<Link>; CLASSES],
    free_bytes: Cell<usize>,
    /// [`RECLAIMED`] as this thread last saw it, and the batches that it has retired since it changed.
    progress: Cell<(usize, usize)>,
    should_yield: Cell<bool>,
}

thread_local! {
    static LOCAL: Local = const {
        Local {
            retired: Cell::new(Vec::new()),
            free: [const { Cell::new(None) }; CLASSES],
            free_bytes: Cell::new(0),
            progress: Cell::new((0, 0)),
            should_yield: Cell::new(false),
        }
    };
}

const fn layout_of(size: usize, align: usize) -> Layout {
    let align = if align < align_of::<Link>() {
        align_of::<Link>()
    } else {
        align
    };
    match Layout::from_size_align(size.next_multiple_of(STEP), align) {
        Ok(layout) if size > 0 => layout,
        _ => panic!("a block has a size"),
    }
}

/// Puts what `make` returns in memory that only [`retire`] frees.
#[inline]
pub(crate) fn allocate<T>(make: impl FnOnce() -> T) -> NonNull<T> {
    let layout = const { layout_of(size_of::<T>(), align_of::<T>()) };
    let reused = LOCAL.try_with(|local| local.take(layout)).ok().flatten();
    // SAFETY: the layout's size is not zero.
    let memory = reused.or_else(|| NonNull::new(unsafe { alloc::alloc(layout) }));
    let memory = memory
        .unwrap_or_else(|| alloc::handle_alloc_error(layout))
        .cast();
    // SAFETY: the memory is ours, and the layout has room for a `T`.
    unsafe { memory.write(make()) };
    memory
}

/// Frees `memory`, without dropping what is in it, after every current pin has ended.
///
/// # Safety
///
/// `memory` came from [`allocate`], is retired once, and is out of reach of any later pin.
#[inline]
pub(crate) unsafe fn retire<T>(memory: NonNull<T>) {
    let layout = const { layout_of(size_of::<T>(), align_of::<T>()) };
    let block = || Block {
        memory: memory.cast(),
        layout,
    };
    let batched = LOCAL.try_with(|local| {
        let mut retired = local.retired.take();
        retired.push(block());
        if retired.len() >= BATCH {
            defer(std::mem::replace(&mut retired, Vec::with_capacity(BATCH)));
            local.note_progress();
        }
        local.retired.set(retired);
    });
    if batched.is_err() {
        defer(vec![block()]); // The thread is exiting.
    }
}

/// Offers the core to other threads, once for each batch that this one has retired into a stalled
/// epoch. Writers call it unpinned, and it waits for nothing.
///
/// With more threads than cores, one is nearly always descheduled while pinned. Until its next turn
/// every block comes fresh from the allocator, and goes back to it from another thread.
#[inline]
pub(crate) fn yield_if_stalled() {
    if LOCAL.try_with(|local| local.should_yield.take()) == Ok(true) {
        std::thread::yield_now();
    }
}

#[inline(never)]
fn defer(batch: Vec<Block>) {
    let pin = pin();
    // SAFETY: a `Block` is made only of memory that no later pin can reach. Reclaiming it runs no
    // code of its former contents, so any thread may do that at any later time.
    with_enough_stack(|| unsafe { pin.defer_unchecked(move || reclaim(batch)) });
    with_enough_stack(|| pin.flush());
}

/// Reuses or frees blocks that nobody can see any more.
fn reclaim(mut batch: Vec<Block>) {
    // ORDERING: Relaxed, since the count only decides when to yield.
    RECLAIMED.fetch_add(1, Ordering::Relaxed);
    let _ = LOCAL.try_with(|local| batch.retain(|block| !local.keep(block)));
    for Block { memory, layout } in batch {
        // SAFETY: the block was allocated with this layout, and is ours alone.
        unsafe { alloc::dealloc(memory.as_ptr(), layout) };
    }
}

impl Local {
    fn note_progress(&self) {
        // ORDERING: Relaxed, since the count only decides when to yield.
        let (reclaimed, (seen, batches)) = (RECLAIMED.load(Ordering::Relaxed), self.progress.get());
        let batches = if reclaimed == seen { batches + 1 } else { 0 };
        self.progress.set((reclaimed, batches));
        self.should_yield.set(batches >= STALLED_BATCHES);
    }

    /// The list for blocks of exactly this layout, if there is one.
    #[inline]
    fn list(&self, layout: Layout) -> Option<&Cell<Link>> {
        let plain = layout.align() == align_of::<Link>();
        self.free.get(layout.size() / STEP - 1).filter(|_| plain)
    }

    #[inline]
    fn take(&self, layout: Layout) -> Link {
        let list = self.list(layout)?;
        let first = list.get()?;
        // SAFETY: `keep` wrote a link there, and nobody else has the block.
        list.set(unsafe { first.cast::<Link>().read() });
        self.free_bytes.update(|bytes| bytes - layout.size());
        Some(first)
    }

    /// Takes over a reclaimed block, unless the free lists are full.
    #[inline]
    fn keep(&self, &Block { memory, layout }: &Block) -> bool {
        let bytes = self.free_bytes.get() + layout.size();
        let Some(list) = self
            .list(layout)
            .filter(|_| FREE_LIST_BYTES.checked_sub(bytes).is_some())
        else {
            return false;
        };
        // SAFETY: nobody else can see the block, and its layout has room for a link.
        unsafe { memory.cast::<Link>().write(list.replace(Some(memory))) };
        self.free_bytes.set(bytes);
        true
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        for class in 1..=CLASSES {
            let layout = layout_of(class * STEP, 1);
            while let Some(memory) = self.take(layout) {
                // SAFETY: a free block is ours alone, and has its list's layout.
                unsafe { alloc::dealloc(memory.as_ptr(), layout) };
            }
        }
        let retired = self.retired.take();
        if !retired.is_empty() {
            defer(retired);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::thread;

    use super::*;

    /// Makes and retires many blocks of one size, and returns their addresses.
    fn churn() -> impl Iterator<Item = usize> {
        (0..20 * BATCH).map(|value| {
            let block = allocate(|| [value; 5]);
            // SAFETY: the block is ours alone.
            unsafe { retire(block) };
            block.addr().get()
        })
    }

    #[test]
    fn a_block_is_not_reused_while_a_pin_could_see_it() {
        let _pin = pin();
        let addresses = thread::spawn(|| Vec::from_iter(churn())).join().unwrap();
        assert_eq!(HashSet::<_>::from_iter(&addresses).len(), addresses.len());
    }

    #[test]
    #[cfg(not(any(fuzzing, crossbeam_sanitize)))]
    fn retired_blocks_come_back_once_no_pin_is_left() {
        let busy = || {
            // Other tests pin now and then, so this may take any number of rounds.
            while LOCAL.with(|local| local.free[2].get()).is_none() {
                churn().for_each(drop);
            }
            let idle = LOCAL.with(|local| local.free[2].get()).unwrap();
            assert_eq!(churn().next(), Some(idle.addr().get()));
        };
        thread::spawn(busy).join().unwrap();
    }

    #[test]
    fn a_thread_keeps_only_blocks_that_it_has_a_list_and_room_for() {
        let fresh = |layout| {
            // SAFETY: no size here is zero.
            let memory = NonNull::new(unsafe { alloc::alloc(layout) }).unwrap();
            Block { memory, layout }
        };
        let [small, large, aligned] =
            [(40, 8), (257, 8), (64, 64)].map(|(size, align)| layout_of(size, align));
        let check = move || {
            reclaim([large, aligned].map(fresh).into());
            assert_eq!(LOCAL.with(|local| local.free_bytes.get()), 0);
            reclaim((0..=FREE_LIST_BYTES / 48).map(|_| fresh(small)).collect());
            assert_eq!(
                LOCAL.with(|local| local.free_bytes.get()),
                FREE_LIST_BYTES / 48 * 48
            );

            let next = LOCAL.with(|local| local.free[2].get());
            let block = allocate(|| [7_u8; 33]);
            let idle = LOCAL.with(|local| local.free_bytes.get());
            assert!(
                SANITIZED || (next, idle + 48) == (Some(block.cast()), FREE_LIST_BYTES / 48 * 48)
            );
            reclaim(vec![Block {
                memory: block.cast(),
                layout: small,
            }]);
        };
        thread::spawn(check).join().unwrap();
    }
}
