//! The protocol between threads, which needs no MPI. `tests/mpi.rs` runs it between processes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use ndarray::{Array2, array};

use super::round::{Ranks, owner, share};
use super::wire::{Wire, Word};
use crate::{AveragingProxy, Combine, Error, Float, Result, Round, RoundStats, Writer};

struct Channels {
    rank: usize,
    to: Vec<Sender<Vec<Word>>>,
    from: Vec<Receiver<Vec<Word>>>,
}

impl Wire for Channels {
    fn place(&self) -> (usize, usize) {
        (self.rank, self.to.len())
    }

    fn all_to_all(&self, words: &[Word]) -> Vec<Word> {
        (self.to.iter().zip(words)).for_each(|(to, &word)| to.send(vec![word]).unwrap());
        Vec::from_iter(self.from.iter().map(|from| from.recv().unwrap()[0]))
    }

    fn swap(&self, outgoing: &[&[Word]], incoming: &mut [&mut [Word]]) {
        (self.to.iter().zip(outgoing)).for_each(|(to, words)| to.send(words.to_vec()).unwrap());
        for (from, words) in self.from.iter().zip(incoming) {
            words.copy_from_slice(&from.recv().unwrap());
        }
    }
}

/// What `program` returns on each of `size` ranks.
fn on_ranks<R: Send>(
    size: usize,
    program: impl Fn(usize, &mut Ranks<Channels>) -> R + Sync,
) -> Vec<R> {
    let end = |rank| Channels {
        rank,
        to: Vec::new(),
        from: Vec::new(),
    };
    let mut ends = Vec::from_iter((0..size).map(end));
    for (sender, receiver) in (0..size * size).map(|pair| (pair / size, pair % size)) {
        let (to, from) = channel();
        ends[sender].to.push(to);
        ends[receiver].from.push(from);
    }
    thread::scope(|scope| {
        let spawn = |end: Channels| scope.spawn(|| program(end.rank, &mut Ranks::new(end)));
        let running = Vec::from_iter(ends.into_iter().map(spawn));
        running
            .into_iter()
            .map(|rank| rank.join().unwrap())
            .collect()
    })
}

fn table<T: Float>(width: usize, rule: Combine<T>) -> AveragingProxy<T> {
    let value = |(row, column)| T::narrow(((row * 7 + column) as f64).sin());
    AveragingProxy::new(Array2::from_shape_fn((50, width), value)).with_rule(rule)
}

fn train<T: Float, const N: usize>(
    worker: usize,
    writers: &mut [Writer<'_, T>; N],
) -> Result<usize> {
    let mut random = fastrand::Rng::with_seed(worker as u64);
    for writer in writers {
        for _ in 0..worker % 4 * 5 {
            for value in writer.writeable(random.usize(..writer.nrows()))? {
                *value = value.sin() + T::narrow(random.f64());
            }
        }
    }
    Ok(worker)
}

fn check_bits<T: Float>(rule: &Combine<T>, workers: usize, size: usize) {
    let (round, first) = (Round::new(workers).unwrap(), Combine::AdaSum);
    let outcomes = on_ranks(size, |rank, ranks| {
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
            let got = ranks.run(&round, shared.each_ref(), train).unwrap();
            for (got, expected) in got.snapshots.iter().zip(&expected.snapshots) {
                assert_eq!(got.view(), expected.view(), "{rule:?} on {size} ranks");
            }
            let counts = |stats: RoundStats| (stats.copies, stats.rows, stats.shared_rows);
            assert_eq!(counts(got.stats), counts(expected.stats));
            assert_eq!(got.results, Vec::from_iter(share(workers, rank, size)));
            for table in [&alone[0], &shared[0]].into_iter().filter(|_| step == 1) {
                table.grow(Array2::ones((9, 3)).view()).unwrap();
            }
        }
        share(workers, rank, size)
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
    on_ranks(3, |_, ranks| {
        let (round, table) = (Round::new(6).unwrap(), table(2, rule.clone()));
        let before = table.snapshot().id();
        let outcome = catch_unwind(AssertUnwindSafe(|| ranks.run(&round, [&table], &work)));
        assert_eq!(table.snapshot().id(), before);
        let next = ranks.run(&round, [&table], |row, [table]| {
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
    assert!(owner(1, 3) > owner(2, 3), "a lower rank has a higher row");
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
        on_ranks(3, |rank, ranks| {
            let (workers, table) = if rank == 2 {
                (workers, odd())
            } else {
                (4, usual())
            };
            let never = |_, _: &mut [Writer<'_>; 1]| -> Result<()> { unreachable!() };
            let refusal = ranks
                .run(&Round::new(workers).unwrap(), [&table], never)
                .unwrap_err();
            assert!(refusal.to_string().contains(expected), "{refusal}");
            assert!(table.writer(0).is_ok());
        });
    }
}

#[test]
fn a_change_on_one_rank_between_rounds_is_refused() {
    on_ranks(2, |rank, ranks| {
        let (round, a, b) = (
            Round::new(4).unwrap(),
            table(1, Combine::Sum),
            table(1, Combine::Sum),
        );
        ranks.run(&round, [&a, &b], train::<f32, 2>).unwrap();
        let swapped = if rank == 0 { [&a, &b] } else { [&b, &a] };
        let refusal = ranks.run(&round, swapped, train).unwrap_err();
        assert!(
            refusal.to_string().contains("rank 1 has values"),
            "{refusal}"
        );

        let writer = (rank == 1).then(|| b.writer(0).unwrap());
        let refusal = ranks.run(&round, [&a, &b], train).unwrap_err();
        assert!(
            refusal.to_string().contains("it has open writers"),
            "{refusal}"
        );
        drop(writer);

        b.grow(array![[rank as f32]].view()).unwrap();
        let refusal = ranks.run(&round, [&a, &b], train).unwrap_err();
        assert!(refusal.to_string().ends_with("in table 1"), "{refusal}");
    });
}

#[test]
fn a_rank_that_leaves_is_an_error_and_not_a_wait() {
    on_ranks(3, |rank, ranks| {
        let gathered = ranks.all_gather(&b"text"[..rank]).unwrap();
        assert_eq!(gathered, [&b""[..], b"t", b"te"]);
        let pair = |from: usize, to: usize| vec![from as u8, to as u8];
        let swapped = ranks.all_to_all(&[0, 1, 2].map(|to| pair(rank, to)));
        assert_eq!(swapped.unwrap(), [0, 1, 2].map(|from| pair(from, rank)));
        let (round, table) = (Round::new(4).unwrap(), table(2, Combine::<f32>::Sum));
        for _ in 0..if rank == 1 { 0 } else { 2 } {
            let error = ranks.run(&round, [&table], train).unwrap_err();
            assert_eq!(
                error.to_string(),
                "rank 1 failed: it has dropped its communicator"
            );
        }
    });
}

#[test]
fn ranks_that_make_different_calls_are_all_refused() {
    on_ranks(2, |rank, ranks| {
        let (round, table) = (Round::new(4).unwrap(), table(2, Combine::<f32>::Sum));
        let refusal = match rank {
            0 => ranks.run(&round, [&table], train).unwrap_err(),
            _ => ranks.all_gather(b"").unwrap_err(),
        };
        assert!(
            refusal
                .to_string()
                .ends_with("rank 1 called `all_gather`, and rank 0 a round")
        );
        let mixed = match rank {
            0 => ranks.all_gather(b""),
            _ => ranks.all_to_all(&[vec![], vec![]]),
        };
        assert!(
            mixed
                .unwrap_err()
                .to_string()
                .contains("rank 1 called `all_to_all`")
        );
        ranks.run(&round, [&table], train).unwrap();
    });
}

#[test]
fn traffic_follows_the_rows_touched_and_not_the_table_or_the_ranks() {
    const TOUCHED: usize = 2000;
    const ROW_BYTES: usize = 64 * 4 + 8;
    for size in [2, 4, 8] {
        let sent = on_ranks(size, |_, ranks| {
            let table = AveragingProxy::new(Array2::<f32>::zeros((8 * TOUCHED, 64)));
            let outcome = ranks.run(&Round::new(size).unwrap(), [&table], |_, [table]| {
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
