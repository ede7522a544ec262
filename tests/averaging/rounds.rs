//! Rounds: all tables or none, and the same bits on any number of threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, mpsc};
use std::thread;

use tensorhold::ndarray::{Array2, array};
use tensorhold::{Combine, Error, Result, Round, RoundStats, Writer};

use crate::support::{Dice, Table, add, assert_refused, bits, commit_add, counters, elements};

/// Runs a round of four workers that each add 1 to row 0 of both tables, and `then` do more.
fn add_ones(
    tables: &[Table; 2],
    then: impl Fn(usize, &mut [Writer<'_>; 2]) -> Result<()> + Sync,
) -> Result<RoundStats> {
    let outcome = Round::new(4)?.run(tables.each_ref(), |worker, writers| {
        writers.iter_mut().for_each(|writer| add(writer, 0, 1.0));
        then(worker, writers)
    })?;
    Ok(outcome.stats)
}

fn two_tables() -> [Table; 2] {
    [counters(2, 1), counters(2, 1)]
}

/// Asserts that the tables are still zero, and that the next round works.
fn assert_untouched(tables: &[Table; 2]) {
    assert_eq!(tables.each_ref().map(elements), [[0.0, 0.0]; 2]);
    add_ones(tables, |_, _| Ok(())).unwrap();
    assert_eq!(tables.each_ref().map(elements), [[4.0, 0.0]; 2]);
}

#[test]
fn a_round_returns_results_snapshots_and_statistics() -> Result<()> {
    let (sums, means, idle) = (
        counters(4, 1),
        Table::new(array![[0.0, 0.0]]),
        counters(1, 1),
    );
    let outcome = Round::new(3)?.run([&sums, &means, &idle], |worker, [sums, means, _]| {
        assert_eq!(sums.readable(3)?, [0.0]);
        add(sums, worker, 1.0);
        add(sums, 3, 2.0);
        add(means, 0, worker as f32);
        Ok(sums.key())
    })?;
    assert_eq!(outcome.results, [0, 1, 2]);
    let published = outcome.snapshots.each_ref().map(|table| table.as_slice());
    assert_eq!(published, [&[1.0, 1.0, 1.0, 6.0][..], &[1.0, 1.0], &[0.0]]);
    assert_eq!([&sums, &means, &idle].map(elements), published);

    let stats = outcome.stats;
    assert_eq!((stats.copies, stats.rows, stats.shared_rows), (9, 5, 2));
    assert_eq!(stats.copied_tables, 2);
    Ok(())
}

#[test]
fn a_round_refuses_a_table_in_use_and_releases_the_others() -> Result<()> {
    let tables = two_tables();
    let writer = tables[1].writer(9)?;
    let refusal = add_ones(&tables, |_, _| Ok(())).unwrap_err().to_string();
    assert!(refusal.starts_with("table 1 is busy: it has open writers"));
    drop(writer);
    commit_add(&tables[1], 9, 0, 1.0);
    assert_refused!(add_ones(&tables, |_, _| Ok(())), Error::Busy { .. });
    assert!(tables[1].discard_pending());
    let twice = Round::new(1)?.run([&tables[0], &tables[0]], |_, _| Ok(()));
    assert_refused!(twice, Error::Invalid { .. });
    assert_untouched(&tables);
    Ok(())
}

#[test]
fn during_a_round_writers_are_refused_and_readers_are_served() -> Result<()> {
    let tables = two_tables();
    add_ones(&tables, |_, _| {
        let table = &tables[1];
        assert_refused!(table.writer(9), Error::Busy { .. });
        assert_refused!(table.grow(array![[1.0]].view()), Error::Busy { .. });
        assert_refused!(add_ones(&tables, |_, _| Ok(())), Error::Busy { .. });
        assert!(!table.collapse()? && !table.discard_pending());
        assert_eq!(elements(table), [0.0, 0.0]);
        Ok(())
    })?;
    assert_eq!(tables[1].writer(9)?.readable(0)?, [4.0]);
    Ok(())
}

#[test]
fn the_lowest_workers_error_wins_even_if_it_comes_last() -> Result<()> {
    let tables = two_tables();
    let (failed, failure) = mpsc::channel();
    let failure = std::sync::Mutex::new(failure);
    let round = Round::new(2)?.with_threads(2)?;
    let outcome = round.run(tables.each_ref(), |worker, [first, _]| {
        add(first, 0, 1.0);
        match worker {
            0 => failure.lock().unwrap().recv().unwrap(),
            _ => failed.send(()).unwrap(),
        }
        Err::<(), _>(Error::other(format!("worker {worker}")))
    });
    assert_eq!(outcome.unwrap_err().to_string(), "worker 0");
    assert_untouched(&tables);
    Ok(())
}

#[test]
fn a_worker_panics_and_the_next_round_works() {
    let tables = two_tables();
    let panic = catch_unwind(AssertUnwindSafe(|| {
        add_ones(&tables, |worker, _| match worker {
            2 => panic!("mid-round"),
            _ => Ok(()),
        })
    }));
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"mid-round"));
    assert_untouched(&tables);
}

#[test]
fn a_rule_panics_and_no_table_changes() {
    let rule = Combine::custom(|row: &[f32], copies, out| {
        assert!(copies[0][0] > 0.0, "a negative copy");
        out[0] = row[0] + copies.len() as f32;
    });
    let tables = [counters(2, 1), counters(2, 1).with_rule(rule)];
    let panic = catch_unwind(AssertUnwindSafe(|| {
        add_ones(&tables, |_, [_, second]| {
            add(second, 1, -1.0);
            Ok(())
        })
    }));
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"a negative copy"));
    assert_untouched(&tables);
}

#[test]
fn one_copy_holds_a_nan_and_no_table_changes() {
    let tables = two_tables();
    let outcome = add_ones(&tables, |worker, [_, second]| {
        add(second, 1, if worker == 2 { f32::NAN } else { 1.0 });
        Ok(())
    });
    assert_refused!(
        outcome,
        Error::NotFinite {
            row: 1,
            key: Some(2),
            ..
        }
    );
    assert_untouched(&tables);
}

#[test]
fn the_last_table_overflows_and_no_table_changes() {
    let tables = two_tables();
    let outcome = add_ones(&tables, |_, [_, second]| {
        add(second, 1, f32::MAX);
        Ok(())
    });
    assert_refused!(outcome, Error::NotFinite { key: None, .. });
    assert_untouched(&tables);
}

#[test]
fn a_worker_that_swaps_its_writers_is_refused() {
    let tables = two_tables();
    let outcome = add_ones(&tables, |_, writers| {
        writers.swap(0, 1);
        Ok(())
    });
    assert_refused!(outcome, Error::Invalid { .. });
    assert_untouched(&tables);
}

#[test]
fn senseless_counts_are_errors() -> Result<()> {
    for count in [0, usize::MAX] {
        assert_refused!(Round::new(count), Error::Invalid { .. });
        assert_refused!(Round::new(1)?.with_threads(count), Error::Invalid { .. });
    }
    Ok(())
}

/// Moves each row of a random choice, by an amount that depends on the row.
fn train(writer: &mut Writer<'_>, step: u64) -> Result<()> {
    let mut dice = Dice(100 * step + writer.key());
    for _ in 0..90 {
        let (row, pull) = (dice.below(writer.nrows()), dice.fraction());
        for value in writer.writeable(row)?.iter_mut().step_by(37) {
            *value += 0.3 * (pull - *value);
        }
    }
    Ok(())
}

#[test]
fn any_number_of_threads_gives_the_bits_of_writers_taking_turns() -> Result<()> {
    // A round's copies of each table take about 1 MB, which its collapse splits among threads.
    let tables = || {
        [Combine::Mean, Combine::Sum, Combine::AdaSum]
            .map(|rule| counters(600, 500).with_rule(rule))
    };
    let (steps, workers) = (3, 6);
    let expected = tables().map(|table| {
        for step in 0..steps {
            for key in 0..workers {
                let mut writer = table.writer(key).unwrap();
                train(&mut writer, step).unwrap();
                writer.commit().unwrap();
            }
            table.collapse().unwrap();
        }
        bits(&elements(&table))
    });
    for threads in [1, 2, 7] {
        let (tables, round) = (
            tables(),
            Round::new(workers as usize)?.with_threads(threads)?,
        );
        for step in 0..steps {
            let outcome = round.run(tables.each_ref(), |_, writers| {
                writers.iter_mut().try_for_each(|w| train(w, step))
            })?;
            assert!(outcome.stats.shared_rows > 100);
        }
        let same = tables.map(|table| bits(&elements(&table))) == expected;
        assert!(same, "other bits on {threads} threads");
    }
    Ok(())
}

#[test]
fn a_split_collapse_catches_up_on_rows_and_reports_the_lowest_bad_one() -> Result<()> {
    let (table, round) = (counters(256, 1024), Round::new(2)?.with_threads(3)?);
    let add_to = |rows: &[usize], amount: fn(usize) -> f32| {
        round.run([&table], |_, [writer]| {
            rows.iter().for_each(|&row| add(writer, row, amount(row)));
            Ok(())
        })
    };
    let all: Vec<_> = (0..256).collect();
    add_to(&all, |row| row as f32)?;
    assert_eq!(add_to(&[100], |_| 0.0)?.stats.copied_tables, 0);
    for (row, values) in elements(&table).chunks(1024).enumerate() {
        assert!(values == [2.0 * row as f32; 1024], "row {row}");
    }
    let outcome = add_to(&all, |row| if row >= 127 { f32::MAX } else { 1.0 });
    assert_refused!(outcome, Error::NotFinite { row: 127, .. });
    Ok(())
}

#[test]
fn ada_sum_stays_bounded_when_32_workers_pull_one_row_to_one_target() -> Result<()> {
    let (target, round) = ([1.0, -2.0, 0.5], Round::new(32)?);
    let pull = |table: &Table| {
        round.run([table], |worker, [writer]| {
            let rate = 0.3 + 0.01 * worker as f32;
            for (value, target) in writer.writeable(0)?.iter_mut().zip(target) {
                *value += rate * (target - *value);
            }
            Ok(())
        })
    };
    let distance = |table: &Table| {
        let gaps = elements(table).into_iter().zip(target);
        gaps.map(|(x, target)| (x - target).abs()).sum::<f32>()
    };
    let table = counters(1, 3).with_rule(Combine::AdaSum);
    for _ in 0..100 {
        let before = distance(&table);
        pull(&table)?;
        assert!(distance(&table) <= before.max(1e-5));
    }
    assert!(distance(&table) <= 1e-5);

    let summed = counters(1, 3);
    let diverged = (0..100).try_for_each(|_| pull(&summed).map(drop));
    assert_refused!(diverged, Error::NotFinite { .. });
    Ok(())
}

#[test]
fn every_round_adds_one_to_all_rows_and_each_snapshot_holds_a_single_value() -> Result<()> {
    let (table, round) = (Table::new(Array2::zeros((64, 8))), Round::new(3)?);
    let reading = Barrier::new(2);
    thread::scope(|scope| {
        let trainer = scope.spawn(|| {
            reading.wait();
            for _ in 0..150 {
                round.run([&table], |_, [writer]| {
                    (0..64).for_each(|row| add(writer, row, 1.0));
                    Ok(())
                })?;
            }
            Ok(())
        });
        let mut last = 0.0;
        reading.wait();
        while !trainer.is_finished() {
            let snapshot = table.snapshot();
            let value = snapshot.as_slice()[0];
            thread::yield_now();
            assert_eq!(snapshot.as_slice(), [value; 512]);
            assert!(value >= last);
            last = value;
        }
        trainer.join().unwrap()
    })
    .map(|()| assert_eq!(elements(&table), [150.0; 512]))
}
