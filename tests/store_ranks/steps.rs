use std::collections::HashSet;

use proptest::prelude::*;
use tensorhold::embedding::{EmbeddingStore, Optimizer, SHARDS, TableConfig, Transport};
use tensorhold::ndarray::Array2;

use crate::channels::on_ranks;
use crate::common::message;
use crate::job::{JOB, Job, rows, together};

fn check_bits(job: Job, steps: u64, size: usize) {
    let (reports, expected) = job.alone(steps).unwrap();
    let ranks = on_ranks(size, |transport| {
        let store = job.on_a_rank(transport).unwrap();
        assert_eq!(job.go_to(steps, &store, transport).unwrap(), reports);
        let (snapshot, rank) = (store.snapshot(), transport.rank());
        assert!(
            rows(&snapshot)
                .keys()
                .all(|(_, id)| snapshot.rank_of(*id) == rank)
        );
        rows(&snapshot)
    });
    assert!(together(ranks) == expected, "{job:?} on {size} ranks");
}

#[test]
fn any_number_of_ranks_gives_the_bits_and_the_reports_of_one_process() {
    let last = JOB.alone(8).unwrap().0[7];
    assert!(
        [last.admitted, last.assigned, last.removed, last.evicted]
            .iter()
            .all(|&count| count > 0)
    );
    (1..=4).for_each(|size| check_bits(JOB, 11, size));
    check_bits(JOB, 2, SHARDS);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn so_does_any_job(seed: u64, workers in 0..7_u64, ids in 1..40_usize, size in 2..10_usize) {
        check_bits(Job { seed, workers, ids }, 10, size);
    }
}

#[test]
fn another_ranks_id_is_read_only_from_a_fetch_to_the_next_step() {
    on_ranks(2, |transport| {
        let store = JOB.on_a_rank(transport).unwrap();
        JOB.go_to(2, &store, transport).unwrap();
        let (table, before, other) = (
            store.table("wide").unwrap(),
            store.snapshot(),
            1 - transport.rank(),
        );
        let theirs = |first| (first..).find(|&id| before.rank_of(id) == other).unwrap();
        let (all, unknown) = (JOB.alone(2).unwrap().1, theirs(1 << 40));
        let mut ids = all
            .keys()
            .filter(|(table, id)| table == "wide" && before.rank_of(*id) == other);
        let known = ids.next().unwrap();

        let fetched = store.fetch_across(transport, [(&table, &[known.1, unknown][..])]);
        let (fetched, id) = (fetched.unwrap(), known.1);
        assert!(store.snapshot().contains(&table, id));
        store.step_across(transport, None).unwrap();
        assert!(
            fetched
                .lookup(&table, &[id])
                .unwrap()
                .iter()
                .map(|value| value.to_bits())
                .eq(all[known].clone())
        );
        assert_eq!(
            fetched.lookup(&table, &[unknown]).unwrap(),
            Array2::<f32>::zeros((1, 64))
        );
        assert!(fetched.contains(&table, id) && !fetched.contains(&table, unknown));
        for (snapshot, id) in [
            (&before, id),
            (&store.snapshot(), id),
            (&fetched, theirs(unknown + 1)),
        ] {
            let said = message(snapshot.lookup(&table, &[id]));
            assert!(
                said.contains(&format!("id {id} of table `wide` is on rank {other}")),
                "{said}"
            );
        }
    });
}

#[test]
fn only_distinct_ids_and_their_rows_and_sums_travel() {
    let counts = on_ranks(4, |transport| {
        let (store, rank) = (
            EmbeddingStore::sharded(1, transport).unwrap(),
            transport.rank(),
        );
        let table = store.add_table("items", TableConfig::new(64)).unwrap();
        let ids = Vec::from_iter((0..8000).map(|position| position % 1000));
        for _ in 0..2 {
            transport.sent = 0;
            store
                .fetch_across(transport, [(&table, &ids[..]); 2])
                .unwrap();
            let mut writer = store.writer(rank as u64);
            writer
                .push(&table, &ids, writer.lookup(&table, &ids).unwrap().view())
                .unwrap();
            writer
                .commit()
                .and_then(|()| store.step_across(transport, None))
                .unwrap();
        }
        let snapshot = store.snapshot();
        let remote =
            HashSet::<&u64>::from_iter(ids.iter().filter(|&&id| snapshot.rank_of(id) != rank));
        (transport.sent, remote.len() * (8 + 256 + 256))
    });
    let (sent, least) = counts
        .iter()
        .fold((0, 0), |all, rank| (all.0 + rank.0, all.1 + rank.1));
    assert!(
        (least..least * 103 / 100).contains(&sent),
        "{sent} for {least}"
    );
}

#[test]
fn limits_are_exact_over_all_ranks_even_if_they_are_below_their_number() {
    for (most, size) in [(1, 2), (3, 5), (100, 3)] {
        let config = TableConfig::new(1).admit_after(2).max_rows(most);
        // Each step admits 150 ids, and has 150 others wait.
        let commit = |store: &EmbeddingStore, step: u64| {
            let ids = Vec::from_iter((0..300).chain(0..150).map(|n| 1000 * (9 - step) + n));
            let (mut writer, table) = (store.writer(0), store.table("items").unwrap());
            writer
                .push(&table, &ids, Array2::ones((450, 1)).view())
                .unwrap();
            writer.commit().unwrap();
        };
        let alone = EmbeddingStore::new(1);
        let table = alone.add_table("items", config.clone()).unwrap();
        let reports = [0, 1, 2].map(|step| {
            commit(&alone, step);
            alone.step().unwrap()
        });
        assert!(
            alone
                .snapshot()
                .ids(&table)
                .unwrap()
                .into_iter()
                .eq(7150 - most as u64..7150)
        );

        let ranks = on_ranks(size, |transport| {
            let store = EmbeddingStore::sharded(1, transport).unwrap();
            let table = store.add_table("items", config.clone()).unwrap();
            for (step, report) in (0..).zip(&reports) {
                if transport.rank() == step as usize % size {
                    commit(&store, step);
                }
                assert_eq!(store.step_across(transport, None).unwrap(), *report);
            }
            (
                rows(&store.snapshot()),
                store.snapshot().stats(&table).waiting,
            )
        });
        let (rows_of_ranks, waiting): (Vec<_>, Vec<_>) = ranks.into_iter().unzip();
        assert_eq!(waiting.iter().sum::<usize>(), most);
        assert_eq!(together(rows_of_ranks), rows(&alone.snapshot()));
    }
}

#[test]
fn the_exchanges_of_a_step_do_not_follow_the_number_of_tables() {
    // Each rank's exchanges and bytes, for a fetch and a step that touch so many of the tables.
    let cost = |tables: usize, touched: usize, config: &TableConfig| {
        on_ranks(2, |transport| {
            let store = EmbeddingStore::sharded(1, transport).unwrap();
            let add = |number: usize| {
                store
                    .add_table(&number.to_string(), config.clone())
                    .unwrap()
            };
            let (tables, ids) = (Vec::from_iter((0..tables).map(add)), Vec::from_iter(0..20));
            let before = transport.deaf_after;
            let wanted = tables[..touched].iter().map(|table| (table, &ids[..]));
            store.fetch_across(transport, wanted).unwrap();
            let mut writer = store.writer(transport.rank() as u64);
            for table in &tables[..touched] {
                writer
                    .push(table, &ids, Array2::ones((20, 2)).view())
                    .unwrap();
            }
            writer.commit().unwrap();
            store.step_across(transport, None).unwrap();
            (before - transport.deaf_after, transport.sent)
        })
    };
    let plain = TableConfig::new(2);
    for (config, exchanges) in [
        (plain.clone(), 4),
        (plain.clone().max_rows(20), 5),
        (plain.max_rows(19), 6),
    ] {
        let alone = cost(1, 1, &config);
        assert_eq!(cost(260, 1, &config), alone);
        assert_eq!([alone[0].0, cost(26, 26, &config)[0].0], [exchanges; 2]);
    }
}

#[test]
fn ranks_that_reach_the_same_settings_in_different_ways_make_the_same_exchanges() {
    let limited = |rows| TableConfig::new(1).max_rows(rows);
    on_ranks(2, |transport| {
        let store = EmbeddingStore::sharded(1, transport).unwrap();
        let step = |transport: &mut dyn Transport| {
            let report = store.step_across(transport, None).unwrap();
            (report.step, report.updated, report.evicted)
        };
        let is_first = transport.rank() == 0;
        if is_first {
            store.add_table("items", limited(99)).unwrap();
        }
        let table = store.ensure_table("items", limited(9)).unwrap();
        assert_eq!(step(transport), (1, 0, 0));

        let mut writer = store.writer(transport.rank() as u64);
        let gradients = Array2::ones((4, 1));
        writer
            .push(&table, &[1, 2, 3, 4], gradients.view())
            .unwrap();
        writer.commit().unwrap();
        assert_eq!(step(transport), (2, 4, 0));

        // One rank writes a default out.
        let config = limited(9).optimizer(Optimizer::sgd(0.01).momentum(0.0));
        if is_first {
            store.reconfigure(&table, config).unwrap();
        }
        assert_eq!(step(transport), (3, 0, 0));
        store.reconfigure(&table, limited(1)).unwrap();
        assert_eq!(step(transport), (4, 0, 3));
    });
}

#[test]
fn each_rank_gets_all_ranks_sums_for_its_ids_and_a_step_takes_them_all() {
    let ranks = on_ranks(3, |transport| {
        let store = EmbeddingStore::sharded(1, transport).unwrap();
        let table = store.add_table("items", TableConfig::new(1)).unwrap();
        let (mut writer, ids) = (store.writer(transport.rank() as u64), Vec::from_iter(0..30));
        let gradients = Array2::from_elem((30, 1), transport.rank() as f32 + 1.0);
        writer.push(&table, &ids, gradients.view()).unwrap();
        let held = [writer.take_gradients()];
        let sums = store.sum_gradients_across(transport, &held).unwrap();
        let step = store.next_step().with_gradients(held).across(transport);
        assert_eq!(
            (step.take().unwrap().commits, store.snapshot().len(&table)),
            (3, sums.len())
        );
        sums
    });
    assert_eq!(ranks.concat(), [6.0; 30]);
}
