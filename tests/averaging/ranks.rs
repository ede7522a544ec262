//! Rounds across ranks, which are threads here. `tests/mpi.rs` runs them between processes.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tensorhold::embedding::EmbeddingStore;
use tensorhold::ndarray::{Array2, array};
use tensorhold::{
    AveragingProxy, Combine, Error, Float, Result, Round, RoundStats, Transport, Writer,
    fail_across,
};

use crate::channels::{Faulty, on_ranks};

fn table<T: Float + From<f32>>(width: usize, rule: Combine<T>) -> AveragingProxy<T> {
    let value = |(row, column)| <T as From<f32>>::from(((row * 7 + column) as f32).sin());
    AveragingProxy::new(Array2::from_shape_fn((50, width), value)).with_rule(rule)
}

fn train<T: Float + From<f32>, const N: usize>(
    worker: usize,
    writers: &mut [Writer<'_, T>; N],
) -> Result<usize> {
    let mut random = fastrand::Rng::with_seed(worker as u64);
    for writer in writers {
        for _ in 0..worker % 4 * 5 {
            for value in writer.writeable(random.usize(..writer.nrows()))? {
                *value = value.sin() + <T as From<f32>>::from(random.f32());
            }
        }
    }
    Ok(worker)
}

fn check_bits<T: Float + From<f32>>(rule: &Combine<T>, workers: usize, size: usize) {
    let (round, first) = (Round::new(workers).unwrap(), Combine::AdaSum);
    let outcomes = on_ranks(size, |ranks| {
        let tables = || {
            [
                table(3, first.clone()),
                table(33, rule.clone()),
                table(0, first.clone()),
            ]
        };
        let (alone, shared) = (tables(), tables());
        for step in 0..3 {
            let expected = round.run(alone.each_ref(), train).unwrap();
            let got = round.run_across(ranks, shared.each_ref(), train).unwrap();
            for (got, expected) in got.snapshots.iter().zip(&expected.snapshots) {
                assert_eq!(got.view(), expected.view(), "{rule:?} on {size} ranks");
            }
            let counts = |stats: RoundStats| (stats.copies, stats.rows, stats.shared_rows);
            assert_eq!(counts(got.stats), counts(expected.stats));
            assert_eq!(got.results, Vec::from_iter(round.local_workers(ranks)));
            for table in [&alone[0], &shared[0]].into_iter().filter(|_| step == 1) {
                table.grow(Array2::ones((9, 3)).view()).unwrap();
            }
        }
        round.local_workers(ranks)
    });
    assert!(outcomes.into_iter().flatten().eq(0..workers));
}

#[test]
fn any_number_of_ranks_gives_the_bits_of_one_process() {
    let last = Combine::custom(|_, copies, out| out.copy_from_slice(copies[copies.len() - 1]));
    for size in 1..=5 {
        for rule in [&Combine::Mean, &Combine::Sum, &Combine::AdaSum, &last] {
            check_bits::<f32>(rule, 8, size);
        }
        check_bits::<f64>(&Combine::AdaSum, 3, size);
    }
}

/// What each of 3 ranks is told when `work` fails. No table changes, and the next round works.
fn failure(
    rule: &Combine<f32>,
    work: impl Fn(usize, &mut [Writer<'_, f32>; 1]) -> Result<()> + Sync,
) -> Vec<String> {
    on_ranks(3, |ranks| {
        let (round, table) = (Round::new(6).unwrap(), table(2, rule.clone()));
        let before = table.snapshot().view().to_owned();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            round.run_across(ranks, [&table], &work)
        }));
        assert_eq!(table.snapshot().view(), before);
        let next = round.run_across(ranks, [&table], |row, [table]| {
            table.writeable(row).map(drop)
        });
        assert_eq!(next.unwrap().stats.rows, 6);
        outcome.map_or("the panic".into(), |outcome| {
            outcome.unwrap_err().to_string()
        })
    })
}

#[test]
fn every_rank_gets_the_error_of_the_lowest_worker() {
    let told = failure(&Combine::Sum, |worker, writers| {
        train(worker, writers)?;
        (worker < 3)
            .then_some(())
            .ok_or_else(|| Error::other(format!("worker {worker}")))
    });
    assert_eq!(
        told,
        [
            "rank 1 failed: worker 3",
            "worker 3",
            "rank 1 failed: worker 3"
        ]
    );
}

#[test]
fn a_panic_goes_on_in_its_own_rank_and_is_an_error_in_the_others() {
    let told = failure(&Combine::Sum, |worker, _| {
        assert_ne!(worker, 5);
        Ok(())
    });
    let news = "rank 2 failed: it panicked";
    assert_eq!(told, [news, news, "the panic"]);

    let broken = Combine::custom(|_, _, _| panic!("the rule"));
    let told = failure(&broken, |_, [table]| table.writeable(0).map(drop));
    let news = "rank 0 failed: it panicked";
    assert_eq!(told, ["the panic", news, news]);

    #[derive(Debug, thiserror::Error)]
    #[error("{}", [0; 0][*.0])]
    struct Unspeakable(usize);
    let told = failure(&Combine::Sum, |worker, _| match worker {
        0 => Err(Error::other(Unspeakable(0))),
        _ => Ok(()),
    });
    assert_eq!(told, ["the panic", news, news]);
}

#[test]
fn every_rank_names_the_lowest_row_that_overflowed() {
    // Rank 1 combines row 1, and rank 0 combines row 2.
    let told = failure(&Combine::Sum, |_, [table]| {
        (1..40).try_for_each(|row| table.writeable(row).map(|row| row.fill(f32::MAX)))
    });
    assert!(
        told.iter()
            .all(|told| told.contains("the new row 1 holds a NaN")),
        "{told:?}"
    );
}

#[test]
fn ranks_that_disagree_are_refused_before_any_worker_runs() {
    let usual = || table(2, Combine::<f32>::Sum);
    let cases: [(usize, &(dyn Fn() -> AveragingProxy + Sync), &str); 6] = [
        (5, &usual, "rank 2 has 5 workers, and rank 0 has 4 workers"),
        (
            4,
            &|| table(3, Combine::Sum),
            "rank 2 has the shape [50, 3] for table 0",
        ),
        (
            4,
            &|| table(2, Combine::Mean),
            "rank 2 has the rule Mean for table 0",
        ),
        (
            4,
            &|| usual().with_norm_limit(9.0).unwrap(),
            "rank 2 has the norm limit 9",
        ),
        (
            4,
            &|| usual().with_copy_memory_limit(64),
            "rank 2 has the copy memory limit 64",
        ),
        (
            4,
            &|| AveragingProxy::new(Array2::zeros((50, 2))).with_rule(Combine::Sum),
            "rank 2 has values",
        ),
    ];
    for (workers, odd, expected) in cases {
        on_ranks(3, |ranks| {
            let rank = ranks.rank();
            let (workers, table) = if rank == 2 {
                (workers, odd())
            } else {
                (4, usual())
            };
            let never = |_, _: &mut [Writer<'_>; 1]| -> Result<()> { unreachable!() };
            let refusal = Round::new(workers)
                .unwrap()
                .run_across(ranks, [&table], never)
                .unwrap_err();
            assert!(refusal.to_string().contains(expected), "{refusal}");
            assert!(table.writer(0).is_ok());
        });
    }
}

#[test]
fn a_change_on_one_rank_between_rounds_is_refused() {
    on_ranks(2, |ranks| {
        let rank = ranks.rank();
        let (round, a, b) = (
            Round::new(4).unwrap(),
            table(1, Combine::Sum),
            table(1, Combine::Sum),
        );
        round.run_across(ranks, [&a, &b], train::<f32, 2>).unwrap();
        let swapped = if rank == 0 { [&a, &b] } else { [&b, &a] };
        let refusal = round.run_across(ranks, swapped, train).unwrap_err();
        assert!(
            refusal.to_string().contains("rank 1 has values"),
            "{refusal}"
        );

        let writer = (rank == 1).then(|| b.writer(0).unwrap());
        let refusal = round.run_across(ranks, [&a, &b], train).unwrap_err();
        assert!(
            refusal.to_string().contains("it has open writers"),
            "{refusal}"
        );
        drop(writer);

        b.grow(array![[rank as f32]].view()).unwrap();
        let refusal = round.run_across(ranks, [&a, &b], train).unwrap_err();
        assert!(refusal.to_string().ends_with("in table 1"), "{refusal}");
    });
}

#[test]
fn a_rank_that_leaves_is_an_error_and_not_a_wait() {
    on_ranks(3, |ranks| {
        let (round, table) = (Round::new(4).unwrap(), table(2, Combine::<f32>::Sum));
        if ranks.rank() != 1 {
            let error = round.run_across(ranks, [&table], train).unwrap_err();
            assert_eq!(error.to_string(), "rank 1 has gone");
            assert!(table.writer(0).is_ok());
        }
    });
}

#[test]
fn a_round_and_a_store_share_a_transport_and_are_refused_if_they_meet() {
    on_ranks(2, |ranks| {
        let (round, table) = (Round::new(4).unwrap(), table(2, Combine::<f32>::Sum));
        let store = EmbeddingStore::sharded(1, ranks).unwrap();
        let refusal = match ranks.rank() {
            0 => round.run_across(ranks, [&table], train).unwrap_err(),
            _ => store.step_across(ranks, None).unwrap_err(),
        };
        let expected = "rank 1 has called `step_across`, and rank 0 has called `run_across`";
        assert!(refusal.to_string().ends_with(expected), "{refusal}");

        let error = match ranks.rank() {
            0 => round.run_across(ranks, [&table], train).unwrap_err(),
            _ => fail_across(ranks, "no data"),
        };
        assert_eq!(error.to_string(), "rank 1 failed: no data");
        round.run_across(ranks, [&table], train).unwrap();
        store.step_across(ranks, None).unwrap();
    });
}

#[test]
fn values_are_compared_only_until_a_round_has_made_them() {
    on_ranks(2, |ranks| {
        let (round, table) = (Round::new(4).unwrap(), table(2, Combine::<f32>::Sum));
        let exchanges = [(); 3].map(|()| {
            let before = ranks.deaf_after;
            round.run_across(ranks, [&table], train).unwrap();
            before - ranks.deaf_after
        });
        assert_eq!(exchanges, [5, 4, 4]);
    });
}

#[test]
fn a_message_that_is_cut_short_or_names_no_row_is_refused() {
    let cut = |message: &mut Vec<u8>| message.truncate(message.len() - 8);
    // The first row's number follows the header, the count of slabs and the length of the list.
    let stray = |message: &mut Vec<u8>| message[32..40].fill(0x7f);
    for damage in [cut, stray] {
        on_ranks(2, |ranks| {
            let (round, table) = (Round::new(2).unwrap(), table(2, Combine::<f32>::Sum));
            let (before, mut exchanges) = (table.snapshot().view().to_owned(), 1..);
            let mut faulty = Faulty(ranks, |sound: &mut crate::channels::Channels, outgoing| {
                let mut incoming = sound.all_to_all(outgoing)?;
                if exchanges.next() == Some(3) && sound.rank() == 1 {
                    damage(&mut incoming[0]);
                }
                Ok(incoming)
            });
            let all = |_, [table]: &mut [Writer<'_>; 1]| table.rows(0..50).map(drop);
            let error = round.run_across(&mut faulty, [&table], all).unwrap_err();
            assert!(error.to_string().contains("that no rank wrote"), "{error}");
            assert_eq!(table.snapshot().view(), before);
        });
    }
}

#[test]
fn traffic_follows_the_rows_touched_and_not_the_table_or_the_ranks() {
    const TOUCHED: usize = 2000;
    const ROW_BYTES: usize = 64 * 4 + 8;
    for size in [2, 4, 8] {
        let sent = on_ranks(size, |ranks| {
            let table = AveragingProxy::new(Array2::<f32>::zeros((8 * TOUCHED, 64)));
            let outcome = Round::new(size)
                .unwrap()
                .run_across(ranks, [&table], |_, [table]| {
                    table.rows((0..TOUCHED).map(|row| 8 * row)).map(drop)
                });
            outcome.unwrap().stats.bytes_sent as f64 / (TOUCHED * ROW_BYTES) as f64
        });
        // A rank sends the copies that it does not own, and the rows that it owns to the others.
        let expected = 2.0 * (size - 1) as f64 / size as f64;
        assert!(
            sent.iter().all(|sent| (sent - expected).abs() < 0.05),
            "{sent:?}"
        );
    }
}
