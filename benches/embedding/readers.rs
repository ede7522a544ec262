//! What a reader costs the trainer, and what the trainer costs a reader. Each has one thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use tensorhold::ndarray::Array2;
use tensorhold_benches::report::{heading, row, time};
use tensorhold_benches::timing::in_turns;

use crate::Options;
use crate::workload::{BAGS, DIM, Trainer, Workload, config, nanos, pool_of, quantile};

/// Runs `work` while another thread repeats `company`.
fn beside<R>(mut company: impl FnMut() + Send, work: impl FnOnce() -> R) -> R {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            // ORDERING: Relaxed here and below, since no data crosses.
            while !done.load(Ordering::Relaxed) {
                company();
            }
        });
        let result = work();
        done.store(true, Ordering::Relaxed);
        result
    })
}

pub fn run(options: &Options) {
    heading();
    held_snapshots(options);
    lookups(options);
}

/// Each side has its own store, and one of them has a snapshot from before its first step.
fn held_snapshots(options: &Options) {
    let (rows, steps) = (options.scaled(5_000_000), options.scaled(100));
    let (workload, pool) = (Workload::new(rows, 256), pool_of(1));
    let trainers = [(); 3].map(|()| Trainer::new(config(), rows));
    let parked = trainers[2].store.snapshot();

    let mut next = [0; 3];
    let samples = in_turns(3, options.scaled(21), |side| {
        let (trainer, first) = (&trainers[side], next[side]);
        next[side] += steps;
        let train = || pool.install(|| trainer.time(&workload, first..first + steps));
        if side != 1 {
            return train();
        }
        let mut held = trainer.store.snapshot();
        let hold = || {
            thread::sleep(Duration::from_millis(1));
            held = trainer.store.snapshot();
        };
        beside(hold, train)
    });
    drop(parked);
    let overall = |side: usize| samples[side].mean() / samples[0].mean();
    for (side, held) in [(1, "for 1 ms at a time"), (2, "for the whole run")] {
        let work = format!(
            "a step of 256 bags, {rows} rows, a snapshot held {held} (in all, {:.2} times the time)",
            overall(side)
        );
        row(&work, 1, "no reader", [&samples[side], &samples[0]], time);
    }
}

/// A request takes a snapshot, looks up ids from the trainer's distribution, and drops the snapshot.
fn lookups(options: &Options) {
    let rows = options.scaled(1_000_000);
    let (workload, pool) = (Workload::new(rows, BAGS), pool_of(1));
    let trainer = Trainer::new(config(), rows);
    for ids in [20, 256] {
        let (mut out, mut batch) = (Array2::zeros((ids, DIM)), 0);
        let mut requests = (0..).flat_map(|batch| workload.ids(32 + batch).chunks_exact(ids));
        let mut serve = |count| {
            let mut answer = |ids| {
                let snapshot = trainer.store.snapshot();
                snapshot
                    .lookup_into(&trainer.table, ids, out.view_mut())
                    .expect("the shape fits");
            };
            Vec::from_iter(
                requests
                    .by_ref()
                    .take(count)
                    .map(|ids| nanos(|| answer(ids))),
            )
        };
        for (name, share) in [("median", 0.5), ("p99.9", 0.999)] {
            let samples = in_turns(2, options.scaled(11), |side| {
                let mut measure = || quantile(&mut serve(options.scaled(20_000)), share);
                if side == 1 {
                    return measure();
                }
                let train = || {
                    batch += 1;
                    pool.install(|| trainer.step(&workload, workload.ids(batch)));
                };
                beside(train, measure)
            });
            let work = format!("a lookup of {ids} ids during training, {name}");
            row(&work, 1, "an idle store", [&samples[0], &samples[1]], time);
        }
    }
}
