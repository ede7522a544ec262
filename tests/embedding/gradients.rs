//! Gradients that are held until a step, and their sums.

use tensorhold::embedding::{EmbeddingStore, EvictBy, Gradients, Optimizer, Table};
use tensorhold::{Error, Result};

use crate::common::message;
use crate::support::*;

/// Three writers' gradients, with ids that recur within each and between them.
fn held(store: &EmbeddingStore, table: &Table, step: u64) -> Result<Vec<Gradients>> {
    let of_a_writer = |seed| {
        let (mut writer, mut random) = (store.writer(0), fastrand::Rng::with_seed(seed));
        let ids = Vec::from_iter((0..50).map(|_| random.u64(..60)));
        writer.lookup(table, &ids)?;
        writer.push(table, &ids, random_rows(seed, 50, table.dim()).view())?;
        Ok(writer.take_gradients())
    };
    (3 * step..3 * step + 3).map(of_a_writer).collect()
}

#[test]
fn their_sums_give_the_bits_that_they_do_through_admission_and_eviction() -> Result<()> {
    let config = counters(20).optimizer(Optimizer::adam(0.1)).admit_after(4);
    let train = |sums_first: bool| {
        let (store, table) = store_with(config.clone().max_rows(30).evict_by(EvictBy::Frequency));
        for step in 0..8 {
            let mut gradients = held(&store, &table, step)?;
            if sums_first {
                let (sums, values) = store.sum_gradients(&gradients, |_| true)?;
                gradients = vec![sums.with_values(&values)?];
            }
            store.next_step().with_gradients(gradients).take()?;
        }
        Ok::<_, Error>((store.snapshot().len(&table), digest(&store, &table)))
    };
    assert_eq!(train(true)?, (30, train(false)?.1));
    Ok(())
}

#[test]
fn no_step_sees_them_unless_it_is_given_them() -> Result<()> {
    let ((store, table), (other, _)) = (store_with(counters(2)), store_with(counters(2)));
    let gradients = held(&store, &table, 0)?;
    let (sums, mut values) = store.sum_gradients(&gradients, |_| true)?;
    assert!(store.sum_gradients(&gradients, |_| false)?.1.is_empty());
    assert!(message(other.next_step().with_gradients(gradients).take()).contains("another store"));
    assert!(message(sums.with_values(&values[1..])).contains("expected"));

    values[3] = f32::NAN;
    let second = sums.ids().next().map(|(_, ids)| ids[1]);
    assert!(
        matches!(sums.with_values(&values), Err(Error::NotFiniteEmbedding { id, .. }) if id == second)
    );
    let huge = sums.with_values(&vec![f32::MAX; values.len()])?;
    assert!(
        store
            .next_step()
            .with_gradients([huge.clone(), huge])
            .take()
            .is_err()
    );
    assert_eq!(store.step()?.updated, 0);
    Ok(())
}
