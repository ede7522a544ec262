//! What holders keep allocated, measured by an allocator that counts.

#![allow(unsafe_code)]

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use common::{scalar, while_repeating};
use tensorhold::ndarray::Array1;
use tensorhold::{
    ConcurrentHolder, DeviceLocal, Holder, Host, Replication, Result, SupplierHolder, Tensor,
};

/// The bytes in a large tensor. Nothing else here allocates exactly this many.
const LARGE: usize = 16_000_000;

/// The node memory that may be waiting for its epoch when no thread is pinned.
const SLACK: usize = 256 << 10;

/// An amount in use, and the most that it has been.
struct Gauge {
    now: AtomicUsize,
    peak: AtomicUsize,
}

impl Gauge {
    const fn new() -> Self {
        Self {
            now: AtomicUsize::new(0),
            peak: AtomicUsize::new(0),
        }
    }

    fn add(&self, amount: usize) {
        let now = self.now.fetch_add(amount, SeqCst) + amount;
        self.peak.fetch_max(now, SeqCst);
    }

    fn now(&self) -> usize {
        self.now.load(SeqCst)
    }

    /// The peak since the last call.
    fn take_peak(&self) -> usize {
        self.peak.swap(self.now(), SeqCst)
    }
}

/// The number of large tensors.
static COPIES: Gauge = Gauge::new();
/// The bytes in all other allocations.
static BYTES: Gauge = Gauge::new();

struct Counting;

impl Counting {
    /// The gauge that `layout` counts towards, by how much, and what to ask the system for.
    fn account(layout: Layout) -> (&'static Gauge, usize, Layout) {
        // An allocator maps a block this big afresh, rather than clearing a used one by hand.
        const PADDED: Layout = Layout::new::<[u64; LARGE / 2]>();
        if layout == Layout::new::<[u64; LARGE / 8]>() {
            (&COPIES, 1, PADDED)
        } else {
            (&BYTES, layout.size(), layout)
        }
    }
}

// SAFETY: every call goes to the system's allocator, with a layout that is as aligned as the
// caller's, is at least as large, and depends on the caller's alone.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the same.
        unsafe { self.alloc_zeroed(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let (gauge, amount, layout) = Self::account(layout);
        gauge.add(amount);
        // SAFETY: the caller's layout is not empty, so neither is this one.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        let (gauge, amount, layout) = Self::account(layout);
        gauge.now.fetch_sub(amount, SeqCst);
        // SAFETY: the system allocated `memory` with this layout.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The gauges belong to the process, so the tests take turns.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    collect_nodes();
    COPIES.take_peak();
    BYTES.take_peak();
    turn
}

/// Retired nodes are freed in the course of later operations, on any holder.
fn collect_nodes() {
    let holder = ConcurrentHolder::new();
    assert!((0..20_000).all(|_| holder.is_empty()));
}

/// A large tensor of zeros between two copies of `stamp`.
fn large(stamp: u64) -> Tensor {
    let mut array = Array1::zeros(LARGE / 8);
    (array[0], array[LARGE / 8 - 1]) = (stamp, stamp);
    array.into()
}

/// Keeps `tensor` while other threads run, and checks that it is whole.
fn hold(tensor: &Tensor) -> Result<()> {
    let view = tensor.view::<u64>()?;
    let stamp = view[0];
    thread::yield_now();
    assert_eq!(view[LARGE / 8 - 1], stamp);
    Ok(())
}

#[test]
fn replacing_a_large_tensor_under_eight_readers_keeps_at_most_twelve_copies() -> Result<()> {
    let _turn = take_turn();
    let holder = ConcurrentHolder::new();
    holder.set("w", large(0))?;

    let shared = &holder;
    let read = |thread: usize| {
        let mut reader = shared.reader();
        move || match thread % 3 {
            0 => hold(&shared.get("w")?),
            1 => hold(reader.get("w")?),
            _ => hold(shared.snapshot().get("w")?),
        }
    };
    let replace = |stamp| holder.set("w", large(stamp)).map(drop);
    while_repeating(8, read, || (1..=2000).try_for_each(replace))?;

    let peak = COPIES.take_peak();
    assert!((2..=12).contains(&peak), "{peak} copies were alive at once");
    assert_eq!(COPIES.now(), 1);
    drop(holder);
    assert_eq!(COPIES.now(), 0);
    Ok(())
}

#[test]
fn an_idle_handle_snapshot_or_reader_keeps_only_the_version_it_took() -> Result<()> {
    let _turn = take_turn();
    let holder = ConcurrentHolder::new();
    let replace = || (0..100).try_for_each(|stamp| holder.set("w", large(stamp)).map(drop));

    replace()?;
    let handle = holder.get("w")?;
    replace()?;
    let snapshot = holder.snapshot();
    replace()?;
    let mut reader = holder.reader();
    reader.get("w")?;
    replace()?;
    assert_eq!((COPIES.now(), COPIES.take_peak()), (4, 5));

    drop(handle);
    assert_eq!(COPIES.now(), 3);
    drop(snapshot);
    assert_eq!(COPIES.now(), 2);
    reader.get("w")?;
    assert_eq!(COPIES.now(), 1);
    Ok(())
}

#[test]
fn every_kind_of_write_frees_what_it_displaces_before_it_returns() -> Result<()> {
    let _turn = take_turn();
    let holder = ConcurrentHolder::new();
    let empty = holder.snapshot();
    let names = ["a", "b", "c", "d"];
    holder.set_all(names.map(|name| (name, large(0))))?;

    holder.set_all([("a", large(1)), ("a", large(2))])?;
    assert_eq!(COPIES.now(), 4);
    holder.set_if_absent("a", large(3))?;
    assert_eq!(COPIES.now(), 4);
    holder.update("a", |_| Ok(large(4)))?;
    assert_eq!(COPIES.now(), 4);
    holder.update_all(&names, |_| Ok(names.map(|_| large(5)).into()))?;
    assert_eq!(COPIES.now(), 4);
    holder.rename("a", "b")?;
    assert_eq!(COPIES.now(), 3);
    holder.remove("b")?;
    assert_eq!(COPIES.now(), 2);
    holder.restore(&empty)?;
    assert_eq!(COPIES.now(), 0);
    Ok(())
}

#[test]
fn a_lazy_value_is_one_source_and_one_replica_for_each_device_that_asked() -> Result<()> {
    let _turn = take_turn();
    let local = DeviceLocal::new([Host; 3], Replication::Lazy, large(0))?;
    assert_eq!(COPIES.take_peak(), 1);
    for device in [0, 2, 0, 2] {
        local.get_on(device)?;
    }
    assert_eq!((COPIES.now(), COPIES.take_peak()), (3, 3));

    local.set(large(1))?;
    assert_eq!(COPIES.now(), 1);
    local.get_on(1)?;
    drop(local);
    assert_eq!(COPIES.now(), 0);
    Ok(())
}

#[test]
fn every_tensor_replica_and_supplier_is_dropped_with_the_holder() -> Result<()> {
    let _turn = take_turn();
    for (replication, copies) in [(Replication::Lazy, 5), (Replication::Eager, 6)] {
        let holder = SupplierHolder::new(ConcurrentHolder::with_devices([Host, Host], replication));
        let captured = large(0);
        holder.set("stored", large(1))?;
        holder.set_supplier("supplied", move || Ok(captured.clone()));
        holder.set_cached_supplier("cached", || Ok(large(2)));
        for name in holder.names() {
            holder.get_on(1, &name)?;
        }

        assert_eq!(COPIES.now(), copies);
        drop(holder);
        assert_eq!(COPIES.now(), 0);
    }
    Ok(())
}

#[test]
fn node_memory_comes_back_after_removals() -> Result<()> {
    let _turn = take_turn();
    let (holder, tensor, before) = (ConcurrentHolder::new(), scalar(0), BYTES.now());
    let names = || (0..20_000).map(|n| n.to_string());
    holder.set_all(names().map(|name| (name, tensor.clone())))?;
    assert!(BYTES.now() > before + 8 * SLACK);

    for name in names().skip(10) {
        holder.remove(&name)?;
    }
    let kept = BYTES.now().saturating_sub(before);
    assert!(kept < SLACK, "{kept} bytes are kept for ten names");
    Ok(())
}

#[test]
fn node_memory_stays_bounded_over_many_sets_beside_an_idle_reader() -> Result<()> {
    let _turn = take_turn();
    let (holder, tensor) = (ConcurrentHolder::new(), scalar(0));
    let names = Vec::from_iter((0..100).map(|n| n.to_string()));
    holder.set_all(names.iter().map(|name| (name, tensor.clone())))?;
    let mut reader = holder.reader();
    reader.current();

    let before = BYTES.now();
    for name in names.iter().cycle().take(50_000) {
        holder.set(name, tensor.clone())?;
    }
    let growth = BYTES.take_peak() - before;
    assert!(growth < SLACK, "memory grew by {growth} bytes");
    Ok(())
}

#[test]
fn a_thread_that_exits_gives_back_the_blocks_that_it_kept() -> Result<()> {
    let _turn = take_turn();
    let holder = ConcurrentHolder::new();
    let before = BYTES.now();
    for _ in 0..100 {
        let sets = || (0..500).try_for_each(|step| holder.set("w", scalar(step)).map(drop));
        thread::scope(|scope| scope.spawn(sets).join().unwrap())?;
    }
    collect_nodes();
    let kept = BYTES.now().saturating_sub(before);
    assert!(
        kept < SLACK,
        "{kept} bytes are kept after the threads have gone"
    );
    Ok(())
}
