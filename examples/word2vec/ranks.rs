//! What the ranks of a job do together.
//!
//! Every rank reads the corpus and any checkpoint. Only the first, which *leads*, writes anything.

use anyhow::{Result, bail};
use tensorhold::{AveragingProxy, Round, RoundOutcome, Writer};

use crate::corpus::Corpus;
pub use crate::launcher::Ranks;
use crate::settings::Settings;

/// A signal's number.
pub type Signal = i32;

impl Ranks {
    pub fn run(
        &mut self,
        round: &Round,
        tables: [&AveragingProxy; 2],
        work: impl Fn(usize, &mut [Writer<'_>; 2]) -> tensorhold::Result<()> + Sync,
    ) -> tensorhold::Result<RoundOutcome<(), f32, 2>> {
        match self {
            Self::Alone => round.run(tables, work),
            #[cfg(feature = "mpi")]
            Self::Launched(world) => round.run_across(world, tables, work),
        }
    }

    /// A round compares the ranks' tables. This compares all else that decides what they do.
    pub fn check_same_run(
        &mut self,
        settings: &Settings,
        corpus: &Corpus,
        first: usize,
    ) -> Result<()> {
        if matches!(self, Self::Alone) {
            return Ok(());
        }
        let mut facts = settings.affecting_the_result();
        facts.push(("the corpus", corpus.fingerprint()));
        facts.push(("--checkpoint:", settings.checkpoint.is_some().to_string()));
        facts.push(("a checkpoint at round", first.to_string()));
        let lines = facts
            .iter()
            .map(|(name, value)| format!("{name} {value}\n"));
        let all = self.gather(lines.collect())?;
        for (rank, facts) in all.iter().enumerate() {
            if let Some((theirs, first)) = facts.lines().zip(all[0].lines()).find(|(a, b)| a != b) {
                bail!(
                    "rank {rank} has {theirs}, and rank 0 has {first}; all ranks need the same \
                     flags, corpus and checkpoint, so share or copy those files"
                );
            }
        }
        Ok(())
    }

    /// The signal that any rank has caught, so that all stop after the same round.
    pub fn first_signal(&mut self, ours: Option<Signal>) -> Result<Option<Signal>> {
        let all = self.gather(ours.map(|signal| signal.to_string()).unwrap_or_default())?;
        Ok(all.iter().find_map(|signal| signal.parse().ok()))
    }

    fn gather(&mut self, ours: String) -> Result<Vec<String>> {
        match self {
            Self::Alone => Ok(vec![ours]),
            #[cfg(feature = "mpi")]
            Self::Launched(world) => {
                let all = world.all_gather(ours.as_bytes())?.into_iter();
                Ok(all.map(String::from_utf8).collect::<Result<_, _>>()?)
            }
        }
    }
}
