//! Eight workers each add to 10,000 rows, and then the table takes the mean of the copies.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rayon::ThreadPoolBuilder;
use rayon::prelude::*;
use tensorhold::ndarray::Array2;
use tensorhold::{AveragingProxy, Round, RoundStats};
use tensorhold_benches::race::Race;
use tensorhold_benches::report::Report;
use tensorhold_benches::workloads::zipf;

const ROWS: usize = 100_000;
const WIDTH: usize = 100;
const WORKERS: usize = 8;
pub const WRITES: usize = 10_000;

/// For each round, the rows that each worker writes.
pub type Rounds = Vec<Vec<Vec<usize>>>;

/// Several different rounds, so that a cache cannot hold the one that comes next.
pub fn rounds(workers: usize, rows: usize) -> Rounds {
    let round = |round| {
        (0..workers)
            .map(|worker| zipf(rows, WRITES, round * workers + worker))
            .collect()
    };
    (0..4).map(round).collect()
}

#[inline]
fn train(row: &mut [f32]) {
    row.iter_mut().for_each(|value| *value += 0.001);
}

/// deeplearning4j's design: one lock over ordered maps from row and key to a copy.
struct Original {
    table: Vec<f32>,
    copies: Mutex<BTreeMap<usize, BTreeMap<usize, Vec<f32>>>>,
}

impl Original {
    fn write(&self, row: usize, key: usize) {
        let mut copies = self.copies.lock().unwrap();
        let copy = copies.entry(row).or_default().entry(key);
        train(copy.or_insert_with(|| self.table[row * WIDTH..][..WIDTH].to_vec()));
    }

    fn collapse(&mut self) {
        for (row, copies) in std::mem::take(self.copies.get_mut().unwrap()) {
            let out = &mut self.table[row * WIDTH..][..WIDTH];
            out.fill(0.0);
            for copy in copies.values() {
                out.iter_mut()
                    .zip(copy)
                    .for_each(|(sum, value)| *sum += value);
            }
            out.iter_mut().for_each(|sum| *sum /= copies.len() as f32);
        }
    }
}

fn nanos(time: Duration, count: usize) -> f64 {
    time.as_secs_f64() * 1e9 / count as f64
}

/// The statistics of each of `rounds`.
fn stats(race: Race, table: &AveragingProxy, rounds: &Rounds) -> Vec<RoundStats> {
    let round = Round::new(rounds[0].len())
        .and_then(|round| round.with_threads(race.threads))
        .unwrap();
    let run = |rows: &Vec<Vec<usize>>| {
        let outcome = round.run([table], |worker, [writer]| {
            rows[worker]
                .iter()
                .try_for_each(|&row| writer.writeable(row).map(train))
        });
        outcome.unwrap().stats
    };
    rounds.iter().map(run).collect()
}

/// The time for each write, with its share of the collapse.
pub fn ours(race: Race, table: &AveragingProxy, rounds: &Rounds) -> f64 {
    let times = stats(race, table, rounds)
        .into_iter()
        .map(|stats| stats.work_time + stats.collapse_time);
    nanos(times.sum(), rounds.len() * rounds[0].len() * WRITES)
}

fn original(race: Race, table: &mut Original, rounds: &Rounds) -> f64 {
    let pool = ThreadPoolBuilder::new()
        .num_threads(race.threads)
        .build()
        .unwrap();
    let start = Instant::now();
    for round in rounds {
        let work =
            |(key, rows): (usize, &Vec<usize>)| rows.iter().for_each(|&row| table.write(row, key));
        pool.install(|| round.par_iter().enumerate().for_each(work));
        table.collapse();
    }
    nanos(start.elapsed(), rounds.len() * WORKERS * WRITES)
}

pub fn run(report: &Report) {
    let table = &AveragingProxy::new(Array2::from_elem((ROWS, WIDTH), 1.0));
    let (copies, spread, hot) = (
        Mutex::default(),
        &rounds(WORKERS, ROWS),
        &rounds(WORKERS, 1),
    );
    let theirs = &Mutex::new(Original {
        table: vec![1.0; ROWS * WIDTH],
        copies,
    });
    for (which, rounds) in [("Zipf rows", spread), ("one hot row", hot)] {
        report.compare(
            &format!("Row writes and collapse, {which}"),
            &[
                ("ours", &|race| ours(race, table, rounds)),
                ("one mutex, ordered maps", &|race| {
                    original(race, &mut theirs.lock().unwrap(), rounds)
                }),
            ],
        );
    }

    // No store can be quicker than this, which bounds its lead over the mutex.
    let alone = |race: Race| {
        race.run(|_| {
            let mut row = vec![1.0; WIDTH];
            move || {
                (0..WRITES).for_each(|_| train(black_box(&mut row)));
                WRITES
            }
        })
    };
    report.compare_on(
        1,
        "Row writes and collapse, one hot row",
        &[
            ("ours", &|race| ours(race, table, hot)),
            ("the additions alone", &alone),
        ],
    );

    // Both costs are for one row's bytes. The memcpy is of all the copies in a round, at once.
    let collapse = |race| {
        let stats = stats(race, table, spread);
        let time = stats.iter().map(|stats| stats.collapse_time).sum();
        nanos(time, stats.iter().map(|stats| stats.copies).sum())
    };
    let copies = stats(
        Race {
            threads: 1,
            length: Duration::ZERO,
        },
        table,
        spread,
    )[0]
    .copies;
    let buffers = Mutex::new([vec![1.0_f32; copies * WIDTH], vec![2.0; copies * WIDTH]]);
    let memcpy = |_| {
        let ([from, to], start) = (&mut *buffers.lock().unwrap(), Instant::now());
        black_box(to).copy_from_slice(black_box(from));
        nanos(start.elapsed(), copies)
    };
    report.compare(
        "Collapse, Zipf rows",
        &[("ours", &collapse), ("memcpy on one thread", &memcpy)],
    );
}
