//! Reads a save's files. Each tensor's size is checked against its file's length before any memory
//! is allocated for it.

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;

use foldhash::HashMap;

use super::format::{Contents, File, Part, Save, SavedTable};
use crate::checkpoint::Options;
use crate::checkpoint::fault::{Fallible, Fault, refuse};
use crate::checkpoint::format::listed::{Elements, Tensors};
use crate::embedding::config::TableConfig;
use crate::embedding::row::Precision;
use crate::embedding::state::{Base, Origin, State};
use crate::embedding::versions::{Step, shard_of};
use crate::error::Result;
use crate::holder::Snapshot;
use crate::tensor::DType;

/// One of the consecutive saves that are read in order to rebuild the last of them, with its tables
/// matched to the tables of that last save.
pub(super) struct Stage<'a> {
    pub(super) save: &'a Save,
    pub(super) contents: Cow<'a, Contents>,
    /// For each table of the last save, its position in this save. It is `None` if the last save
    /// does not depend on this save for that table.
    positions: Vec<Option<usize>>,
}

/// One part of a table, from one save.
#[derive(Clone, Copy)]
pub(super) struct Piece<'a> {
    /// The table's position in the last save.
    pub(super) number: usize,
    pub(super) table: &'a SavedTable,
    pub(super) part: &'a Part,
    /// The table's position in the save that has this part.
    position: usize,
}

impl<'a> Stage<'a> {
    /// Reads the lists of tables of consecutive `saves`, of which there must be at least one.
    /// `is_continued` says that the caller already has the rows of the save before them. Without
    /// it, depending on such an earlier save is an error.
    pub(super) fn read_all(
        folder: &Path,
        saves: &'a [Save],
        is_continued: bool,
    ) -> Result<Vec<Self>> {
        let mut stages: Vec<Self> = Vec::new();
        for save in saves.iter().rev() {
            let contents = save.read_contents(folder)?;
            let positions = match stages.last() {
                None => (0..contents.tables.len()).map(Some).collect(),
                Some(later) => later
                    .positions_in(&contents)
                    .map_err(|fault| later.naming(folder, fault))?,
            };
            stages.push(Self {
                save,
                contents,
                positions,
            });
        }
        let first = stages.last().expect("there is a save");
        if !is_continued {
            let nothing = Contents {
                tables: Vec::new(),
                ..first.contents.as_ref().clone()
            };
            first
                .positions_in(&nothing)
                .map_err(|fault| first.naming(folder, fault))?;
        }
        stages.reverse();
        Ok(stages)
    }

    /// Computes the `positions` of the `earlier` save, which comes just before this one.
    fn positions_in(&self, earlier: &Contents) -> Fallible<Vec<Option<usize>>> {
        let by_name = HashMap::from_iter(
            earlier
                .tables
                .iter()
                .map(|table| &table.settings.name)
                .zip(0..),
        );
        let position = |number| {
            let Some(table) = self.table(number).filter(|table| !table.is_full) else {
                return Ok(None);
            };
            match by_name.get(&table.settings.name) {
                Some(&found)
                    if table
                        .settings
                        .has_the_rows_of(&(&earlier.tables[found] as &SavedTable).settings) =>
                {
                    Ok(Some(found))
                }
                _ => refuse!(
                    "it has changes to table `{}`, and the save before has no such rows",
                    table.settings.name
                ),
            }
        };
        (0..self.positions.len()).map(position).collect()
    }

    /// This save's entry for the table at position `number` in the last save, if that entry is
    /// needed.
    pub(super) fn table(&self, number: usize) -> Option<&SavedTable> {
        self.positions[number].map(|position| &self.contents.tables[position])
    }

    /// Iterates over this save's files that are needed, each with the parts to read from it.
    pub(super) fn files(&self) -> impl Iterator<Item = (&File, Vec<Piece<'_>>)> {
        let mut pieces = vec![Vec::new(); self.save.rows.len()];
        for (number, position) in self.positions.iter().enumerate() {
            let Some(position) = *position else { continue };
            let table = &self.contents.tables[position];
            for part in &table.parts {
                pieces[part.file].push(Piece {
                    number,
                    table,
                    part,
                    position,
                });
            }
        }
        self.save
            .rows
            .iter()
            .zip(pieces)
            .filter(|(_, pieces)| !pieces.is_empty())
    }

    /// Describes this save as the origin of `state`, which has been read from it.
    pub(super) fn origin(&self, state: &State) -> Origin {
        Origin {
            base: Base::new(self.save.id.0, state),
            step: Step::new(self.save.step),
            metadata: self.contents.metadata.clone(),
        }
    }

    /// Returns an error if the number of ids `found` after reading a table's files is not the
    /// number that the save has `listed`.
    pub(super) fn check_count(
        &self,
        folder: &Path,
        table: &str,
        listed: usize,
        found: usize,
    ) -> Result<()> {
        check_count(table, listed, found).map_err(|fault| self.naming(folder, fault))
    }

    /// Converts `fault` to an error that names this save's list of tables.
    fn naming(&self, folder: &Path, fault: Fault) -> crate::error::Error {
        match &self.save.contents {
            Some(file) => fault.loading(&folder.join(&file.name)),
            None => fault.loading(folder),
        }
    }
}

pub(super) fn check_count(table: &str, listed: usize, found: usize) -> Fallible<()> {
    if listed != found {
        refuse!("it lists {listed} ids for table `{table}`, and its files give {found}");
    }
    Ok(())
}

pub(super) fn too_large(table: &str, id: u64, precision: Precision) -> Fault {
    Fault::Refused(format!(
        "in table `{table}`, id {id} has a weight that is too large for {precision:?}"
    ))
}

/// Reads and checks the tensors of one part.
pub(super) struct PartReader<'a> {
    tensors: &'a Tensors<'a>,
    /// The prefix of the names of this part's tensors.
    prefix: String,
    shards: Range<usize>,
}

impl<'a> PartReader<'a> {
    /// Makes a reader for `piece`, given the `tensors` of the `file` that holds it.
    pub(super) fn new(file: &File, tensors: &'a Tensors<'a>, piece: Piece<'_>) -> Self {
        let prefix = if file.is_of_version_1() {
            String::new()
        } else {
            format!("{}.", piece.position)
        };
        Self {
            tensors,
            prefix,
            shards: piece.part.shards.clone(),
        }
    }

    /// Reads the tensor of ids called `name`, and checks that they are sorted and in the part's
    /// shards.
    pub(super) fn ids(&self, name: &str) -> Fallible<Ids> {
        let name = format!("{}{name}", self.prefix);
        let ids: Vec<u64> = self.tensors.vector(&name, DType::U64, None)?;
        let mut ends = ids.first().into_iter().chain(ids.last());
        if !ids.is_sorted_by(|&a, &b| (shard_of(a), a) < (shard_of(b), b))
            || !ends.all(|&id| self.shards.contains(&shard_of(id)))
        {
            refuse!("tensor `{name}` has ids that are out of order, or not in its shards");
        }
        Ok(Ids(ids))
    }

    /// Reads the tensor `name`, which has the step that last wrote each of `ids`. No step may be
    /// later than `newest`, the step of the save.
    pub(super) fn steps(&self, name: &str, ids: &Ids, newest: u64) -> Fallible<Vec<Step>> {
        let name = format!("{}{name}", self.prefix);
        let steps: Vec<u64> = self.tensors.vector(&name, DType::U64, Some(ids.0.len()))?;
        match steps.iter().find(|step| !(1..=newest).contains(step)) {
            Some(step) => {
                refuse!("tensor `{name}` has the step {step}, in a save of step {newest}")
            }
            None => Ok(steps.into_iter().map(Step::new).collect()),
        }
    }

    /// Reads the tensor `name`, which has a `u32` for each of `ids`.
    pub(super) fn words(&self, name: &str, ids: &Ids) -> Fallible<Vec<u32>> {
        self.tensors.vector(
            &format!("{}{name}", self.prefix),
            DType::U32,
            Some(ids.0.len()),
        )
    }

    /// Opens the weights of `ids`, to be read in order.
    pub(super) fn weights(&self, ids: &Ids, config: &TableConfig) -> Fallible<Elements<'a>> {
        self.rows("weights", config.dtype, ids, config.dim)
    }

    /// Opens the tensor `name`, which has a row of `width` elements for each of `ids`, to be read
    /// in order.
    pub(super) fn rows(
        &self,
        name: &str,
        dtype: DType,
        ids: &Ids,
        width: usize,
    ) -> Fallible<Elements<'a>> {
        self.tensors.tensor(
            &format!("{}{name}", self.prefix),
            dtype,
            Some(ids.0.len()),
            &[width],
        )
    }
}

/// A part's distinct ids, sorted by shard and then by id.
pub(super) struct Ids(pub(super) Vec<u64>);

impl Ids {
    /// The positions of the ids that are in `shards`.
    pub(super) fn positions_of(&self, shards: Range<usize>) -> Range<usize> {
        let start_of = |shard| self.0.partition_point(|&id| shard_of(id) < shard);
        start_of(shards.start)..start_of(shards.end)
    }
}

/// The number of rows to read from a file at a time, if each row takes `bytes` bytes.
pub(super) fn block_len(bytes: usize) -> usize {
    if cfg!(fuzzing) {
        3
    } else {
        ((1 << 18) / bytes).clamp(1, 4096)
    }
}

/// Checks and loads a save's `file` of dense weights, if it has one.
pub(super) fn dense(folder: &Path, file: Option<&File>) -> Result<Option<Snapshot>> {
    let options = Options::new().max_bytes(u64::MAX); // The file's length bounds them.
    let load = |file: &File| {
        file.read(folder, |listed| {
            listed.check(|_| true)?;
            Ok(options.load(folder.join(&file.name))?)
        })
    };
    file.map(load).transpose()
}
