//! New settings for a table that has rows, and dropping one.

use tensorhold::embedding::{DType, EmbeddingStore, Optimizer, Table, TableConfig};
use tensorhold::ndarray::{Array2, array};
use tensorhold::{Error, Result};

use crate::common::message;
use crate::support::*;

fn weight(store: &EmbeddingStore, table: &Table, id: u64) -> f32 {
    store.snapshot().lookup(table, &[id]).unwrap()[[0, 0]]
}

fn adagrad(rate: f64) -> TableConfig {
    counters(2).optimizer(Optimizer::adagrad(rate))
}

/// Adagrad's one row has the weight -1 and the sum 9. A gradient of 4 then moves it by 0.8 of the rate, or by all of it if the state is fresh.
fn trained() -> (EmbeddingStore, Table) {
    let (store, table) = store_with(adagrad(1.0));
    push(&store, &table, &[1], 3.0);
    store.step().unwrap();
    (store, table)
}

#[test]
fn only_a_new_method_or_a_restart_starts_the_state_afresh() -> Result<()> {
    type Change = fn(&EmbeddingStore, &Table) -> Result<()>;
    let changes: [(Change, f32); 5] = [
        (|store, table| store.reconfigure(table, adagrad(2.0)), -2.6),
        (
            |store, table| store.reconfigure(table, adagrad(1.25).dtype(DType::BF16).max_rows(9)),
            -2.0,
        ),
        (
            |store, table| {
                store.reconfigure(table, counters(2).optimizer(Optimizer::rowwise_adagrad(1)))
            },
            -2.0,
        ),
        (|store, table| store.restart_optimizer(table), -2.0),
        (
            |store, table| {
                store
                    .reconfigure(table, counters(2))
                    .and(store.reconfigure(table, adagrad(1.0)))
            },
            -1.8,
        ),
    ];
    for (change, expected) in changes {
        let (store, table) = trained();
        let before = store.snapshot();
        change(&store, &table)?;
        push(&store, &table, &[1], 4.0);
        store.step()?;
        assert_eq!(weight(&store, &table, 1), expected);
        assert_eq!(before.lookup(&table, &[1])?, array![[-1.0, -1.0]]);
        assert_eq!(before.config(&table)?, adagrad(1.0));
    }
    Ok(())
}

#[test]
fn an_assignment_keeps_the_state_only_if_every_edit_of_the_step_does() -> Result<()> {
    for (removes_first, expected) in [(false, 4.2), (true, 4.0)] {
        let (store, table) = trained();
        let mut writer = store.writer(0);
        writer.remove(&table, &[1][..removes_first.into()])?;
        writer.assign_keeping_state(&table, &[1, 2], Array2::from_elem((2, 2), 5.0).view())?;
        writer.commit()?;
        push(&store, &table, &[1, 2], 4.0);
        store.step()?;
        assert_eq!([1, 2].map(|id| weight(&store, &table, id)), [expected, 4.0]);
    }
    Ok(())
}

#[test]
fn the_rate_that_a_schedule_has_reached_stays_unless_the_optimisers_is_new() -> Result<()> {
    let (store, table) = trained();
    store.set_learning_rate(&table, 0.25)?;
    let same = store.ensure_table("items", adagrad(1.0).max_rows(5))?;
    assert_eq!(
        (store.learning_rate(&same)?, store.config(&table)?.max_rows),
        (0.25, Some(5))
    );
    store.ensure_table("items", adagrad(0.5))?;
    assert_eq!(
        (store.learning_rate(&table)?, store.config(&table)?.max_rows),
        (0.5, None)
    );

    let said = message(store.ensure_table("items", counters(3)));
    assert!(
        said.contains("`items`") && said.contains("have 2 weights"),
        "{said}"
    );
    assert!(message(store.reconfigure(&table, adagrad(9.0).max_rows(0))).contains("`max_rows`"));
    assert_eq!(
        (store.learning_rate(&table)?, store.config(&table)?),
        (0.5, adagrad(0.5))
    );
    Ok(())
}

#[test]
fn a_weight_that_the_new_element_type_cannot_hold_fails_the_step() -> Result<()> {
    for is_pending in [false, true] {
        let (store, table) = store_with(counters(1));
        let mut writer = store.writer(0);
        writer.assign(&table, &[9, 4, 2], array![[1e5], [1e5], [0.1]].view())?;
        writer.commit()?;
        if !is_pending {
            store.step()?;
        }
        store.reconfigure(&table, counters(1).dtype(DType::F16))?;
        assert!(matches!(
            store.step(),
            Err(Error::NotFiniteEmbedding { id: Some(4), .. })
        ));
        store.reconfigure(&table, counters(1).dtype(DType::BF16))?;
        store.step()?;
        assert_eq!(
            [2, 4].map(|id| weight(&store, &table, id)),
            [0.100_097_656, 99840.0]
        );
    }
    Ok(())
}

#[test]
fn a_lower_limit_evicts_in_its_step_and_gives_the_memory_back() -> Result<()> {
    let fill = |rows: u64, config| {
        let (store, table) = store_with(config);
        for first in (0..rows).step_by(100) {
            count(&store, &table, &Vec::from_iter(first..first + 100));
        }
        (store, table)
    };
    let ((store, table), (fresh, small)) = (
        fill(20_000, counters(16)),
        fill(2000, counters(16).max_rows(2000)),
    );
    let before = store.snapshot();
    store.reconfigure(&table, counters(16).max_rows(2000))?;
    let (report, evicted) = store.next_step().take_listing_evicted()?;
    assert!(report.evicted == 18_000 && evicted.of(&table).iter().copied().eq(0..18_000));
    assert!(evicted.of(&small).is_empty());
    assert!(store.snapshot().stats(&table).bytes <= fresh.snapshot().stats(&small).bytes);
    assert_eq!(before.export(&table)?.1, Array2::<f32>::ones((20_000, 16)));

    // The copy has kept the order of eviction.
    count(&store, &table, &[0]);
    assert_eq!(
        store.snapshot().found(&table, &[0, 18_000, 18_001])?,
        [true, false, true]
    );
    Ok(())
}

#[test]
fn a_dropped_table_is_read_only_by_earlier_readers_and_its_commits_reach_no_other() -> Result<()> {
    let (store, table) = trained();
    let (before, mut writer) = (store.snapshot(), store.writer(0));
    store.drop_table(&table)?;
    let again = store.add_table("items", counters(3))?;
    writer.push(&table, &[1], array![[1.0, 1.0]].view())?;
    writer.commit()?;
    assert_eq!(store.step()?.updated, 0);

    let after = store.snapshot();
    assert_eq!(
        (after.tables().len(), after.len(&again), before.len(&table)),
        (1, 0, 1)
    );
    assert_eq!(before.lookup(&table, &[1])?, array![[-1.0, -1.0]]);
    for refused in [
        after.lookup(&table, &[1]).map(drop),
        after.found(&table, &[1]).map(drop),
        after.ids(&table).map(drop),
        store.writer(0).remove(&table, &[1]),
        store.reconfigure(&table, adagrad(1.0)),
        store.set_learning_rate(&table, 1),
        store.drop_table(&table),
    ] {
        assert!(matches!(refused, Err(Error::NotFound { name, .. }) if name == "items"));
    }
    Ok(())
}

#[test]
fn dropped_tables_do_not_count_towards_the_limit() -> Result<()> {
    let (store, kept) = store_with(counters(1));
    for day in 0..5000 {
        let table = store.add_table("today", counters(1).evict_idle(3))?;
        if day % 100 == 0 {
            count(&store, &table, &[1]);
            count(&store, &kept, &[1]);
        }
        store.drop_table(&table)?;
    }
    assert_eq!(weight(&store, &kept, 1), 50.0);
    Ok(())
}
