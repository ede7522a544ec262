//! Reads a save's files. A tensor's size has been checked against its file's length before it is allocated.

use std::ops::Range;
use std::path::Path;

use super::manifest::{File, MANIFEST, Save};
use crate::checkpoint::Options;
use crate::checkpoint::fault::{Fallible, Fault, refuse};
use crate::checkpoint::format::streamed::{Elements, Listed};
use crate::embedding::config::TableConfig;
use crate::embedding::state::{Base, Origin};
use crate::embedding::versions::shard_of;
use crate::error::Result;
use crate::holder::Snapshot;
use crate::tensor::DType;

/// A file's distinct ids, by shard and then by id.
pub(super) struct Ids(pub(super) Vec<u64>);

impl Ids {
    pub(super) fn read(file: &Listed, name: &'static str, shards: &Range<usize>) -> Fallible<Self> {
        let ids: Vec<u64> = file.vector(name, DType::U64, None)?;
        let mut ends = ids.first().into_iter().chain(ids.last());
        if !ids.is_sorted_by(|&a, &b| (shard_of(a), a) < (shard_of(b), b))
            || !ends.all(|&id| shards.contains(&shard_of(id)))
        {
            refuse!("tensor `{name}` has ids that are out of order, or not in its shards");
        }
        Ok(Self(ids))
    }

    pub(super) fn positions_of(&self, shard: usize) -> Range<usize> {
        let start_of = |shard| self.0.partition_point(|&id| shard_of(id) < shard);
        start_of(shard)..start_of(shard + 1)
    }

    pub(super) fn of(&self, shard: usize) -> &[u64] {
        &self.0[self.positions_of(shard)]
    }

    /// The steps that last wrote them, from the tensor `name` of a save of the step `newest`.
    pub(super) fn steps(
        &self,
        file: &Listed,
        name: &'static str,
        newest: u64,
    ) -> Fallible<Vec<u64>> {
        let steps: Vec<u64> = file.vector(name, DType::U64, Some(self.0.len()))?;
        match steps.iter().find(|step| !(1..=newest).contains(step)) {
            Some(step) => {
                refuse!("tensor `{name}` has the step {step}, in a save of step {newest}")
            }
            None => Ok(steps),
        }
    }

    /// Their weights, in order.
    pub(super) fn weights(&self, file: &Listed, config: &TableConfig) -> Fallible<Elements> {
        file.tensor("weights", config.dtype, Some(self.0.len()), &[config.dim])
    }
}

pub(super) fn dense(folder: &Path, file: Option<&File>) -> Result<Option<Snapshot>> {
    let options = Options::new().max_bytes(u64::MAX); // The file's length bounds them.
    let load = |file: &File| file.read(folder, |_| Ok(options.load(folder.join(&file.name))?));
    file.map(load).transpose()
}

pub(super) fn origin(save: &Save, dense: Option<&Snapshot>) -> Origin {
    let (step, metadata) = (save.step, save.metadata.clone());
    Origin {
        base: Base::new(save.id.0, dense),
        step,
        metadata,
    }
}

/// Refuses a save whose files have left a table with another number of ids than it lists.
pub(super) fn check_count(folder: &Path, table: &str, listed: usize, found: usize) -> Result<()> {
    if listed == found {
        return Ok(());
    }
    let reason = format!("it lists {listed} ids for table `{table}`, and its files give {found}");
    Err(Fault::Refused(reason).loading(&folder.join(MANIFEST)))
}
