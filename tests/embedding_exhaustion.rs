//! The store under an allocator that refuses large requests, from each such request in turn.

#![allow(unsafe_code)]

#[path = "common/channels.rs"]
mod channels;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, thread};

use tensorhold::embedding::{
    EmbeddingStore, Init, Optimizer, StoreSnapshot, Table, TableConfig, Threads, Transport,
};
use tensorhold::ndarray::{Array2, s};
use tensorhold::{Error, Result};

/// Requests of a fixed size are below this, and end the process when they fail, as anywhere in Rust.
const LARGE: usize = 8192;

thread_local! {
    /// How many large requests this thread has before all are refused. Negative for no limit.
    static BEFORE_REFUSAL: Cell<isize> = const { Cell::new(-1) };
    /// The bytes that this thread has asked for.
    static REQUESTED: Cell<usize> = const { Cell::new(0) };
    /// The bytes that this thread has freed.
    static FREED: Cell<usize> = const { Cell::new(0) };
}

struct Refusing;

// SAFETY: a call is refused, or goes to the system's allocator as it came.
unsafe impl GlobalAlloc for Refusing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        REQUESTED.set(REQUESTED.get() + layout.size());
        if layout.size() >= LARGE {
            match BEFORE_REFUSAL.get() {
                0 => return ptr::null_mut(),
                left => BEFORE_REFUSAL.set(left - 1),
            }
        }
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        FREED.set(FREED.get() + layout.size());
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Refusing = Refusing;

/// If `call` is refused for memory, tries it again without any, and then with enough.
fn retry<T>(refusals: &mut usize, mut call: impl FnMut() -> Result<T>) -> T {
    call().unwrap_or_else(|error| {
        assert!(matches!(error, Error::Exhausted { .. }), "{error}");
        *refusals += 1;
        call().unwrap_or_else(|_| {
            BEFORE_REFUSAL.set(-1);
            call().unwrap()
        })
    })
}

/// Every step's snapshot, and the number of refusals.
fn train(ids: &[u64], refused: isize) -> (Vec<StoreSnapshot>, Table, usize) {
    let store = EmbeddingStore::new(1);
    let config = TableConfig::new(4)
        .init(Init::Zeros)
        .optimizer(Optimizer::adam(0.1));
    let table = store
        .add_table("items", config.admit_after(2).max_rows(1240))
        .unwrap();
    let (gradients, mut snapshots, mut refusals) = (Array2::ones((1100, 4)), Vec::new(), 0);

    BEFORE_REFUSAL.set(refused);
    for (step, start) in [0, 0, 550, 550, 1100, 0, 1100].into_iter().enumerate() {
        let (mut writer, ids) = (store.writer(0), &ids[start..start + 1100]);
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
    let ids = Vec::from_iter(0..2200);
    let outcome = |refused| {
        // A thread keeps the memory that it has worked in, so only a new one asks for that again.
        let trained = thread::scope(|scope| scope.spawn(|| train(&ids, refused)).join());
        let (snapshots, table, refusals) = trained.unwrap();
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

#[test]
fn undoing_a_large_step_may_run_out_of_memory_too() {
    let (store, ids) = (EmbeddingStore::new(1), Vec::from_iter(0..4000));
    let config = TableConfig::new(1).optimizer(Optimizer::sgd(2.0));
    let (table, mut writer) = (store.add_table("items", config).unwrap(), store.writer(0));
    // The step links the assigned rows, and then overflows. Its gradients leave as many slots free, so the list of
    // those has to grow to take the rows back.
    let (ones, huge) = (
        Array2::ones((ids.len(), 1)),
        Array2::from_elem((ids.len(), 1), f32::MAX),
    );
    writer.assign(&table, &ids, ones.view()).unwrap();
    writer.push(&table, &ids, huge.view()).unwrap();
    writer.commit().unwrap();
    store.step().unwrap_err();
    store.discard_pending();

    BEFORE_REFUSAL.set(0);
    let refused = store.step();
    BEFORE_REFUSAL.set(-1);
    assert!(matches!(refused, Err(Error::Exhausted { .. })));
    assert_eq!(store.step().unwrap().step, 1);
    assert_eq!(store.snapshot().ids(&table).unwrap(), [0_u64; 0]);
}

#[test]
fn versions_that_a_refused_step_began_to_keep_come_back() {
    let (ids, rows) = (Vec::from_iter(0..4000), Array2::ones((4000, 1)));
    for refused in 0.. {
        let store = EmbeddingStore::new(1);
        let table = store.add_table("items", TableConfig::new(1)).unwrap();
        let assign = || {
            let mut writer = store.writer(0);
            writer.assign(&table, &ids, rows.view()).unwrap();
            writer.commit().and_then(|()| store.step()).unwrap();
            store.snapshot()
        };
        let held = assign();
        assign();
        // This step files the replaced rows under the held snapshot. No later one has a commit for the table.
        let mut refusals = 0;
        BEFORE_REFUSAL.set(refused);
        retry(&mut refusals, || store.step());
        BEFORE_REFUSAL.set(-1);
        assert_eq!(store.snapshot().stats(&table).retained, ids.len());
        drop(held);
        store.step().unwrap();
        assert_eq!(store.snapshot().stats(&table).retained, 0);
        if refusals == 0 {
            return assert!(refused > 0);
        }
    }
}

#[test]
fn a_steady_step_allocates_no_more_for_a_larger_batch() {
    let requested = |batch: usize| {
        let store = EmbeddingStore::new(1);
        let table = store.add_table("items", TableConfig::new(8)).unwrap();
        let ids = Vec::from_iter((0..batch as u64).map(|n| n * n % 1009));
        let mut rows = Array2::zeros((batch, 8));
        let step = |_| {
            let (before, mut writer) = (REQUESTED.get(), store.writer(0));
            writer.lookup_into(&table, &ids, rows.view_mut()).unwrap();
            writer.push(&table, &ids, rows.view()).unwrap();
            writer.commit().and_then(|()| store.step()).unwrap();
            REQUESTED.get() - before
        };
        Vec::from_iter((0..10).map(step)).split_off(5)
    };
    assert_eq!(requested(4000), requested(10));
}

/// Keeps a store's work, and so its allocations, on the calling thread.
struct Caller;

impl Threads for Caller {
    fn count(&self) -> usize {
        1
    }

    fn run(&self, work: &(dyn Fn() + Sync)) {
        work();
    }
}

#[test]
fn a_table_reports_the_bytes_that_dropping_it_frees() -> Result<()> {
    let store = EmbeddingStore::new(1).with_threads(Caller);
    // Slots that were never used are not reported. These numbers of rows, and of removals, fill
    // whole chunks and so leave none.
    let (ids, removed) = (Vec::from_iter(0..8192 - 64), 4096 - 64);
    let table = store.add_table("items", TableConfig::new(2).max_rows(ids.len() - 1))?;
    let (first, rest) = ids.split_at(4000);
    for ids in [first].into_iter().chain(rest.chunks(8)) {
        let mut writer = store.writer(0);
        writer.assign(&table, ids, Array2::ones((ids.len(), 2)).view())?;
        writer.commit().and_then(|()| store.step())?;
    }
    let (mut writer, held) = (store.writer(0), store.snapshot());
    writer.remove(&table, &rest[..removed])?;
    writer.commit().and_then(|()| store.step())?;
    store.step()?;
    let reported = store.snapshot().stats(&table).bytes;
    drop(held);

    let in_use = || REQUESTED.get().wrapping_sub(FREED.get());
    let before = in_use();
    store.drop_table(&table)?;
    store.step()?;
    let freed = before.wrapping_sub(in_use());
    // A table also has some parts of a fixed size.
    assert!(
        (reported..reported + 4096).contains(&freed),
        "{reported} reported, {freed} freed"
    );
    Ok(())
}

/// Rank 1's rows after a fetch, a read and a step of two ranks, and the number of its calls that were refused.
fn train_across(ids: &[u64], refused: isize) -> ((Vec<u64>, Array2<f32>), usize) {
    let train = |transport: &mut channels::Channels| {
        let (store, rank) = (
            EmbeddingStore::sharded(1, transport).unwrap(),
            transport.rank(),
        );
        let table = store
            .add_table("items", TableConfig::new(4).admit_after(2))
            .unwrap();
        let (rows, mut refusals) = (Array2::ones((ids.len(), 4)), 0);
        let mut writer = store.writer(rank as u64);
        writer
            .assign(&table, &ids[1500..], rows.slice(s![1500.., ..]))
            .unwrap();
        writer.remove(&table, &ids[..1500]).unwrap();
        writer.push(&table, ids, rows.view()).unwrap();
        writer.commit().unwrap();

        // Both ranks get the error of a collective call, so both make it again.
        let mut again = |call: &mut dyn FnMut() -> Result<()>| {
            if let Err(error) = call() {
                assert!(error.to_string().contains("memory"), "{error}");
                refusals += 1;
                BEFORE_REFUSAL.set(-1);
                call().unwrap();
            }
        };
        BEFORE_REFUSAL.set(if rank == 1 { refused } else { -1 });
        again(&mut || store.step_across(transport, None).map(drop));
        again(&mut || store.fetch_across(transport, [(&table, ids)]).map(drop));
        again(&mut || store.snapshot().lookup(&table, ids).map(drop));
        BEFORE_REFUSAL.set(-1);
        let read = store.snapshot().lookup(&table, ids).unwrap();
        ((store.snapshot().ids(&table).unwrap(), read), refusals)
    };
    // With one thread in its pool, all of a rank's work is on the thread whose requests are refused.
    let pool = || {
        rayon::ThreadPoolBuilder::new()
            .num_threads(1)
            .build()
            .unwrap()
    };
    channels::on_ranks(2, |transport| pool().install(|| train(transport))).remove(1)
}

#[test]
fn a_rank_that_runs_out_of_memory_fails_the_call_on_all_and_changes_nothing() {
    let ids = Vec::from_iter(0..4000);
    let (expected, _) = train_across(&ids, -1);
    let outcomes = (0..).map(|refused| train_across(&ids, refused));
    let refused = (outcomes.take_while(|(_, refusals)| *refusals > 0))
        .inspect(|(contents, _)| assert!(*contents == expected))
        .count();
    assert!(refused > 20, "only {refused} requests were refused");
}

/// No other test here uses rayon's global pool.
#[test]
fn a_step_that_cannot_start_threads_leaves_the_store_usable() {
    let no_threads = rayon::ThreadPoolBuilder::new()
        .spawn_handler(|_| Err(std::io::ErrorKind::WouldBlock.into()));
    no_threads.build_global().unwrap_err();
    let store = EmbeddingStore::new(1);
    let (table, mut writer) = (
        store.add_table("items", TableConfig::new(4096)).unwrap(),
        store.writer(0),
    );
    writer
        .push(&table, &[1; 200], Array2::ones((200, 4096)).view())
        .unwrap();
    writer.commit().unwrap();
    catch_unwind(AssertUnwindSafe(|| store.step())).unwrap_err();

    let pool = rayon::ThreadPoolBuilder::new().build().unwrap();
    assert_eq!(pool.install(|| store.step()).unwrap().admitted, 1);
}
