//! Frozen tables and loads, which do not make rows idle.

use tensorhold::Result;
use tensorhold::embedding::{EmbeddingStore, Table};

use crate::support::*;

fn freeze(store: &EmbeddingStore, table: &Table, frozen: bool) -> Result<()> {
    store.reconfigure(table, store.config(table)?.frozen(frozen))
}

/// The number of ordinary steps that the table's one row lasts, if each comes after a `pause`.
fn lifetime(idle: u64, pause: impl Fn(&EmbeddingStore, &Table) -> Result<()>) -> Result<u64> {
    let (store, table) = store_with(counters(1).evict_idle(idle));
    count(&store, &table, &[1]);
    for steps in 1.. {
        pause(&store, &table)?;
        assert_eq!(
            store.snapshot().export(&table)?.1.as_slice(),
            Some(&[1.0][..])
        );
        if store.step()?.evicted == 1 {
            return Ok(steps);
        }
    }
    unreachable!()
}

#[test]
fn a_frozen_table_takes_no_gradient_and_its_rows_do_not_age() -> Result<()> {
    let frozen_for_a_while = |store: &EmbeddingStore, table: &Table| {
        freeze(store, table, true)?;
        (0..10).for_each(|_| assert_eq!(count(store, table, &[1, 2]).updated, 0));
        freeze(store, table, false)
    };
    assert_eq!(lifetime(5, frozen_for_a_while)?, 5);
    Ok(())
}

#[test]
fn loads_do_not_count_and_however_many_there_are_a_row_still_goes() -> Result<()> {
    let load = |store: &EmbeddingStore, _: &Table| store.next_step().as_a_load().take().map(drop);
    assert_eq!(lifetime(60, load)?, 60);
    let steps = lifetime(3000, load)?;
    assert!((3000..3300).contains(&steps), "{steps}");
    Ok(())
}
