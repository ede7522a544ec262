//! This process's place in a job that `mpirun` started, if it did.
//!
//! Every rank reads the corpus and any checkpoint. Only the first, which *leads*, writes anything.

use std::env;

use anyhow::{Result, bail, ensure};
#[cfg(feature = "mpi")]
use tensorhold::mpi::Communicator;
use tensorhold::{AveragingProxy, Round, RoundOutcome, Writer};

use crate::corpus::Corpus;
use crate::settings::Settings;

/// A signal's number.
pub type Signal = i32;

/// Where Open MPI, MPICH and Slurm put the number of processes that they started.
const SIZE_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

pub enum Ranks {
    Alone,
    #[cfg(feature = "mpi")]
    Launched(Communicator),
}

impl Ranks {
    pub fn join() -> Result<Self> {
        Self::join_in(|name| env::var(name).ok())
    }

    fn join_in(environment: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let size_in = |name| Some((name, environment(name)?.parse::<usize>().ok()?));
        let Some((variable, started)) = SIZE_VARIABLES.into_iter().find_map(size_in) else {
            return Ok(Self::Alone);
        };
        let ranks = match started {
            #[cfg(feature = "mpi")]
            2.. => Self::Launched(Communicator::world()?),
            _ => Self::Alone,
        };
        // Otherwise each process would lead, and all would write the same files.
        ensure!(
            ranks.size() == started,
            "{variable}={started} says that {started} processes were started, and they cannot \
             reach each other; build this program with `--features mpi`, and start it with the \
             launcher of that MPI, or set {variable}=1 if this process is to train alone"
        );
        Ok(ranks)
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Alone => 1,
            #[cfg(feature = "mpi")]
            Self::Launched(world) => world.size(),
        }
    }

    pub fn leads(&self) -> bool {
        match self {
            Self::Alone => true,
            #[cfg(feature = "mpi")]
            Self::Launched(world) => world.rank() == 0,
        }
    }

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

#[cfg(all(test, not(feature = "mpi")))]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_the_launchers_variable_and_its_cure_works() {
        for variable in SIZE_VARIABLES {
            let join = |size: &str| Ranks::join_in(|name| (name == variable).then(|| size.into()));
            let error = join("4").err().unwrap().to_string();
            assert!(error.starts_with(&format!("{variable}=4 ")), "{error}");
            assert!(error.contains(&format!("set {variable}=1")), "{error}");
            assert_eq!(join("1").unwrap().size(), 1);
        }
    }
}
