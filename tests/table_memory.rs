//! What a table allocates when it has company, measured by an allocator that counts.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use peak_alloc::PeakAlloc;
use tensorhold::ndarray::Array2;
use tensorhold::{
    AveragingProxy, Combine, ConcurrentHolder, Error, Holder, Result, Round, Tensor, Writer,
};

const ROWS: usize = 1 << 16;
const WIDTH: usize = 64;
const TABLE_BYTES: usize = ROWS * WIDTH * size_of::<f32>();

static HEAP: PeakAlloc = PeakAlloc;
/// The allocations, and reallocations, that could hold a table.
static TABLES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static TABLES_FREED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to another allocator as it came.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        TABLES.fetch_add((layout.size() >= TABLE_BYTES).into(), SeqCst);
        // SAFETY: the contract is the same.
        unsafe { HEAP.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        TABLES_FREED.set(TABLES_FREED.get() + usize::from(layout.size() >= TABLE_BYTES));
        // SAFETY: the contract is the same.
        unsafe { HEAP.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The counts belong to the process, so the tests take turns.
struct Turn {
    _turn: MutexGuard<'static, ()>,
    before: usize,
}

impl Turn {
    fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let before = HEAP.current_usage();
        HEAP.reset_peak_usage();
        TABLES.store(0, SeqCst);
        Self { _turn, before }
    }

    fn peak_in_tables(&self) -> f64 {
        (HEAP.peak_usage() - self.before) as f64 / TABLE_BYTES as f64
    }

    fn now_in_tables(&self) -> f64 {
        (HEAP.current_usage() - self.before) as f64 / TABLE_BYTES as f64
    }
}

fn table() -> AveragingProxy {
    AveragingProxy::new(Array2::zeros((ROWS, WIDTH))).with_rule(Combine::Sum)
}

/// Adds 1 to 32 scattered rows.
fn train(writer: &mut Writer<'_>, step: usize) -> Result<()> {
    let rows = (32 * step..32 * (step + 1)).map(|n| n * 40_503 % ROWS);
    { rows }.try_for_each(|row| writer.writeable(row).map(|row| row[0] += 1.0))
}

/// One round, and how many tables it copied.
fn round(table: &AveragingProxy, step: usize) -> Result<usize> {
    let outcome = Round::new(1)?.run([table], |_, [writer]| train(writer, step))?;
    Ok(outcome.stats.copied_tables)
}

fn total(table: &AveragingProxy) -> f32 {
    let snapshot = table.snapshot();
    (0..ROWS).map(|row| snapshot.row(row).unwrap()[0]).sum()
}

#[test]
fn sixteen_writers_that_are_open_across_collapses_take_three_buffers() -> Result<()> {
    let (turn, table) = (Turn::take(), table());
    let mut open = VecDeque::new();
    for step in 0..2000 {
        let mut writer = table.writer(step as u64 % 16)?;
        train(&mut writer, step)?;
        open.push_back(writer);
        if let Some(oldest) = (open.len() == 16).then(|| open.pop_front()).flatten() {
            oldest.commit()?;
            table.collapse()?;
        }
    }
    assert_eq!(total(&table), (32 * (2000 - 15)) as f32);
    let (tables, peak) = (TABLES.load(SeqCst), turn.peak_in_tables());
    assert!(tables <= 3 && peak <= 3.25, "{tables} tables, peak {peak}");
    Ok(())
}

/// However they are scheduled, since they write too little for an overlay to earn a fourth.
#[test]
fn threads_that_all_collapse_allocate_at_most_three_buffers() {
    let (_turn, table) = (Turn::take(), &table());
    thread::scope(|scope| {
        for key in 0..16 {
            scope.spawn(move || {
                for step in 0..20 {
                    let mut writer = table.writer(key as u64).unwrap();
                    train(&mut writer, 20 * key + step).unwrap();
                    writer.commit().unwrap();
                    table.collapse().unwrap();
                }
            });
        }
    });
    assert_eq!(total(table), (32 * 20 * 16) as f32);
    assert!(TABLES.load(SeqCst) <= 3);
}

#[test]
fn a_reader_that_always_holds_a_snapshot_causes_no_copy_and_frees_no_table() -> Result<()> {
    let (_turn, table) = (Turn::take(), table());
    let mut copied = round(&table, 0)?;
    for steps in 0..100 {
        let held = table.snapshot();
        for step in 0..5 {
            copied += round(&table, 5 * steps + step)?;
        }
        TABLES_FREED.set(0);
        drop(held);
        assert_eq!(TABLES_FREED.get(), 0);
    }
    assert_eq!((copied, TABLES.load(SeqCst)), (1, 2));
    Ok(())
}

#[test]
fn a_reader_that_folds_each_version_one_step_late_leaves_memory_bounded() -> Result<()> {
    let (turn, table) = (Turn::take(), table());
    let mut served = table.snapshot();
    (0..2).try_for_each(|step| round(&table, step).map(drop))?;
    for step in 2..5000 {
        let previous = table.snapshot();
        round(&table, step)?;
        served = previous;
        served.view();
    }
    assert_eq!(served.view().sum(), (32 * 4999) as f32);
    assert!(turn.peak_in_tables() < 3.5, "{}", turn.peak_in_tables());
    Ok(())
}

#[test]
fn hot_rows_over_three_held_buffers_leave_memory_bounded() -> Result<()> {
    let (turn, table) = (Turn::take(), table());
    let mut held = Vec::new();
    for _ in 0..100 {
        let snapshot = table.snapshot();
        held.extend((held.len() < 3).then_some(snapshot));
        let mut writer = table.writer(0)?;
        (0..5000).try_for_each(|row| writer.writeable(row).map(|row| row[0] += 1.0))?;
        writer.commit()?;
        table.collapse()?;
    }
    assert_eq!(total(&table), 500_000.0);
    assert!(turn.peak_in_tables() < 6.5, "{}", turn.peak_in_tables());
    Ok(())
}

#[test]
fn only_the_first_long_save_copies_the_table() -> Result<()> {
    let (turn, table) = (Turn::take(), table());
    round(&table, 0)?;
    for save in 0..4 {
        let (saved, mut copied) = (table.snapshot(), 0);
        let before = saved.as_slice()[0];
        for step in 0..300 {
            copied += round(&table, step)?;
        }
        assert_eq!(saved.as_slice()[0], before);
        assert_eq!(copied, usize::from(save == 0), "save {save}");
    }
    assert_eq!(TABLES.load(SeqCst), 3);
    assert!(turn.peak_in_tables() <= 3.25);
    Ok(())
}

#[test]
fn growing_training_and_publishing_copies_the_table_as_seldom_as_a_vec() -> Result<()> {
    let (_turn, table, holder) = (Turn::take(), table(), ConcurrentHolder::new());
    let mut copied = 0;
    for step in 0..100 {
        table.grow(Array2::ones((10, WIDTH)).view())?;
        copied += round(&table, step)?;
        holder.set("table", table.snapshot().into())?;
    }
    assert_eq!(holder.get("table")?.shape(), [ROWS + 1000, WIDTH]);
    // The second buffer is made, and each is enlarged once.
    assert_eq!((copied, TABLES.load(SeqCst)), (3, 4));
    Ok(())
}

#[test]
fn growth_by_a_row_takes_a_row() -> Result<()> {
    let (turn, table) = (Turn::take(), table());
    for _ in 0..2 {
        table.grow(Array2::ones((1, WIDTH)).view())?;
    }
    assert!(turn.peak_in_tables() < 1.01);
    Ok(())
}

#[test]
fn growth_by_less_than_the_table_does_not_copy_it() -> Result<()> {
    let (_turn, table) = (Turn::take(), table());
    for _ in 0..3 {
        table.grow(Array2::ones((ROWS / 8, WIDTH)).view())?;
    }
    assert_eq!(TABLES.load(SeqCst), 1);
    Ok(())
}

#[test]
fn the_overlay_sheds_the_rows_of_an_earlier_version_that_a_reader_has_folded() -> Result<()> {
    let (turn, table) = (Turn::take(), table());
    // Each batch of rows takes a twelfth of the table in an overlay.
    let write = |batch: usize| {
        let mut writer = table.writer(0)?;
        let mut rows = 5000 * batch..5000 * (batch + 1);
        rows.try_for_each(|row| writer.writeable(row).map(|row| row[0] += 1.0))?;
        writer.commit()?;
        table.collapse().map(|_| table.snapshot())
    };
    let _all_buffers = [table.snapshot(), write(0)?, write(1)?];
    (2..5).try_for_each(|batch| write(batch).map(drop))?;
    let earlier = write(5)?;
    write(6)?;
    let _folded = Tensor::from(earlier);

    let before = turn.now_in_tables();
    write(7)?;
    assert!(turn.now_in_tables() < before - 0.1);
    assert_eq!(total(&table), 40_000.0);
    Ok(())
}

#[test]
fn buffers_that_many_held_versions_needed_are_freed_afterwards() -> Result<()> {
    let (turn, table) = (Turn::take(), table());
    let rewrite = || {
        let mut writer = table.writer(0)?;
        (0..ROWS).try_for_each(|row| writer.writeable(row).map(drop))?;
        writer.commit()?;
        table.collapse().map(|_| table.snapshot())
    };
    let held = Result::<Vec<_>>::from_iter((0..6).map(|_| rewrite()))?;
    let while_held = turn.now_in_tables();
    drop(held);
    (0..6).try_for_each(|_| rewrite().map(drop))?;
    assert!(turn.now_in_tables() < while_held - 2.9);
    Ok(())
}

#[test]
fn the_memory_limit_on_copies_is_right_to_within_two_times_at_any_width() -> Result<()> {
    const LIMIT: usize = 4 << 20;
    let _turn = Turn::take();
    for width in [1, 4, 64, 1000] {
        let table = AveragingProxy::new(Array2::<f32>::zeros((LIMIT / 4 / width, width)));
        let table = table.with_copy_memory_limit(LIMIT);
        let write = |rows| {
            let mut writer = table.writer(0)?;
            let refusal = (0..rows).find_map(|row| writer.writeable(row).err());
            writer.commit()?;
            table.collapse().map(|_| refusal)
        };
        write(1)?; // The second buffer is no copy.
        let before = HEAP.current_usage();
        HEAP.reset_peak_usage();
        let refusal = write(table.nrows())?;
        let used = HEAP.peak_usage() - before;
        assert!(matches!(refusal, Some(Error::CopyLimit { .. })));
        assert!((LIMIT / 2..=2 * LIMIT).contains(&used), "{width}: {used}");
    }
    Ok(())
}

#[test]
fn the_memory_limit_on_copies_holds_for_many_keys() -> Result<()> {
    const LIMIT: usize = 1 << 20;
    let _turn = Turn::take();
    let table = AveragingProxy::new(Array2::<f32>::zeros((5000, 1))).with_copy_memory_limit(LIMIT);
    let write = |key, rows| {
        let mut writer = table.writer(key)?;
        (0..rows).try_for_each(|row| writer.writeable(row).map(drop))?;
        writer.commit()
    };
    write(0, 1)?;
    table.collapse()?;
    let before = HEAP.current_usage();
    HEAP.reset_peak_usage();

    // Large slabs, emptied by one key after another, and then a key for each copy.
    (0..64).try_for_each(|key| write(key, 5000).and_then(|()| table.collapse().map(drop)))?;
    let refusal = (0..).find_map(|key| write(key, 1).err());
    table.collapse()?;

    let used = HEAP.peak_usage() - before;
    assert!(matches!(refusal, Some(Error::CopyLimit { .. })));
    assert!((LIMIT / 2..=2 * LIMIT).contains(&used), "{used}");
    Ok(())
}
