//! The store under an allocator that refuses one large request, for each such request in turn.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr;

use tensorhold::embedding::{EmbeddingStore, Init, Optimizer, StoreSnapshot, Table, TableConfig};
use tensorhold::ndarray::Array2;
use tensorhold::{Error, Result};

/// Requests of a fixed size are below this, and end the process when they fail, as anywhere in Rust.
const LARGE: usize = 8192;

thread_local! {
    /// How many large requests this thread has before the one that is refused.
    static BEFORE_REFUSAL: Cell<isize> = const { Cell::new(-1) };
}

struct Refusing;

// SAFETY: a call is refused, or goes to the system's allocator as it came.
unsafe impl GlobalAlloc for Refusing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() >= LARGE && BEFORE_REFUSAL.replace(BEFORE_REFUSAL.get() - 1) == 0 {
            return ptr::null_mut();
        }
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Refusing = Refusing;

/// Ids of one shard, by the manual's formula, so that few of them make its lists large.
fn ids(count: usize) -> Vec<u64> {
    let shard = |id: u64| {
        let bits = (id ^ id >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb) >> 58
    };
    (0..).filter(|&id| shard(id) == 0).take(count).collect()
}

/// Tries `call` again if it was refused for memory.
fn retry<T>(refusals: &mut usize, mut call: impl FnMut() -> Result<T>) -> T {
    call().unwrap_or_else(|error| {
        assert!(matches!(error, Error::Exhausted { .. }), "{error}");
        *refusals += 1;
        call().unwrap()
    })
}

/// Every step's snapshot, and the number of refusals.
fn train(ids: &[u64], refused: isize) -> (Vec<StoreSnapshot>, Table, usize) {
    let store = EmbeddingStore::new(1);
    let config = TableConfig::new(4)
        .init(Init::Zeros)
        .optimizer(Optimizer::adam(0.1));
    let table = store
        .add_table("items", config.admit_after(2).max_rows(64 * 900))
        .unwrap();
    let (gradients, mut snapshots, mut refusals) = (Array2::ones((800, 4)), Vec::new(), 0);

    BEFORE_REFUSAL.set(refused);
    for (step, start) in [0, 0, 400, 400, 800, 0, 800].into_iter().enumerate() {
        let (mut writer, ids) = (store.writer(0), &ids[start..start + 800]);
        retry(&mut refusals, || writer.lookup(&table, ids));
        retry(&mut refusals, || writer.push(&table, ids, gradients.view()));
        writer.commit().unwrap();
        retry(&mut refusals, || store.step());
        snapshots.push(store.snapshot());
        if step == 4 {
            snapshots.remove(2);
        }
    }
    BEFORE_REFUSAL.set(-1);
    (snapshots, table, refusals)
}

#[test]
fn a_call_that_runs_out_of_memory_changes_nothing() {
    let ids = ids(1600);
    let outcome = |refused| {
        let (snapshots, table, refusals) = train(&ids, refused);
        let contents = |snapshot: &StoreSnapshot| {
            (
                snapshot.step(),
                snapshot.stats(&table).waiting,
                snapshot.export(&table).unwrap(),
            )
        };
        (Vec::from_iter(snapshots.iter().map(contents)), refusals)
    };
    let (expected, _) = outcome(-1);
    let outcomes = (0..).map(outcome).take_while(|(_, refusals)| *refusals > 0);
    let refused = outcomes
        .inspect(|(contents, _)| assert_eq!(*contents, expected))
        .count();
    assert!(refused > 50, "only {refused} requests were refused");
}
