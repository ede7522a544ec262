//! The index and the lists that a table keeps around its rows.

use tensorhold::Result;
use tensorhold::ndarray::{Array2, s};

use crate::support::*;

#[test]
fn a_table_that_may_evict_stays_level_while_its_rows_are_only_updated() {
    let (store, table) = store_with(counters(1).max_rows(1000));
    let ids = Vec::from_iter(0..500);
    count(&store, &table, &ids);
    let bytes_after = |steps| {
        (0..steps).for_each(|_| _ = count(&store, &table, &ids[..100]));
        store.snapshot().stats(&table).bytes
    };
    let (early, late) = (bytes_after(30), bytes_after(150));
    assert!(late < early + early / 4, "{early}, then {late}");
}

#[test]
fn a_table_stays_level_while_brief_snapshots_come_and_go_beside_an_old_one() {
    let (store, table) = store_with(counters(1));
    let ids = Vec::from_iter(0..100);
    count(&store, &table, &ids);
    let _old = store.snapshot();
    let bytes_after = |steps| {
        for _ in 0..steps {
            let _brief = store.snapshot();
            (0..2).for_each(|_| _ = count(&store, &table, &ids));
        }
        store.snapshot().stats(&table).bytes
    };
    assert_eq!(bytes_after(5), bytes_after(20));
}

#[test]
fn removed_rows_that_no_snapshot_sees_are_not_retained() -> Result<()> {
    let (store, table) = store_with(counters(1));
    count(&store, &table, &[1, 2, 3]);
    let mut writer = store.writer(0);
    writer.remove(&table, &[1, 2])?;
    writer.commit()?;
    store.step()?;
    store.step()?;
    assert_eq!(store.snapshot().stats(&table).retained, 0);
    Ok(())
}

#[test]
fn evicting_many_rows_leaves_little_more_memory_than_removing_them() -> Result<()> {
    let ids = Vec::from_iter(0..10_000);
    let bytes_left = |config, removed: &[u64]| -> Result<usize> {
        let (store, table) = store_with(config);
        count(&store, &table, &ids);
        let mut writer = store.writer(0);
        writer.remove(&table, removed)?;
        writer.commit()?;
        for _ in 0..3 {
            store.step()?;
        }
        let stats = store.snapshot().stats(&table);
        assert_eq!((stats.rows, stats.retained), (0, 0));
        Ok(stats.bytes)
    };
    let evicted = bytes_left(counters(1).evict_idle(1), &[])?;
    let removed = bytes_left(counters(1), &ids)?;
    assert!(evicted < removed + removed / 10, "{evicted} and {removed}");
    Ok(())
}

#[test]
#[cfg_attr(miri, ignore = "it needs half a million rows")]
fn rows_are_found_and_listed_once_after_the_index_splits() -> Result<()> {
    // A segment of the index holds 500,000 ids.
    let (few, all) = (1000, 501_000);
    let (store, table) = store_with(counters(1));
    let ids = Vec::from_iter(0..all as u64);
    let rows = Array2::from_shape_fn((all, 1), |(id, _)| id as f32);
    let assign = |range: std::ops::Range<usize>| {
        let mut writer = store.writer(0);
        writer.assign(&table, &ids[range.clone()], rows.slice(s![range, ..]))?;
        writer.commit()?;
        store.step().map(|_| store.snapshot())
    };
    let (before, after) = (assign(0..few)?, assign(few..all)?);

    assert_eq!(before.ids(&table)?, ids[..few]);
    assert!(after.ids(&table)? == ids);
    for id in (0..all).step_by(499) {
        assert_eq!(after.lookup(&table, &[id as u64])?[[0, 0]], id as f32);
    }
    Ok(())
}
