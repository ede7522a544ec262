//! Saving while training, and resuming. A step's number gives its place in the data, so the store is all the state.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use tensorhold::checkpoint::Saver;
use tensorhold::embedding::{EmbeddingStore, StoreFolder, StoreSnapshot};

use crate::digest::Digest;
use crate::ratings::Ratings;
use crate::settings::Settings;

/// All that a run's result depends on, which is saved as metadata and compared.
pub struct Identity {
    pub entries: [(&'static str, String); 8],
    /// Those of the whole run.
    pub steps: u64,
}

impl Identity {
    pub fn new(settings: &Settings, ratings: &Ratings, steps: u64) -> Self {
        let numbers = (ratings.all.iter())
            .flat_map(|rating| [rating.user, rating.item, rating.value.to_bits().into()]);
        let entries = [
            (
                "ratings",
                Digest::of_bytes(numbers.flat_map(u64::to_le_bytes)).to_string(),
            ),
            ("--workers", settings.workers.to_string()),
            ("--epochs", settings.epochs.to_string()),
            ("--batch", settings.batch.to_string()),
            ("--dim", settings.dim.to_string()),
            ("--lr", settings.lr.to_string()),
            ("--regularisation", settings.regularisation.to_string()),
            ("--seed", settings.seed.to_string()),
        ];
        Self { entries, steps }
    }

    /// Refuses a save of another run.
    pub fn check(&self, saved: &StoreSnapshot) -> Result<()> {
        let differences = self.entries.iter().filter_map(|(key, ours)| {
            let theirs = saved.metadata().get(*key).map_or("nothing", String::as_str);
            (theirs != ours).then(|| format!("\n  {key}: {theirs} in the folder, {ours} now"))
        });
        let differences = String::from_iter(differences);
        ensure!(
            differences.is_empty(),
            "it has another run{differences}\nRepeat that run's ratings and flags, or name another folder"
        );
        Ok(())
    }
}

pub struct Checkpoint<'a> {
    path: &'a Path,
    folder: StoreFolder,
    identity: &'a Identity,
    interval: Duration,
}

impl<'a> Checkpoint<'a> {
    pub fn open(path: &'a Path, identity: &'a Identity, settings: &Settings) -> Result<Self> {
        let (folder, interval) = (StoreFolder::open(path)?, settings.checkpoint_every);
        Ok(Self {
            path,
            folder,
            identity,
            interval,
        })
    }

    /// This run's store, if the folder has a save.
    pub fn restore(&self) -> Result<Option<EmbeddingStore>> {
        if self.folder.steps()?.is_empty() {
            return Ok(None);
        }
        let store = EmbeddingStore::restore(self.path)?;
        let checked = self.identity.check(&store.snapshot());
        checked.with_context(|| format!("cannot resume from {}", self.path.display()))?;
        Ok(Some(store))
    }

    /// Runs `train`, which calls back after each step, and saves before it, beside it and after it.
    pub fn save_during(
        &mut self,
        store: &EmbeddingStore,
        bar: &ProgressBar,
        caught: impl Fn() -> Option<i32>,
        train: impl FnOnce(&mut dyn FnMut() -> Option<i32>) -> Result<Option<i32>>,
    ) -> Result<Option<i32>> {
        let mut save = |snapshot| {
            self.folder
                .save_with(&snapshot, self.identity.entries.clone())
        };
        // Only a real save shows that the folder is writable.
        save(store.snapshot())?;
        let save_or_warn = |snapshot| {
            if let Err(error) = save(snapshot) {
                let _ = bar.suspend(|| {
                    writeln!(
                        io::stderr(),
                        "warning: {error}; the next save will try again"
                    )
                });
            }
        };
        let signal = Saver::scope(self.interval, save_or_warn, |saver| {
            train(&mut || {
                saver.offer(store.snapshot());
                caught()
            })
        })?;
        save(store.snapshot())?;
        Ok(signal)
    }
}
