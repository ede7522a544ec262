//! Makes one save, in four rounds of messages among the ranks. A store in one process follows the
//! same steps as a single rank.
//!
//! 1. The ranks check that their snapshots agree, and each sends its [`Holdings`] to rank 0.
//! 2. Rank 0 [claims](super::claim) the folder, begins a [turn](super::turn), and sends its
//!    [`Plan`] to all ranks.
//! 3. Each rank writes the files of its shards, and sends the list of them to rank 0.
//! 4. Rank 0 adds the manifest, and sends the totals to all ranks.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::claim::Claim;
use super::files::Files;
use super::policy::{self, Holdings, Policy};
use super::rows::{self, PartRows};
use super::turn::Turn;
use crate::checkpoint::Options;
use crate::checkpoint::fault::{Fallible, Fault, refuse};
use crate::checkpoint::format::streamed;
use crate::embedding::placement::Placement;
use crate::embedding::ranks::StoreDescription;
use crate::embedding::saves::format::{
    Contents, File, Hex, Listing, MAX_STEP, Manifest, Part, Save, SavedTable, Settings, Tag,
    manifest_name,
};
use crate::embedding::state::{Base, State, TableState};
use crate::embedding::versions::Step;
use crate::error::Result;
use crate::ranks::{Group, Transport};

const MAX_METADATA_BYTES: usize = 1 << 20;

/// What one [save](crate::embedding::StoreFolder::save) wrote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SaveReport {
    /// The snapshot's step.
    pub step: u64,
    /// True for a full save, and false for a delta.
    pub is_full: bool,
    /// The number of rows that were written, over all tables.
    pub rows: usize,
    /// The number of ids that the save lists as removed or evicted.
    pub removed: usize,
    /// The size of the new files of rows and of dense weights.
    pub bytes: u64,
    /// The step of an earlier save that this one found to have a damaged or missing file. This save
    /// is then full, so it does not depend on that file.
    /// [`verify`](crate::embedding::StoreFolder::verify) names the file, and tells which steps can
    /// still be restored.
    pub damaged_step: Option<u64>,
}

/// The inputs of one save.
pub(in crate::embedding) struct Saving<'a> {
    pub(in crate::embedding) path: &'a Path,
    pub(in crate::embedding) policy: Policy,
    pub(in crate::embedding) overwrite: bool,
    /// Whether the store is known to have saved to this folder before.
    pub(in crate::embedding) has_saved: bool,
    pub(in crate::embedding) state: &'a State,
    /// The saves that this store wrote or was restored from, which a delta can be based on.
    pub(in crate::embedding) bases: Vec<&'a Base>,
    pub(in crate::embedding) metadata: BTreeMap<String, String>,
}

/// Rank 0's decisions about a save, which it sends to all ranks.
#[derive(Clone, Copy, Deserialize, Serialize)]
struct Plan {
    tag: Tag,
    /// The number of the newest manifest, which all ranks must be able to see.
    manifest: u64,
    /// For a delta: the step of the save that it is based on, and the first table number that this
    /// base does not cover.
    base: Option<(u64, usize)>,
    damaged_step: Option<u64>,
}

impl Plan {
    /// The step since which the changes to a `table` are written, or `None` if all of its rows are.
    fn since(self, table: usize) -> Option<Step> {
        self.base
            .filter(|&(_, tables)| table < tables)
            .map(|(step, _)| Step::new(step))
    }
}

/// The state that rank 0 keeps from the beginning of its turn until the commit.
struct Lead<'a> {
    turn: Turn<'a>,
    manifest: Manifest,
    plan: Plan,
    /// An earlier save's file of dense weights, if it has the snapshot's weights and can be reused.
    dense: Option<File>,
}

/// What one rank has written.
#[derive(Default, Deserialize, Serialize)]
struct Written {
    files: Vec<File>,
    /// For each table, the rank's counts of rows and of waiting ids, and its parts.
    tables: Vec<([usize; 2], Vec<Part>)>,
    rows: usize,
    removed: usize,
}

/// Options for writing a file without embedded checksums, since the manifest has the checksums of a
/// save's files.
fn plain() -> Options {
    Options::new().skip_checksums(true)
}

impl<'a> Saving<'a> {
    /// Makes the save, and returns its report and the [`Base`] for the next delta.
    pub(in crate::embedding) fn run(
        self,
        transport: &mut dyn Transport,
    ) -> Result<(SaveReport, Base)> {
        let (state, placement) = (self.state, Placement::of(transport)?);
        let mut group = Group::new(transport)?;
        let naming = |fault: Fault| fault.saving(self.path);
        let ((), received) = group.begin("save_across", |messages| {
            check(state, &self.metadata).map_err(naming)?;
            state.placement.check(placement)?;
            messages[0].json(&Holdings::of(state, &self.bases));
            Ok((StoreDescription::new(state, true), ()))
        })?;

        let (lead, received) = group.exchange(|messages| {
            if placement.rank > 0 {
                return Ok(None);
            }
            let holdings = received
                .iter()
                .map(|from| from.json())
                .collect::<Result<Vec<_>>>()?;
            let lead = self.begin_turn(&holdings).map_err(naming)?;
            messages.iter_mut().for_each(|to| to.json(&lead.plan));
            Ok(Some(lead))
        })?;

        let (plan, received) = group.exchange(|messages| {
            let plan = received[0].json()?;
            messages[0].json(&self.write(plan).map_err(naming)?);
            Ok(plan)
        })?;

        let ((), received) = group.exchange(|messages| {
            if let Some(lead) = lead {
                let written = received
                    .iter()
                    .map(|from| from.json())
                    .collect::<Result<_>>()?;
                let totals = self.commit(lead, written).map_err(naming)?;
                messages.iter_mut().for_each(|to| to.json(&totals));
            }
            Ok(())
        })?;
        let (rows, removed, bytes) = received[0].json()?;
        let report = SaveReport {
            step: state.step().get(),
            is_full: plan.base.is_none(),
            rows,
            removed,
            bytes,
            damaged_step: plan.damaged_step,
        };
        Ok((report, Base::new(plan.tag.id, state)))
    }

    /// On rank 0, claims the folder, begins a turn, and chooses between a delta and a full save.
    fn begin_turn(&self, ranks: &[Holdings]) -> Fallible<Lead<'a>> {
        let (folder, state) = (self.path, self.state);
        let claim = Claim {
            folder,
            identity: state.identity,
            overwrite: self.overwrite,
            has_saved: self.has_saved,
        };
        let newest = claim.make()?;
        let turn = Turn::after(folder, &newest)?;

        let chain = newest.manifest.chains.last().map_or(&[][..], Vec::as_slice);
        let base = self.policy.base_for_a_delta(&newest, state.step(), ranks);
        let damaged_step = match policy::find_missing(folder, chain) {
            None if base.is_some() => policy::find_damaged(folder, chain)?,
            missing => missing,
        };
        let base = base.filter(|_| damaged_step.is_none());
        let plan = Plan {
            tag: turn.tag,
            manifest: newest.number,
            base: base.map(|(save, tables)| (save.step, tables)),
            damaged_step,
        };

        let ours = Base::new(plan.tag.id, state).dense;
        let has_our_dense = |save: &&Save| {
            self.bases
                .iter()
                .any(|base| base.id == save.id.0 && base.dense == ours)
        };
        let dense = base
            .map(|(save, _)| save)
            .filter(has_our_dense)
            .and_then(|save| save.dense.clone());
        Ok(Lead {
            turn,
            manifest: newest.manifest,
            plan,
            dense,
        })
    }

    /// Writes this rank's rows.
    fn write(&self, plan: Plan) -> Fallible<Written> {
        let (state, rank) = (self.state, self.state.placement.rank);
        if rank > 0 && Listing::of(self.path)?.highest() < plan.manifest {
            refuse!(
                "it lacks rank 0's `{}`; all ranks must share one folder",
                manifest_name(plan.manifest)
            );
        }
        let counts = state.tables.iter().map(|table| {
            (
                [table.progress.stats.rows, table.progress.stats.waiting],
                Vec::new(),
            )
        });
        let mut written = Written {
            tables: counts.collect(),
            ..Written::default()
        };
        let mut files = Files::new(self.path, plan.tag);
        let write = |parts: &[PartRows<'_>]| {
            let (tensors, file) = (
                Vec::from_iter(parts.iter().flat_map(PartRows::tensors)),
                written.files.len(),
            );
            let ending = format!("rows-{rank}-{file}.safetensors");
            written
                .files
                .push(files.write(state.step().get(), &ending, |out| {
                    streamed::write(&tensors, &plain(), out)
                })?);
            for part in parts {
                let shards = part.shards.clone();
                written.tables[part.position].1.push(Part { shards, file });
                written.rows += part.rows.len();
                written.removed += part.removed.len();
            }
            Ok(())
        };
        rows::for_each_file(state, |table| plan.since(table), write)?;
        files.finish().map(|()| written)
    }

    /// On rank 0, writes the dense weights and the list of tables, and commits the new manifest.
    /// Returns the numbers of rows, of removed ids and of bytes that all `ranks` wrote.
    fn commit(&self, lead: Lead<'_>, ranks: Vec<Written>) -> Fallible<(usize, usize, u64)> {
        let (
            Lead {
                turn,
                mut manifest,
                plan,
                mut dense,
            },
            state,
        ) = (lead, self.state);
        let saved = |state: &TableState| SavedTable {
            settings: Settings::of(state.table.name(), &state.storage.setup),
            next_settings: (state.wanted.as_ref())
                .map(|setup| Settings::of(state.table.name(), setup)),
            restarts_optimizer: state.setup().restarts != state.storage.setup.restarts,
            pauses: state.progress.clock.saved_pauses(),
            traffic: [
                state.progress.traffic.since.get(),
                state.progress.traffic.ids,
            ],
            is_full: plan.since(state.table.0.number).is_none(),
            learning_rate: state.learning_rate,
            updates: state.progress.updates,
            rows: 0,
            waiting: 0,
            parts: Vec::new(),
        };
        let mut tables = Vec::from_iter(state.tables.iter().map(saved));
        let mut all = Written::default();
        for written in ranks {
            for (table, ([rows, waiting], parts)) in tables.iter_mut().zip(written.tables) {
                (table.rows, table.waiting) = (table.rows + rows, table.waiting + waiting);
                let renumber = |part: Part| Part {
                    file: all.files.len() + part.file,
                    ..part
                };
                table.parts.extend(parts.into_iter().map(renumber));
            }
            all.files.extend(written.files);
            (all.rows, all.removed) = (all.rows + written.rows, all.removed + written.removed);
        }

        let (mut files, step) = (turn.files(), state.step().get());
        let mut bytes = all.files.iter().map(|file| file.bytes).sum();
        if let (None, Some(weights)) = (&dense, &state.dense) {
            let file = files.write(step, "dense.safetensors", |out| {
                streamed::write_snapshot(weights, &plain(), out)
            })?;
            bytes += dense.insert(file).bytes;
        }
        let contents = Contents {
            seed: state.seed,
            metadata: self.metadata.clone(),
            tables,
        };
        let save = Save {
            id: Hex(plan.tag.id),
            run: Some(Hex(state.identity.run)),
            saver: Some(Hex(state.identity.saver)),
            step,
            contents: Some(files.write_contents(step, "tables.json", &contents)?),
            rows: all.files,
            dense,
            inline: None,
        };
        files.finish()?;

        match manifest.chains.last_mut().filter(|_| plan.base.is_some()) {
            Some(chain) => chain.push(save),
            None => {
                if self.overwrite && !manifest.is_of_run(state.identity.run) {
                    manifest.chains.clear();
                }
                self.policy
                    .retain(&mut manifest.chains, state, plan.damaged_step.is_some());
                manifest.chains.push(vec![save]);
            }
        }
        turn.commit(&manifest)
            .map(|()| (all.rows, all.removed, bytes))
    }
}

/// Refuses a snapshot or metadata that cannot be saved.
fn check(state: &State, metadata: &BTreeMap<String, String>) -> Fallible<()> {
    let bytes: usize = metadata
        .iter()
        .map(|(key, value)| key.len() + value.len())
        .sum();
    if state.is_followed {
        refuse!(
            "a follower's snapshot lacks the optimisers' state; restore the store, or export its tables"
        );
    } else if state.step().get() > MAX_STEP {
        refuse!("a folder holds steps up to {MAX_STEP}");
    } else if bytes > MAX_METADATA_BYTES {
        refuse!("a save may have {MAX_METADATA_BYTES} bytes of metadata, and this one has {bytes}");
    }
    Ok(())
}
