//! Saves, deltas and restores, beside `torch.save` and `torch.load`, and beside steps. It needs Linux.

use std::path::Path;
use std::process::Command;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use tensorhold::embedding::{EmbeddingStore, StoreFolder, StoreFollower};
use tensorhold::ndarray::Array2;
use tensorhold_benches::report::time;

use crate::Options;
use crate::memory::{status, trim};
use crate::workload::{BAGS, DIM, Trainer, Workload, config, id_of, nanos, pool_of, quantile};

const REPEATS: usize = 7;

pub fn run(options: &Options) -> Result<()> {
    let (rows, path) = (
        options.scaled(options.saved_rows),
        Path::new(env!("CARGO_TARGET_TMPDIR")).join("saves"),
    );
    let trainer = Trainer::new(config(), rows);
    println!("| Work on {rows} rows | Result |\n|---|---|");
    let outcome = beside_torch(options, &trainer, rows, &path)
        .and_then(|()| beside_steps(&trainer, rows, &path));
    fs::remove_dir_all(&path)?;
    outcome
}

fn timed<R>(work: impl FnOnce() -> tensorhold::Result<R>) -> Result<(R, f64)> {
    let mut outcome = None;
    let nanos = nanos(|| outcome = Some(work()));
    Ok((outcome.expect("it has run")?, nanos))
}

/// An empty folder, on a disk that has nothing left to write.
fn afresh(path: &Path) -> Result<StoreFolder> {
    let _ = fs::remove_dir_all(path);
    ensure!(Command::new("sync").status()?.success(), "cannot sync");
    Ok(StoreFolder::open(path)?)
}

/// The nanoseconds of a synced `torch.save`, and of `torch.load`.
fn torch(python: &Path, rows: usize, path: &Path) -> Result<[f64; 2]> {
    afresh(path)?;
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/embedding/torch_save.py");
    let output = Command::new(python)
        .arg(script)
        .args([rows, DIM].map(|size| size.to_string()))
        .arg(path)
        .output()?;
    let said = String::from_utf8(output.stdout)?;
    let (save, load) = said
        .trim()
        .split_once(' ')
        .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())?;
    Ok([save.parse()?, load.parse()?])
}

fn beside_torch(
    options: &Options,
    Trainer { store, table }: &Trainer,
    rows: usize,
    path: &Path,
) -> Result<()> {
    let (mut samples, mut bytes, mut added) = (Vec::new(), [0; 2], 0.0_f64);
    for repeat in 0..REPEATS {
        let theirs = (options.python.as_ref())
            .map_or(Ok([f64::NAN; 2]), |python| torch(python, rows, path))?;
        let mut folder = afresh(path)?;
        trim();
        fs::write("/proc/self/clear_refs", "5")?; // Resets the peak.
        let before = status("VmHWM")?;
        let (full, save) = timed(|| folder.save(&store.snapshot()))?;
        added = added.max(status("VmHWM")? - before);
        let (_, restore) = timed(|| EmbeddingStore::restore(path))?;
        let (follower, open) = timed(|| StoreFollower::open(path))?;

        let ids = Vec::from_iter((repeat as u64..rows as u64).step_by(100).map(id_of));
        let mut writer = store.writer(0);
        writer.push(table, &ids, Array2::ones((ids.len(), DIM)).view())?;
        writer.commit().and_then(|()| store.step())?;
        let (delta, save_delta) = timed(|| folder.save(&store.snapshot()))?;
        let (_, poll) = timed(|| follower.poll())?;
        ensure!(
            full.rows == rows && !delta.is_full && delta.rows == ids.len(),
            "{full:?}, {delta:?}"
        );
        bytes = [full.bytes, delta.bytes];
        samples.push([save, restore, save_delta, open, poll, theirs[0], theirs[1]]);
    }

    let spread = |of: &dyn Fn(&[f64; 7]) -> f64| {
        [0.5, 0.0, 1.0].map(|share| quantile(&mut Vec::from_iter(samples.iter().map(of)), share))
    };
    let median = |column: usize| time(spread(&|sample| sample[column])[0]);
    let ratio = |above: usize, below: usize| {
        let [median, low, high] = spread(&|sample| sample[above] / sample[below]);
        format!("{median:.3} ({low:.3} to {high:.3})")
    };
    for (work, ours, theirs, peer) in [
        ("a full save, synced", 0, 5, "torch.save"),
        ("a restore", 1, 6, "torch.load"),
    ] {
        match options.python {
            Some(_) => println!(
                "| {work} | {}, against {} for `{peer}`: {} times as fast |",
                median(ours),
                median(theirs),
                ratio(theirs, ours)
            ),
            None => println!("| {work} | {} |", median(ours)),
        }
    }
    let share = 100.0 * bytes[1] as f64 / bytes[0] as f64;
    println!(
        "| a delta after 1% of the rows changed | {share:.2}% of the bytes; {}, {} of the time |",
        median(2),
        ratio(2, 0)
    );
    println!(
        "| a follower's first load, and that delta | {}, {} |",
        median(3),
        median(4)
    );
    let share = 100.0 * added / store.snapshot().stats(table).bytes as f64;
    println!(
        "| peak resident memory that a full save adds | {:.0} MB, {share:.1}% of the table |",
        added / 1e6
    );
    Ok(())
}

/// Each save is followed by as many steps without one.
fn beside_steps(trainer: &Trainer, rows: usize, path: &Path) -> Result<()> {
    let workload = Workload::new(rows, BAGS);
    for threads in [1, 2] {
        let (pool, mut batches) = (pool_of(threads), 0..);
        let mut step = || {
            pool.install(|| {
                nanos(|| {
                    trainer.step(
                        &workload,
                        workload.ids(batches.next().expect("there is no end")),
                    )
                })
            })
        };
        (0..20).for_each(|_| _ = step());
        let (mut ratios, mut all) = (Vec::new(), [Vec::new(), Vec::new()]);
        for _ in 0..REPEATS {
            let (mut folder, snapshot) = (afresh(path)?, trainer.store.snapshot());
            let mut during = vec![step()];
            thread::scope(|scope| {
                let saver = scope.spawn(move || folder.save(&snapshot));
                while !saver.is_finished() {
                    during.push(step());
                }
                saver.join().expect("saving does not panic")
            })?;
            let mut without = Vec::from_iter(during.iter().map(|_| step()));
            ratios.push(quantile(&mut during, 1.0) / quantile(&mut without, 1.0));
            all[0].extend(during);
            all[1].extend(without);
        }
        let [median, worst] = [0.5, 1.0].map(|share| quantile(&mut ratios, share));
        let [[usual, slowest], [usual_without, slowest_without]] =
            all.map(|mut steps| [0.5, 1.0].map(|share| time(quantile(&mut steps, share))));
        println!(
            "| the slowest step during a full save, on {threads} threads | {median:.1} times the slowest without, and {worst:.1} at worst; \
             {slowest} against {slowest_without}, with medians of {usual} and {usual_without} |"
        );
    }
    Ok(())
}
