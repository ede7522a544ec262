//! The time of a step on the standard workload.

use std::ops::Range;

use tensorhold_benches::report::{heading, row, time};
use tensorhold_benches::timing::{Samples, in_turns};

use crate::Options;
use crate::hogwild::Hogwild;
use crate::workload::{BAGS, Trainer, Workload, config, nanos, pool_of};

/// The steps in one side's turn.
const TURN: usize = 8;

/// Gives `side` the same batches for each of so many `sides`. The first step of a turn is not timed,
/// since the others have had the cache.
pub fn take_turns(
    options: &Options,
    sides: usize,
    mut side: impl FnMut(usize, Range<usize>) -> f64,
) -> Vec<Samples> {
    let mut next = vec![0; sides];
    in_turns(sides, options.scaled(21), |number| {
        let first = next[number];
        next[number] += 1 + TURN;
        side(number, first..first + 1);
        side(number, first + 1..first + 1 + TURN)
    })
}

pub fn beside_hogwild(options: &Options) {
    heading();
    for rows in options.rows.iter().map(|&rows| options.scaled(rows)) {
        let workload = Workload::new(rows, BAGS);
        let (ours, hogwild) = (Trainer::new(config(), rows), Hogwild::new(rows));
        for threads in [1, 2] {
            let pool = pool_of(threads);
            let samples = take_turns(options, 2, |side, batches| match side {
                0 => pool.install(|| ours.time(&workload, batches)),
                _ => pool.install(|| {
                    let count = batches.len() as f64;
                    nanos(|| batches.for_each(|batch| hogwild.step(&workload, batch))) / count
                }),
            });
            row(
                &format!("a step, {rows} rows"),
                threads,
                "Hogwild",
                [&samples[0], &samples[1]],
                time,
            );
        }
    }
}
