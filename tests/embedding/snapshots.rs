//! What a snapshot sees, and what it keeps.

use tensorhold::embedding::{EmbeddingStore, StoreSnapshot, StoreWriter, Table};
use tensorhold::ndarray::Array2;
use tensorhold::{ConcurrentHolder, Holder};

use crate::common::{number, scalar};
use crate::support::*;

const _: fn() = || {
    fn shared<T: Send + Sync + 'static>() {}
    shared::<(EmbeddingStore, StoreSnapshot, StoreWriter, Table)>();
};

#[test]
fn a_parked_snapshot_keeps_one_version_of_each_row_and_gives_them_back() {
    let (store, table) = store_with(counters(2));
    let ids = Vec::from_iter(0..20_000);
    let retained = || store.snapshot().stats(&table).retained;
    count(&store, &table, &ids);
    let parked = store.snapshot();
    for _ in 0..5 {
        count(&store, &table, &ids);
    }
    store.step().unwrap();
    assert_eq!(retained(), ids.len());
    assert_eq!(
        parked.lookup(&table, &ids).unwrap(),
        Array2::<f32>::ones((ids.len(), 2))
    );

    drop(parked);
    let left = [(); 4].map(|()| store.step().map(|_| retained()).unwrap());
    assert!(
        left[0] > 0 && left[3] == 0,
        "a share in each step: {left:?}"
    );
}

#[test]
fn versions_that_pass_from_a_brief_snapshot_to_a_longer_one_do_not_pile_up() {
    let (store, table) = store_with(counters(1));
    let (rows, mut random) = (200_000, fastrand::Rng::with_seed(1));
    count(&store, &table, &Vec::from_iter(0..rows));
    let mut held = [store.snapshot(), store.snapshot()];
    for step in 0..60 {
        let before = store.snapshot();
        count(
            &store,
            &table,
            &Vec::from_iter((0..40_000).map(|_| random.u64(..rows))),
        );
        held[0] = before;
        if step % 10 == 0 {
            held[1] = store.snapshot();
        }
        let retained = store.snapshot().stats(&table).retained;
        assert!(retained < 330_000, "{retained} at step {step}");
    }
}

#[test]
fn many_snapshots_each_keep_their_step_in_whatever_order_they_end() {
    let (store, table) = store_with(counters(1));
    let (mut random, mut held) = (fastrand::Rng::with_seed(1), Vec::new());
    for _ in 0..200 {
        let mut writer = store.writer(0);
        writer
            .remove(&table, &Vec::from_iter((0..20).map(|_| random.u64(..300))))
            .unwrap();
        writer.commit().unwrap();
        count(
            &store,
            &table,
            &Vec::from_iter((0..50).map(|_| random.u64(..300))),
        );
        let snapshot = store.snapshot();
        held.push((snapshot.export(&table).unwrap(), snapshot));
        while held.len() > random.usize(..30) + 10 {
            let (rows, snapshot) = held.swap_remove(random.usize(..held.len()));
            assert_eq!(snapshot.export(&table).unwrap(), rows);
        }
    }
    drop(held);
    (0..2).for_each(|_| _ = store.step().unwrap());
    assert_eq!(store.snapshot().stats(&table).retained, 0);
}

#[test]
fn a_snapshot_and_a_writer_outlive_the_store() {
    let (store, table) = store_with(counters(1));
    count(&store, &table, &[1]);
    let (snapshot, mut writer) = (store.snapshot(), store.writer(0));
    count(&store, &table, &[1]);
    drop((store, table));
    let table = snapshot.tables().next().unwrap();
    let rows = snapshot.lookup(table, &[1]).unwrap();
    assert_eq!(
        (snapshot.step(), table.name(), rows[[0, 0]]),
        (1, "items", 1.0)
    );
    writer.push(table, &[1], rows.view()).unwrap();
    writer.commit().unwrap();
}

#[test]
fn dense_weights_come_with_their_step_and_stay_until_replaced() {
    let ((store, table), holder) = (store_with(counters(1)), ConcurrentHolder::new());
    let dense = |snapshot: &StoreSnapshot| {
        snapshot
            .dense()
            .map(|dense| number(dense.get("w").unwrap()))
    };
    let step_with = |value| {
        holder.set("w", scalar(value)).unwrap();
        store.step_with(holder.snapshot())
    };
    let before = store.snapshot();
    step_with(1).unwrap();
    store.step().unwrap();
    let kept = store.snapshot();
    push(&store, &table, &[1, 1], f32::MAX);
    step_with(2).unwrap_err();
    let after_failure = store.snapshot();
    store.discard_pending();
    step_with(3).unwrap();
    let seen = [before, kept, after_failure, store.snapshot()]
        .each_ref()
        .map(dense);
    assert_eq!(seen, [None, Some(1), Some(1), Some(3)]);
}

#[test]
fn a_long_list_of_commits_is_dropped_without_recursion() {
    let (store, table) = store_with(counters(1));
    (0..30_000).for_each(|_| push(&store, &table, &[1], 1.0));
    let small_stack = std::thread::Builder::new().stack_size(100_000);
    let discarding = small_stack.spawn(move || (store.discard_pending(), store).1);
    assert_eq!(
        discarding.unwrap().join().unwrap().step().unwrap().commits,
        0
    );
}

#[test]
fn a_snapshot_knows_which_ids_it_has_and_what_they_take() {
    let (store, table) = store_with(counters(64));
    count(&store, &table, &Vec::from_iter(0..10_000));
    let snapshot = store.snapshot();
    count(&store, &table, &[10_000]);
    let found = [9_999, 10_000, 10_001].map(|id| snapshot.contains(&table, id));
    assert_eq!(found, [true, false, false]);
    let for_a_row = snapshot.stats(&table).bytes / 10_000;
    assert!((256 + 24..512).contains(&for_a_row), "{for_a_row}");
}

#[test]
fn changes_can_be_listed_from_a_later_snapshot_back_to_an_earlier_one() {
    let (store, table) = store_with(counters(1));
    count(&store, &table, &[1, 2]);
    let earlier = store.snapshot();
    count(&store, &table, &[2, 3]);
    let changes = earlier.changes(&table, &store.snapshot()).unwrap();
    assert_eq!((changes.changed, changes.removed), (vec![2], vec![3]));
}
