//! The time of a step on the standard workload.

use std::ops::Range;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tensorhold::embedding::{DType, Optimizer, TableConfig};
use tensorhold_benches::report::{heading, row, time};
use tensorhold_benches::timing::{Samples, in_turns};

use crate::Options;
use crate::hogwild::Hogwild;
use crate::peer::Peer;
use crate::workload::{BAGS, Trainer, Workload, config, nanos, pool_of};

/// The steps in one side's turn.
const TURN: usize = 8;

/// Gives `side` the same batches for each of so many `sides`. The first step of a turn is not timed,
/// since the others have had the cache.
fn take_turns(
    options: &Options,
    sides: usize,
    mut side: impl FnMut(usize, Range<usize>) -> f64,
) -> Vec<Samples> {
    let mut next = vec![0; sides];
    in_turns(sides, options.scaled(21), |number| {
        // OpenMP's threads spin for a while after a peer's turn.
        thread::sleep(Duration::from_millis(options.scaled(250) as u64));
        let first = next[number];
        next[number] += 1 + TURN;
        side(number, first..first + 1);
        side(number, first + 1..first + 1 + TURN)
    })
}

pub fn beside_peers(options: &Options) -> Result<()> {
    heading();
    for rows in options.rows.iter().map(|&rows| options.scaled(rows)) {
        let workload = Workload::new(rows, BAGS);
        let (ours, hogwild) = (Trainer::new(config(), rows), Hogwild::new(rows));
        for threads in [1, 2] {
            let (pool, mut names, mut peers) = (pool_of(threads), vec!["Hogwild"], Vec::new());
            if let Some(python) = &options.python {
                for name in ["FBGEMM", "PyTorch"] {
                    peers.push(Peer::start(python, name, &workload, threads)?);
                    names.push(name);
                }
            }
            let samples = take_turns(options, 1 + names.len(), |side, batches| match side {
                0 => pool.install(|| ours.time(&workload, batches)),
                1 => pool.install(|| {
                    let count = batches.len() as f64;
                    nanos(|| batches.for_each(|batch| hogwild.step(&workload, batch))) / count
                }),
                _ => peers[side - 2].time(batches).expect("the peer answers"),
            });
            for (name, theirs) in names.iter().zip(&samples[1..]) {
                row(
                    &format!("a step, {rows} rows"),
                    threads,
                    name,
                    [&samples[0], theirs],
                    time,
                );
            }
        }
    }
    Ok(())
}

pub fn settings(options: &Options) {
    let rows = options.scaled(1_000_000);
    let settings: [(&str, TableConfig); 8] = [
        ("the standard table", config()),
        ("SGD", config().optimizer(Optimizer::sgd(1e-4))),
        ("Adagrad", config().optimizer(Optimizer::adagrad(0.01))),
        ("Adam", config().optimizer(Optimizer::adam(0.01))),
        ("F16", config().dtype(DType::F16)),
        ("BF16", config().dtype(DType::BF16)),
        ("`max_rows`, not reached", config().max_rows(2 * rows)),
        (
            "`admit_after`, and `max_rows` of a tenth",
            config().admit_after(2).max_rows(rows / 10),
        ),
    ];
    let (workload, pool) = (Workload::new(rows, BAGS), pool_of(1));
    let trainers = settings
        .each_ref()
        .map(|(_, config)| Trainer::new(config.clone(), rows));
    let samples = take_turns(options, trainers.len(), |side, batches| {
        pool.install(|| trainers[side].time(&workload, batches))
    });
    heading();
    for ((name, _), ours) in settings.iter().zip(&samples).skip(1) {
        row(
            &format!("a step with {name}"),
            1,
            settings[0].0,
            [ours, &samples[0]],
            time,
        );
    }
}
