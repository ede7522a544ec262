//! Tests that reach the store's `unsafe` code in few enough operations for Miri, which `checks/miri` runs them under.
//!
//! They use no rayon pool, and neither `Init::Normal` nor Adam, since `libm` has inline assembly.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use tensorhold::embedding::{
    Bags, DType, EmbeddingStore, Metric, StoreSnapshot, Table, TableConfig, Threads,
};

use crate::support::*;

/// The caller's thread alone.
struct Caller;

impl Threads for Caller {
    fn count(&self) -> usize {
        1
    }

    fn run(&self, work: &(dyn Fn() + Sync)) {
        work();
    }
}

/// The caller's thread and a new one, and how often the store has used them.
struct Two(Arc<AtomicUsize>);

impl Threads for Two {
    fn count(&self) -> usize {
        2
    }

    fn run(&self, work: &(dyn Fn() + Sync)) {
        // ORDERING: Relaxed, since only the caller's thread uses the count.
        self.0.fetch_add(1, Ordering::Relaxed);
        thread::scope(|scope| {
            scope.spawn(work);
            work();
        });
    }
}

fn store_on_one_thread(config: TableConfig) -> (EmbeddingStore, Table) {
    let (store, table) = store_with(config);
    (store.with_threads(Caller), table)
}

/// The count of each of `ids`, which every column of its row must have.
fn counts(snapshot: &StoreSnapshot, table: &Table, ids: &[u64]) -> Vec<f32> {
    let rows = snapshot.lookup(table, ids).unwrap();
    Vec::from_iter(rows.outer_iter().map(|row| {
        assert!(row.iter().all(|&value| value == row[0]), "{row}");
        row[0]
    }))
}

fn remove(store: &EmbeddingStore, table: &Table, ids: &[u64]) {
    let mut writer = store.writer(0);
    writer.remove(table, ids).unwrap();
    writer.commit().unwrap();
    store.step().unwrap();
}

#[test]
fn rows_stay_where_they_are_while_chunks_are_added_and_the_index_grows() {
    let (store, table) = store_on_one_thread(counters(3));
    // The first chunk has 64 slots.
    let ids = Vec::from_iter(0..70);
    count(&store, &table, &ids[..2]);
    let early = store.snapshot();
    count(&store, &table, &ids[2..20]);
    count(&store, &table, &ids[20..]);
    store.regain_huge_pages();
    assert_eq!(counts(&store.snapshot(), &table, &ids), [1.0; 70]);
    assert_eq!(counts(&early, &table, &[0, 1, 69]), [1.0, 1.0, 0.0]);
}

#[test]
fn slots_are_reused_for_rows_of_any_size() {
    for config in [counters(1), counters(8), counters(3).dtype(DType::BF16)] {
        let (store, table) = store_on_one_thread(config);
        let step = || {
            count(&store, &table, &[1, 2, 3]);
            store.snapshot().stats(&table).bytes
        };
        let bytes = [(); 6].map(|()| step());
        assert_eq!(bytes[3], bytes[5], "{bytes:?}");
        assert_eq!(counts(&store.snapshot(), &table, &[1, 2, 3]), [6.0; 3]);
    }
}

#[test]
fn a_tombstone_hides_a_row_only_from_later_snapshots() {
    let (store, table) = store_on_one_thread(counters(2));
    count(&store, &table, &[1, 1, 2]);
    let before = store.snapshot();
    remove(&store, &table, &[1]);
    let without = store.snapshot();
    count(&store, &table, &[1]);
    assert_eq!(counts(&before, &table, &[1, 2]), [2.0, 1.0]);
    assert_eq!(without.ids(&table).unwrap(), [2]);
    assert!(before.contains(&table, 1) && !without.contains(&table, 1));

    drop((before, without));
    remove(&store, &table, &[2]);
    count(&store, &table, &[3]);
    let last = store.snapshot();
    assert_eq!(counts(&last, &table, &[1, 2, 3]), [1.0, 0.0, 1.0]);
}

#[test]
fn old_snapshots_walk_to_their_versions_while_those_between_are_freed() {
    let (store, table) = store_on_one_thread(counters(2));
    let step = || {
        count(&store, &table, &[1, 2]);
        store.snapshot()
    };
    let mut held = Vec::from_iter((0..6).map(|_| step()));
    // The oldest has enough newer ones in its way to get shortcuts.
    for _ in 0..3 {
        held.remove(1);
        held.push(step());
        for snapshot in &held {
            assert_eq!(counts(snapshot, &table, &[1]), [snapshot.step() as f32]);
        }
    }
    let oldest = held.swap_remove(0);
    drop((held, store));
    assert_eq!(counts(&oldest, &table, &[1, 2, 3]), [1.0, 1.0, 0.0]);
}

#[test]
fn pooling_and_ranking_read_the_rows_of_their_own_step() {
    let (store, table) = store_on_one_thread(counters(2));
    count(&store, &table, &[1, 2, 2]);
    let old = store.snapshot();
    count(&store, &table, &[1, 1, 1]);
    let (bags, query) = (
        Bags::new(&[1, 2, 9], &[0]).unwrap(),
        random_rows(1, 1, 2) + 1.0,
    );
    for (snapshot, sum, best) in [(old, 3.0, 2), (store.snapshot(), 6.0, 1)] {
        let pooled = snapshot.pool_many(&[(&table, &bags); 2]).unwrap();
        assert!(pooled.iter().all(|&value| value == sum), "{pooled}");
        let top = snapshot.top_k(&table, query.view(), 1, Metric::Dot, &[]);
        assert_eq!(top.unwrap().of(0).0, [best]);
    }
}

#[test]
fn a_table_is_copied_to_another_layout_while_a_snapshot_has_the_old_one() {
    let (store, table) = store_on_one_thread(counters(3));
    count(&store, &table, &[1, 2, 2]);
    let old = store.snapshot();
    let halves = counters(3).dtype(DType::BF16);
    store.reconfigure(&table, halves).unwrap();
    count(&store, &table, &[1, 1]);
    assert_eq!(counts(&old, &table, &[1, 2]), [1.0, 2.0]);

    drop(old);
    count(&store, &table, &[3]);
    let last = store.snapshot();
    assert_eq!(counts(&last, &table, &[1, 2, 3]), [3.0, 2.0, 1.0]);
}

#[test]
fn a_reader_sees_whole_steps_while_their_slots_are_reused() {
    let (store, table) = store_on_one_thread(counters(2));
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..6 {
                let snapshot = store.snapshot();
                thread::yield_now();
                let step = snapshot.step() as f32;
                assert_eq!(counts(&snapshot, &table, &[1, 2]), [step; 2]);
            }
        });
        (0..6).for_each(|_| _ = count(&store, &table, &[1, 2]));
    });
}

#[test]
fn two_threads_share_a_step() {
    // Under Miri the store shares a call of any size.
    let ids = Vec::from_iter(0..if cfg!(miri) { 8 } else { 6000 });
    let runs = Arc::new(AtomicUsize::new(0));
    let (store, items) = store_with(counters(2));
    let store = store.with_threads(Two(runs.clone()));
    let users = store.add_table("users", counters(3)).unwrap();
    for _ in 0..3 {
        push(&store, &users, &ids, -1.0);
        count(&store, &items, &ids);
    }
    // ORDERING: Relaxed, since only this thread uses the count.
    assert!(runs.load(Ordering::Relaxed) >= 3);
    for table in [&items, &users] {
        assert_eq!(counts(&store.snapshot(), table, &ids), vec![3.0; ids.len()]);
    }
}
