//! This process's place in a job that `mpirun` started, if it did.

use std::env;

use anyhow::{Result, ensure};
#[cfg(feature = "mpi")]
use tensorhold::mpi::Communicator;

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
