//! Real threads, which ThreadSanitizer also runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::ThreadPoolBuilder;
use rayon::prelude::*;
use tensorhold::Error;
use tensorhold::embedding::{Bags, DType, Init, Optimizer, TableConfig, Threads};
use tensorhold::ndarray::Array2;

use crate::common::{in_parallel, while_repeating};
use crate::support::*;

/// The current rayon pool, and how often the store has used it.
struct Counted(Arc<AtomicUsize>);

impl Threads for Counted {
    fn count(&self) -> usize {
        rayon::current_num_threads()
    }

    fn run(&self, work: &(dyn Fn() + Sync)) {
        // ORDERING: Relaxed, since it is read after the pool has returned.
        self.0.fetch_add(1, Ordering::Relaxed);
        rayon::broadcast(|_| work());
    }
}

/// Steps that are large enough to be shared among threads, with admission and eviction.
fn train(config: &TableConfig, threads: usize) -> u64 {
    let (store, table) = store_with(config.clone().admit_after(2).max_rows(512).evict_idle(2));
    let runs = Arc::new(AtomicUsize::new(0));
    let store = store.with_threads(Counted(runs.clone()));
    let offsets = Vec::from_iter((0..1200).step_by(5));
    let work = |step: u64, key: u64| {
        let mut random = fastrand::Rng::with_seed(step << 8 | key);
        let ids = Vec::from_iter((0..1200).map(|_| random.u64(..60) * random.u64(..60)));
        let (mut writer, bags) = (store.writer(key), Bags::new(&ids, &offsets)?);
        let gradients = writer.pool(&table, &bags)? - 1.0;
        writer.push_pooled(&table, &bags, gradients.view())?;
        writer.commit()
    };
    ThreadPoolBuilder::new()
        .num_threads(threads)
        .build()
        .unwrap()
        .install(|| {
            for step in 0..4 {
                (0..6)
                    .into_par_iter()
                    .try_for_each(|key| work(step, key))
                    .unwrap();
                assert!(store.step().unwrap().evicted > 0);
            }
        });
    // ORDERING: Relaxed, since the pool has returned.
    assert_eq!(runs.load(Ordering::Relaxed) >= 4, threads > 1);
    digest(&store, &table)
}

/// The digests also hold every machine that runs this test to the same bits.
#[test]
fn the_bits_are_the_same_on_any_number_of_threads() {
    let cases = [
        (
            TableConfig::new(64).optimizer(Optimizer::rowwise_adagrad(0.1)),
            0x9c6e_38b8_baf9_0a78,
        ),
        (
            TableConfig::new(37)
                .optimizer(Optimizer::adam(0.1))
                .dtype(DType::BF16)
                .init(Init::Normal(0.0, 0.1)),
            0x66ca_40e6_ca7e_6d46,
        ),
        (
            TableConfig::new(32)
                .optimizer(Optimizer::adagrad(0.1).max_gradient_norm(9.0))
                .dtype(DType::F16),
            0xeea3_8323_a39d_4e7e,
        ),
    ];
    let digests = |(config, _): &_| [1, 2, 5].map(|threads| train(config, threads));
    assert_eq!(
        cases.each_ref().map(digests),
        cases.map(|(_, expected)| [expected; 3])
    );
}

#[test]
fn readers_see_one_whole_step_of_all_tables_through_growth_eviction_and_failures() {
    let (store, items) = store_with(counters(64).evict_idle(3));
    let users = store.add_table("users", counters(3)).unwrap();
    // Step `n` counts the ids below 20, and 400 that no other step has.
    let ids_of = |step: u64| Vec::from_iter((0..20).chain(step * 1000..step * 1000 + 400));
    let (store, tables) = (&store, [&items, &users]);
    let read = |thread| {
        let mut snapshot = store.snapshot();
        let mut random = fastrand::Rng::with_seed(thread as u64);
        move || {
            if random.u8(..4) == 0 {
                snapshot = store.snapshot();
            }
            let step = snapshot.step();
            for table in tables {
                assert!(
                    snapshot
                        .lookup(table, &ids_of(0)[..20])?
                        .iter()
                        .all(|&count| count == step as f32)
                );
                assert!(
                    snapshot
                        .lookup(table, &ids_of(step + 1)[20..60])?
                        .iter()
                        .all(|&count| count == 0.0)
                );
            }
            let live =
                (step.saturating_sub(3) + 1..=step).flat_map(|step| ids_of(step).split_off(20));
            assert!(snapshot.ids(tables[0])?.into_iter().skip(20).eq(live));
            Ok(())
        }
    };
    while_repeating(3, read, || {
        for step in 1..=60 {
            if step % 5 == 0 {
                push(store, &items, &ids_of(step).repeat(5), f32::MAX);
                store.step().unwrap_err();
                store.discard_pending();
            }
            push(store, &users, &ids_of(step), -1.0);
            count(store, &items, &ids_of(step));
        }
    });
}

#[test]
fn each_free_running_commit_counts_once_beside_rival_steps() {
    let (store, table) = store_with(counters(4));
    let step = || match store.step() {
        Err(error @ Error::Busy { .. }) => {
            assert_eq!(
                error.to_string(),
                "the store is busy: another step is running"
            );
            Ok(())
        }
        outcome => outcome.map(drop),
    };
    let commit = |thread| (0..300).for_each(|_| push(&store, &table, &[9, thread as u64], -1.0));
    while_repeating(2, |_| step, || in_parallel(3, commit));
    store.step().unwrap();
    let rows = store.snapshot().lookup(&table, &[0, 1, 2, 9]).unwrap();
    assert_eq!(
        rows,
        Array2::from_shape_fn((4, 4), |(row, _)| if row < 3 { 300.0 } else { 900.0 })
    );
}
