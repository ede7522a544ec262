//! Tests that a call's work depends on its ids, and not on the store's size or history. They count
//! loop iterations, and never measure time.

use ndarray::Array2;

use super::versions::work::DONE;
use super::{EmbeddingStore, StoreSnapshot, Table, TableConfig};

const IDS: [u64; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

fn work_of<R>(call: impl FnOnce() -> R) -> usize {
    let before = DONE.get();
    call();
    DONE.get() - before
}

fn train(store: &EmbeddingStore, table: &Table) {
    let (mut writer, gradients) = (store.writer(0), Array2::ones((IDS.len(), table.dim())));
    writer.push(table, &IDS, gradients.view()).unwrap();
    writer.commit().unwrap();
    store.step().unwrap();
}

#[test]
fn a_step_does_no_work_for_untouched_tables() {
    let work_beside = |others: usize| {
        let store = EmbeddingStore::new(1);
        let config = TableConfig::new(2).max_rows(100).evict_idle(10_000);
        let add = |number: usize| {
            store
                .add_table(&number.to_string(), config.clone())
                .unwrap()
        };
        let tables = Vec::from_iter((0..=others).map(add));
        tables.iter().for_each(|table| train(&store, table));
        // Every table keeps versions for this snapshot.
        let _held = store.snapshot();
        tables.iter().rev().for_each(|table| train(&store, table));
        train(&store, &tables[0]);
        work_of(|| (0..3).for_each(|_| train(&store, &tables[0])))
    };
    let alone = work_beside(0);
    assert!(alone > 0);
    assert_eq!(work_beside(259), alone);
}

#[test]
fn an_old_snapshot_behind_a_rolling_window_makes_no_long_walks() {
    let store = EmbeddingStore::new(1);
    let table = store.add_table("items", TableConfig::new(2)).unwrap();
    train(&store, &table);
    let read = |snapshot: &StoreSnapshot| snapshot.lookup(&table, &IDS).unwrap();
    let (old, mut window) = (store.snapshot(), vec![None; 100]);
    let rows = read(&old);
    for step in 0..300 {
        let work = work_of(|| train(&store, &table));
        assert!(work <= 2 * IDS.len(), "{work} in step {step}");
        window[step % 100] = Some(store.snapshot());
    }
    let work = work_of(|| assert_eq!(read(&old), rows));
    assert!((1..=3 * IDS.len()).contains(&work), "{work}");
    assert_eq!(work_of(|| read(&store.snapshot())), 0);
}
