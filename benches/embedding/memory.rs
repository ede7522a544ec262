//! Resident memory, and the steps of a table that grows or evicts. It needs Linux.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use tensorhold_benches::report::time;

use crate::Options;
use crate::workload::{BAG, BAGS, Trainer, Workload, config, id_of, nanos, pool_of, quantile};

/// FBGEMM's bytes for a row: its weights, and one sum of squares.
const FBGEMM: f64 = 260.0;

fn resident() -> Result<f64> {
    status("VmRSS")
}

/// One of the process's sizes, in bytes.
pub fn status(field: &str) -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let kilobytes: f64 = line
        .context("the status lacks a field")?
        .trim_end_matches("kB")
        .trim()
        .parse()?;
    Ok(1024.0 * kilobytes)
}

/// Has the allocator give back what it keeps of the batches' freed buffers.
#[allow(unsafe_code)]
pub fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the call has no requirement.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// All that the process gains by filling a table and training it. It runs in a process of its own.
pub fn print_resident_bytes(rows: usize) -> Result<()> {
    let (workload, pool) = (Workload::new(rows, BAGS), pool_of(2));
    trim();
    let before = resident()?;
    let trainer = pool.install(|| Trainer::new(config(), rows));
    pool.install(|| trainer.time(&workload, 0..100));
    let untrimmed = (resident()? - before) / rows as f64;
    trim();
    let bytes = (resident()? - before) / rows as f64;
    print!(
        "{bytes:.0}, {:.2} times FBGEMM's; {untrimmed:.0} with the allocator's free memory",
        bytes / FBGEMM
    );
    Ok(())
}

pub fn run(options: &Options) -> Result<()> {
    println!("| Work | Result |\n|---|---|");
    for rows in options.rows.iter().map(|&rows| options.scaled(rows)) {
        let output = Command::new(env::current_exe()?)
            .arg(format!("--resident={rows}"))
            .output()?;
        ensure!(output.status.success(), "the measurement has failed");
        println!(
            "| resident bytes for each of {rows} rows | {} |",
            String::from_utf8(output.stdout)?
        );
    }
    for bags in [BAGS, 256] {
        growth(options.scaled(10_000_000), bags);
    }
    for parked in [false, true] {
        endless(options.scaled(1_000_000), parked)?;
    }
    Ok(())
}

/// Batches of ids that have never been seen.
fn new_ids(bags: usize) -> impl Iterator<Item = Vec<u64>> {
    let size = (bags * BAG) as u64;
    (0..).map(move |batch| (batch * size..(batch + 1) * size).map(id_of).collect())
}

fn growth(rows: usize, bags: usize) {
    let (workload, trainer, pool) = (
        Workload::new(1, bags),
        Trainer::new(config(), 0),
        pool_of(1),
    );
    let batches = new_ids(bags).take(rows.div_ceil(bags * BAG));
    let step = |ids: Vec<u64>| pool.install(|| nanos(|| trainer.step(&workload, &ids)));
    let mut steps = Vec::from_iter(batches.map(step));
    let [median, slowest] = [0.5, 1.0].map(|share| quantile(&mut steps, share));
    println!(
        "| the slowest step in growing to {rows} rows, by {} ids | {}, {:.1} times the median of {} |",
        bags * BAG,
        time(slowest),
        slowest / median,
        time(median),
    );
}

fn endless(rows: usize, parked: bool) -> Result<()> {
    let (workload, pool) = (Workload::new(1, BAGS), pool_of(2));
    let before = resident()?;
    let trainer = Trainer::new(config().max_rows(rows), 0);
    let (mut batches, mut seen, mut held, mut megabytes) = (new_ids(BAGS), 0, None, Vec::new());
    for multiple in [2, 5, 10, 20, 40] {
        while seen < multiple * rows {
            let ids = batches.next().expect("there is no end");
            pool.install(|| trainer.step(&workload, &ids));
            seen += ids.len();
        }
        held = held.or(parked.then(|| trainer.store.snapshot()));
        megabytes.push(format!("{:.0}", (resident()? - before) / 1e6));
    }
    println!(
        "| resident MB under `max_rows({rows})`, after 2, 5, 10, 20 and 40 times as many ids{} | {} |",
        if parked {
            ", with a snapshot held from the first"
        } else {
            ""
        },
        megabytes.join(", "),
    );
    Ok(())
}
