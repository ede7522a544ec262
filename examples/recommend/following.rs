//! The serving process: it follows the folder that a trainer saves to.

use std::io::Write;
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use tensorhold::embedding::{StoreFollower, StoreSnapshot};

use crate::checkpoint::Identity;

const BETWEEN_POLLS: Duration = Duration::from_millis(50);

/// The trainer may start later than this process.
pub fn wait_for_a_save(
    path: &Path,
    identity: &Identity,
    report: &mut impl Write,
) -> Result<StoreFollower> {
    writeln!(report, "waiting for a save in {}", path.display())?;
    while !path.try_exists()? {
        thread::sleep(BETWEEN_POLLS);
    }
    let follower = StoreFollower::open(path)?;
    while follower.snapshot().tables().len() == 0 && !follower.poll()? {
        thread::sleep(BETWEEN_POLLS);
    }
    let checked = identity.check(&follower.snapshot());
    checked.with_context(|| format!("cannot follow {}", path.display()))?;
    Ok(follower)
}

/// Serves each step that it moves on to, and returns the run's last.
pub fn until_the_end(
    follower: &StoreFollower,
    identity: &Identity,
    mut serve: impl FnMut(&StoreSnapshot) -> Result<()>,
) -> Result<StoreSnapshot> {
    let (mut served, mut warned) = (None, None);
    loop {
        let snapshot = follower.snapshot();
        identity
            .check(&snapshot)
            .context("cannot go on following the folder")?;
        if served.replace(snapshot.step()) != served {
            serve(&snapshot)?;
        }
        if snapshot.step() == identity.steps {
            return Ok(snapshot);
        }
        drop(snapshot);
        thread::sleep(BETWEEN_POLLS);
        let error = follower.poll().err().map(|error| error.to_string());
        if let Some(error) = error.as_ref().filter(|_| error != warned) {
            eprintln!("warning: {error}; the last good save is still served");
        }
        warned = error;
    }
}
