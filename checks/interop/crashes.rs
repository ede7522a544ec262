//! Kills a trainer that saves, fills its disk, and follows it from another process.
//!
//!     store-crashes check FOLDER FOLDER_ON_A_SMALL_DISK
//!
//! That starts this program again as `train FOLDER LAST_STEP` and as `follow FOLDER`. A folder whose path has
//! `/bucket` in it keeps the rules of a mounted bucket.
//!
//! For a check that stops a save at each system call, `save FOLDER` makes a full save of the next step, and
//! `inspect FOLDER` verifies the folder and prints what it restores to.

#[path = "../../tests/common/bucket.rs"]
mod bucket;
#[path = "../../tests/store_folder/run.rs"]
mod run;

use std::io::{self, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Result, bail, ensure};
use tensorhold::checkpoint::Saver;
use tensorhold::embedding::{EmbeddingStore, StoreFolder, StoreFollower, StoreSnapshot};

use crate::run::{Run, digest};

const RUN: Run = Run(4000);
const KILLS: usize = 200;
const FULL_DISKS: usize = 20;

fn main() -> Result<()> {
    match &Vec::from_iter(env::args().skip(1))[..] {
        [mode, path, last] if mode == "train" => train(path.as_ref(), last.parse()?),
        [mode, path] if mode == "follow" => follow(path.as_ref()),
        [mode, path] if mode == "save" => {
            let store = EmbeddingStore::restore(path)?;
            Run(16).step(&store)?;
            StoreFolder::open(path)?
                .max_deltas(0)
                .keep_older(0)
                .save(&store.snapshot())?;
            Ok(())
        }
        [mode, path] if mode == "inspect" => {
            let (report, restored) = (
                StoreFolder::open(path)?.verify()?,
                EmbeddingStore::restore(path)?.snapshot(),
            );
            ensure!(report.damaged.is_empty(), "{:?}", report.damaged);
            println!("{} {}", restored.step(), digest(&restored));
            Ok(())
        }
        [mode, path, small] if mode == "check" => {
            let mut unbroken = Unbroken {
                store: RUN.start()?,
                digests: Vec::new(),
            };
            kill(path.as_ref(), &mut unbroken)?;
            fill(small.as_ref(), &mut unbroken)
        }
        _ => bail!("usage: store-crashes check FOLDER FOLDER_ON_A_SMALL_DISK"),
    }
}

/// Saves as often as it can, beside its steps.
fn train(path: &Path, last: u64) -> Result<()> {
    let mut folder = StoreFolder::open(path)?.max_deltas(3).keep_older(0);
    let store = match folder.steps()?.is_empty() {
        true => RUN.start()?,
        false => EmbeddingStore::restore(path)?,
    };
    println!(); // Tells the checker that it has started.
    let save = |snapshot| {
        _ = folder
            .save(&snapshot)
            .inspect_err(|error| eprintln!("{error}"))
    };
    Saver::scope(Duration::ZERO, save, |saver| {
        (store.snapshot().step()..last)
            .try_for_each(|_| RUN.step(&store).map(|()| saver.offer(store.snapshot())))
    })?;
    folder.save_with(&store.snapshot(), [("last", "yes")])?;
    Ok(())
}

/// Prints the step and the digest of what a reader gets, while this thread polls.
fn follow(path: &Path) -> Result<()> {
    let (follower, pause) = (StoreFollower::open(path)?, Duration::from_millis(2));
    let is_last = |snapshot: &StoreSnapshot| snapshot.metadata().contains_key("last");
    thread::scope(|scope| {
        scope.spawn(|| {
            loop {
                let snapshot = follower.snapshot();
                if snapshot.tables().len() > 0 {
                    println!("{} {}", snapshot.step(), digest(&snapshot));
                }
                if is_last(&snapshot) {
                    return;
                }
                thread::sleep(pause);
            }
        });
        while !is_last(&follower.snapshot()) {
            if let Err(error) = follower.poll() {
                eprintln!("{error}");
                std::process::exit(1);
            }
            thread::sleep(pause);
        }
    });
    Ok(())
}

/// The run that is never stopped.
struct Unbroken {
    store: EmbeddingStore,
    digests: Vec<u64>,
}

impl Unbroken {
    fn check(&mut self, step: u64, found: u64) -> Result<()> {
        while self.digests.len() as u64 <= step {
            self.digests.push(digest(&self.store.snapshot()));
            RUN.step(&self.store)?;
        }
        ensure!(
            found == self.digests[step as usize],
            "step {step} is not the unbroken run's"
        );
        Ok(())
    }

    /// Returns the step that the folder restores to.
    fn check_folder(&mut self, path: &Path) -> Result<u64> {
        let restored = EmbeddingStore::restore(path)?.snapshot();
        self.check(restored.step(), digest(&restored))
            .map(|()| restored.step())
    }

    /// Resumes the run for some more steps, to its end.
    fn check_ending(&mut self, path: &Path) -> Result<u64> {
        let last = self.check_folder(path)? + 30;
        ensure!(
            trainer(path, last)?.wait()?.success() && self.check_folder(path)? == last,
            "the run did not end"
        );
        ensure!(
            unlisted_files(path)?.is_empty(),
            "it left files that no save needs"
        );
        Ok(last)
    }
}

fn trainer(path: &Path, last: u64) -> io::Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    command
        .arg("train")
        .arg(path)
        .arg(last.to_string())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
}

/// The files of saves that the last manifest does not list. A save has some from its first file until it takes effect.
fn unlisted_files(path: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::from_iter(
        fs::read_dir(path)?
            .flatten()
            .flat_map(|file| file.file_name().into_string()),
    );
    let last = names
        .iter()
        .filter(|name| name.starts_with("manifest-"))
        .max();
    let manifest = last
        .and_then(|name| fs::read_to_string(path.join(name)).ok())
        .unwrap_or_default();
    names.retain(|name| name.starts_with('0') && !manifest.contains(name));
    Ok(names)
}

fn kill(path: &Path, unbroken: &mut Unbroken) -> Result<()> {
    StoreFolder::open(path)?.save(&RUN.start()?.snapshot())?;
    let log = path.with_extension("served");
    let mut follower = Command::new(env::current_exe()?)
        .arg("follow")
        .arg(path)
        .stdout(fs::File::create(&log)?)
        .spawn()?;
    let outcome = kill_repeatedly(path, unbroken).inspect_err(|_| _ = follower.kill());
    let (status, last) = (follower.wait()?, outcome?);
    ensure!(status.success(), "the follower has failed");

    let mut steps = Vec::new();
    for line in fs::read_to_string(log)?.lines() {
        let (step, digest) = line.split_once(' ').unwrap_or_default();
        unbroken.check(step.parse()?, digest.parse()?)?;
        steps.push(step.parse::<u64>()?);
    }
    ensure!(
        steps.is_sorted() && steps.last() == Some(&last),
        "the follower went back, or did not end on the last step"
    );
    let served = steps.len();
    steps.dedup();
    println!(
        "follower: {served} snapshots of {} steps, each the unbroken run's, to the last",
        steps.len()
    );
    Ok(())
}

fn kill_repeatedly(path: &Path, unbroken: &mut Unbroken) -> Result<u64> {
    let mut inside = 0;
    for kill in 0..KILLS {
        let before = unlisted_files(path)?;
        let mut trainer = trainer(path, u64::MAX)?;
        // Most kills are timed from the end of the restore, however slow the machine is.
        if fastrand::u8(..10) > 0 {
            trainer
                .stdout
                .as_mut()
                .expect("it is piped")
                .read_exact(&mut [0])?;
        }
        thread::sleep(Duration::from_micros(fastrand::u64(..100_000)));
        let is_saving = || {
            Ok::<_, io::Error>(
                unlisted_files(path)?
                    .iter()
                    .any(|name| !before.contains(name)),
            )
        };
        // How much of its time a trainer spends saving depends on the disk, so half of the kills wait for that.
        while kill % 2 == 0 && !is_saving()? && trainer.try_wait()?.is_none() {
            thread::sleep(Duration::from_micros(fastrand::u64(..400)));
        }
        trainer.kill()?;
        let said = trainer.wait_with_output()?.stderr;
        ensure!(said.is_empty(), "{}", String::from_utf8_lossy(&said));
        inside += usize::from(is_saving()?);
        unbroken.check_folder(path)?;
    }
    let last = unbroken.check_ending(path)?;
    println!(
        "{KILLS} kills, {inside} inside a save: each folder restored, and step {last} is the unbroken run's"
    );
    ensure!(3 * inside >= KILLS, "too few were inside a save");
    Ok(last)
}

fn fill(path: &Path, unbroken: &mut Unbroken) -> Result<()> {
    ensure!(
        trainer(path, 10)?.wait()?.success(),
        "the disk is too small"
    );
    let mut failures = 0;
    for _ in 0..FULL_DISKS {
        let mut ballast = fs::File::create(path.with_file_name("ballast"))?;
        let filled = io::copy(&mut io::repeat(1).take(1 << 28), &mut ballast);
        ensure!(
            filled.is_err_and(|error| error.kind() == io::ErrorKind::StorageFull),
            "the disk is too large"
        );
        ballast.set_len(ballast.metadata()?.len() - fastrand::u64(..2_000_000))?;
        let said = trainer(path, unbroken.check_folder(path)? + 10)?
            .wait_with_output()?
            .stderr;
        failures += String::from_utf8(said)?.matches("No space left").count();
        unbroken.check_folder(path)?;
    }
    fs::remove_file(path.with_file_name("ballast"))?;
    let last = unbroken.check_ending(path)?;
    println!(
        "{FULL_DISKS} full disks, {failures} failed saves: each folder restored, and step {last} is the unbroken run's"
    );
    ensure!(failures > 0, "no save failed");
    Ok(())
}
