//! One save, in four exchanges among its ranks, of which there may be only one.
//!
//! 1. The ranks compare their snapshots, and say what they hold.
//! 2. Rank 0 takes its [turn](super::turn) at the folder, and tells the others the save's id and its base.
//! 3. Each writes the files of its shards, and lists them.
//! 4. Rank 0 installs the manifest, and tells the others.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::policy::{self, Holdings, Policy};
use super::rows;
use super::turn::{Files, Turn};
use crate::checkpoint::fault::{Fallible, Fault, refuse};
use crate::checkpoint::format::streamed;
use crate::embedding::ranks::{Group, describe};
use crate::embedding::saves::manifest::{
    Chain, File, Hex, MAX_STEP, MAX_TABLES, Manifest, Part, Save, SavedTable,
};
use crate::embedding::saves::settings::Settings;
use crate::embedding::state::{Base, State, TableState};
use crate::error::Result;

const MAX_METADATA_BYTES: usize = 1 << 20;

/// What one [save](crate::embedding::StoreFolder::save) wrote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SaveReport {
    /// The snapshot's step.
    pub step: u64,
    /// False for a delta.
    pub is_full: bool,
    /// The rows that it wrote, of all tables.
    pub rows: usize,
    /// The ids that it lists as removed or evicted.
    pub removed: usize,
    /// The size of its new files, without the manifest.
    pub bytes: u64,
}

pub(in crate::embedding) struct Saving<'a> {
    pub(in crate::embedding) path: &'a Path,
    pub(in crate::embedding) policy: Policy,
    pub(in crate::embedding) state: &'a State,
    /// The saves that `state` is known to have gone on from.
    pub(in crate::embedding) bases: Vec<&'a Base>,
    pub(in crate::embedding) metadata: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
struct Plan {
    id: u64,
    /// The step that a delta rests on.
    since: Option<u64>,
}

/// What rank 0 has between its turn's beginning and its end.
struct Lead {
    turn: Turn,
    manifest: Manifest,
    plan: Plan,
    /// Whether the newest chain has all its files.
    is_whole: bool,
    dense: Option<File>,
    /// The size of that, if it is new.
    dense_bytes: u64,
}

/// What one rank has written.
#[derive(Default, Deserialize, Serialize)]
struct Written {
    /// With its own counts and parts.
    tables: Vec<SavedTable>,
    rows: usize,
    removed: usize,
}

impl Saving<'_> {
    /// Also gives the base for the next delta.
    pub(in crate::embedding) fn run(self, group: &mut Group<'_>) -> Result<(SaveReport, Base)> {
        let (state, placement) = (self.state, group.placement);
        let naming = |fault: Fault| fault.saving(self.path);
        let ((), mut received) = group.begin(|messages| {
            check(state, &self.metadata).map_err(naming)?;
            state.placement.check(placement)?;
            messages[0].json(&Holdings::of(state, &self.bases));
            Ok((describe("save_across", state, true), ()))
        })?;

        let (mut lead, mut received) = group.exchange(|messages| {
            if placement.rank > 0 {
                return Ok(None);
            }
            let holdings = received
                .iter_mut()
                .map(|from| from.json())
                .collect::<Result<Vec<_>>>()?;
            let lead = self.begin_turn(&holdings).map_err(naming)?;
            messages.iter_mut().for_each(|to| to.json(&lead.plan));
            Ok(Some(lead))
        })?;

        let (plan, mut received) = group.exchange(|messages| {
            let plan = received[0].json()?;
            let written = match &mut lead {
                Some(lead) => self.write(&mut lead.turn.files, plan),
                None => Files::beside_a_turn(self.path, |files| self.write(files, plan)),
            };
            messages[0].json(&written.map_err(naming)?);
            Ok(plan)
        })?;

        let ((), mut received) = group.exchange(|messages| {
            if let Some(lead) = lead {
                let written = received
                    .iter_mut()
                    .map(|from| from.json())
                    .collect::<Result<_>>()?;
                let totals = self.commit(lead, written).map_err(naming)?;
                messages.iter_mut().for_each(|to| to.json(&totals));
            }
            Ok(())
        })?;
        let (rows, removed, bytes) = received[0].json()?;
        let (step, is_full) = (state.step(), plan.since.is_none());
        Ok((
            SaveReport {
                step,
                is_full,
                rows,
                removed,
                bytes,
            },
            Base::new(plan.id, state.dense.as_ref()),
        ))
    }

    /// Also writes the dense weights.
    fn begin_turn(&self, ranks: &[Holdings]) -> Fallible<Lead> {
        let (state, (mut turn, manifest)) = (self.state, Turn::begin(self.path)?);
        let is_whole = manifest
            .chains
            .last()
            .is_none_or(|chain| policy::is_whole(self.path, chain));
        let newest = self
            .policy
            .base_for_a_delta(&manifest, state, ranks)
            .filter(|_| is_whole);
        let plan = Plan {
            id: turn.id(),
            since: newest.map(|save| save.step),
        };

        let ours = Base::new(plan.id, state.dense.as_ref());
        let has_our_dense = |save: &&Save| {
            self.bases
                .iter()
                .any(|base| base.id == save.id.0 && base.dense == ours.dense)
        };
        let (dense, dense_bytes) = match (newest.filter(has_our_dense), &state.dense) {
            (Some(save), _) => (save.dense.clone(), 0),
            (None, None) => (None, 0),
            (None, Some(dense)) => {
                let name = File::name_for(state.step(), plan.id, "dense");
                let file = turn
                    .files
                    .write(name, |out| streamed::write_snapshot(dense, out))?;
                (Some(file.clone()), file.bytes)
            }
        };
        Ok(Lead {
            turn,
            manifest,
            plan,
            is_whole,
            dense,
            dense_bytes,
        })
    }

    fn write(&self, files: &mut Files, plan: Plan) -> Fallible<Written> {
        let mut written = Written::default();
        for state in &self.state.tables {
            let (TableState { table, stats, .. }, mut parts) = (state, Vec::new());
            rows::for_each_file(state, self.state, plan.since, |contents| {
                let shards = contents.shards.clone();
                let name = format!("{}-{:02}", table.0.number, shards.start);
                let file = files
                    .write(File::name_for(self.state.step(), plan.id, &name), |out| {
                        contents.with_tensors(table, |tensors| streamed::write(tensors, out))
                    })?;
                written.rows += contents.rows.len();
                written.removed += contents.removed.len();
                parts.push(Part { shards, file });
                Ok(())
            })?;
            written.tables.push(SavedTable {
                learning_rate: state.learning_rate,
                updates: state.updates,
                rows: stats.rows,
                waiting: stats.waiting,
                parts,
            });
        }
        Ok(written)
    }

    /// Gives the rows, the removed ids and the bytes that all `ranks` wrote.
    fn commit(&self, lead: Lead, ranks: Vec<Written>) -> Fallible<(usize, usize, u64)> {
        let Lead {
            turn,
            mut manifest,
            plan,
            is_whole,
            dense,
            dense_bytes,
        } = lead;
        let mut ranks = ranks.into_iter().enumerate();
        let (_, mut all) = ranks.next().expect("this is rank 0");
        for (rank, written) in ranks {
            (all.rows, all.removed) = (all.rows + written.rows, all.removed + written.removed);
            for (table, theirs) in all.tables.iter_mut().zip(written.tables) {
                if let Some(Part { file, .. }) =
                    theirs.parts.iter().find(|part| !part.file.is_in(self.path))
                {
                    refuse!(
                        "it lacks `{}`, which rank {rank} wrote; all ranks must share one folder",
                        file.name
                    );
                }
                (table.rows, table.waiting) =
                    (table.rows + theirs.rows, table.waiting + theirs.waiting);
                table.parts.extend(theirs.parts);
            }
        }

        let save = Save {
            id: Hex(plan.id),
            step: self.state.step(),
            metadata: self.metadata.clone(),
            tables: all.tables,
            dense,
        };
        let bytes = dense_bytes + save.parts().map(|file| file.bytes).sum::<u64>();
        let continued = manifest.chains.pop_if(|_| plan.since.is_some());
        let saves = continued
            .into_iter()
            .flat_map(|chain| chain.saves)
            .chain([save])
            .collect();
        self.policy.retain(&mut manifest.chains, is_whole);
        let tables = self
            .state
            .tables
            .iter()
            .map(|state| Settings::of(&state.table))
            .collect();
        manifest.chains.push(Chain {
            seed: self.state.seed,
            tables,
            saves,
        });
        turn.commit(&manifest)
            .map(|()| (all.rows, all.removed, bytes))
    }
}

/// Refuses what no folder can hold.
fn check(state: &State, metadata: &BTreeMap<String, String>) -> Fallible<()> {
    let bytes: usize = metadata
        .iter()
        .map(|(key, value)| key.len() + value.len())
        .sum();
    if state.is_followed {
        refuse!(
            "a follower's snapshot lacks the optimisers' state; restore the store, or export its tables"
        );
    } else if state.tables.len() > MAX_TABLES {
        refuse!(
            "a folder holds {MAX_TABLES} tables, and the store has {}",
            state.tables.len()
        );
    } else if state.step() > MAX_STEP {
        refuse!("a folder holds steps up to {MAX_STEP}");
    } else if bytes > MAX_METADATA_BYTES {
        refuse!("a save may have {MAX_METADATA_BYTES} bytes of metadata, and this one has {bytes}");
    }
    Ok(())
}
