//! Admission and eviction at sizes that the reference model does not reach.

use tensorhold::Result;
use tensorhold::embedding::{EmbeddingStore, TableConfig};
use tensorhold::ndarray::{Array2, array};

use crate::support::*;

#[test]
fn an_id_gets_the_whole_gradient_of_the_step_that_admits_it() {
    let (store, table) = store_with(counters(1).admit_after(3));
    assert_eq!(count(&store, &table, &[1, 1, 2, 3, 3, 3]).admitted, 1);
    assert_eq!(store.snapshot().stats(&table).waiting, 2);
    assert_eq!(count(&store, &table, &[1, 1, 2]).admitted, 1);
    assert_eq!(
        store.snapshot().export(&table).unwrap(),
        (vec![1, 3], array![[2.0], [3.0]])
    );
}

#[test]
fn a_row_goes_after_so_many_idle_steps_and_comes_back_afresh() {
    let (store, table) = store_with(counters(1).evict_idle(2));
    count(&store, &table, &[1, 1, 2]);
    let mut late = store.writer(0);
    late.push(&table, &[1], array![[-5.0]].view()).unwrap();
    assert_eq!(
        [(); 2].map(|()| count(&store, &table, &[2]).evicted),
        [0, 1]
    );
    late.commit().unwrap();
    assert_eq!(store.step().unwrap().admitted, 1);
    assert_eq!(
        store.snapshot().lookup(&table, &[1, 2]).unwrap(),
        array![[5.0], [3.0]]
    );
}

#[test]
fn an_endless_stream_keeps_the_newest_rows_in_level_memory() {
    let most = 1280;
    let (store, table) = store_with(counters(8).max_rows(most).admit_after(2));
    let (mut bytes, mut parked) = (Vec::new(), None);
    for step in 0..300 {
        let new = step * 200..(step + 1) * 200;
        // Half come twice and are admitted, and the rest wait in vain.
        let ids = Vec::from_iter(
            new.clone()
                .chain(new.clone().step_by(2))
                .chain([u64::MAX; 2]),
        );
        count(&store, &table, &ids);
        let snapshot = store.snapshot();
        let stats = snapshot.stats(&table);
        assert!(stats.rows <= most && stats.waiting <= most);
        assert!(new.step_by(2).all(|id| snapshot.contains(&table, id)));
        bytes.push(stats.bytes);
        if step == 30 {
            parked = Some((snapshot.export(&table).unwrap(), snapshot));
        } else if step % 7 == 0 {
            // Short snapshots beside the parked one must not leave tombstones behind.
            store.step().unwrap();
        }
    }
    let snapshot = store.snapshot();
    assert_eq!(snapshot.len(&table), most);
    assert_eq!(snapshot.lookup(&table, &[u64::MAX]).unwrap()[[0, 0]], 600.0);
    assert!(bytes[299] < bytes[150] + bytes[150] / 20, "{bytes:?}");
    let (rows, parked) = parked.unwrap();
    assert_eq!(parked.export(&table).unwrap(), rows);
}

#[test]
fn a_table_holds_exactly_max_rows_and_then_loses_its_oldest() {
    for (most, shift) in [(1, 0), (3, 6), (100, 20), (1000, 32), (6400, 48)] {
        let (store, table) = store_with(counters(1).max_rows(most));
        let ids = Vec::from_iter((0..most as u64 + 2).map(|n| n << shift));
        assert_eq!(count(&store, &table, &ids[2..]).evicted, 0);
        // Of the rows of one step the lowest id goes first, and a newer row stays whatever its id.
        assert_eq!(count(&store, &table, &ids[1..2]).evicted, 1);
        assert_eq!(
            store.snapshot().ids(&table).unwrap(),
            [&ids[1..2], &ids[3..]].concat()
        );
        assert_eq!(count(&store, &table, &ids).evicted, 2);
        assert_eq!(store.snapshot().ids(&table).unwrap(), ids[2..]);
    }
}

#[test]
fn exactly_max_waiting_ids_can_wait() {
    for most in [1, 3, 100, 1000] {
        let (store, table) = store_with(counters(1).admit_after(2).max_waiting(most));
        let ids = Vec::from_iter(0..most as u64 + 7);
        for (ids, dropped) in [(&ids[7..], 0), (&ids[..7], 7)] {
            assert_eq!(count(&store, &table, ids).dropped, dropped);
            assert_eq!(store.snapshot().stats(&table).waiting, most);
        }
        assert_eq!(count(&store, &table, &ids).admitted, most);
    }
}

#[test]
fn ordered_passes_over_more_ids_than_can_wait_admit_ever_more() -> Result<()> {
    for (admit_after, ids, passes) in [(2, 1500, 3), (2, 30_000, 4), (5, 5000, 10)] {
        let store = EmbeddingStore::new(1);
        let table = store.add_table(
            "items",
            TableConfig::new(1)
                .admit_after(admit_after)
                .max_waiting(1024),
        )?;
        let (mut rows, mut dropped, mut pushed) = (Vec::new(), 0, 0);
        for _ in 0..passes {
            for ids in Vec::from_iter(0..ids).chunks(500) {
                let (mut writer, before) = (store.writer(0), store.snapshot());
                pushed += ids
                    .iter()
                    .filter(|&&id| !before.contains(&table, id))
                    .count();
                writer.push(&table, ids, Array2::ones((ids.len(), 1)).view())?;
                writer.commit()?;
                dropped += store.step()?.dropped;
                assert!(store.snapshot().stats(&table).waiting <= 1024);
            }
            rows.push(store.snapshot().len(&table));
        }
        assert!(
            rows[admit_after as usize - 2..].is_sorted_by(|a, b| a < b),
            "{rows:?}"
        );
        assert!(rows[passes - 1] > 200, "{rows:?}");
        if admit_after == 2 {
            // Each push of an id with no row has admitted it, is waiting, or was dropped.
            assert_eq!(
                pushed,
                2 * rows[passes - 1] + store.snapshot().stats(&table).waiting + dropped
            );
        }
    }
    Ok(())
}
