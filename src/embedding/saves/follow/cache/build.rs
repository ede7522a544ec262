//! Applies saves to a cache's tables by writing new layers. It holds at most one part of a full
//! save in memory, and a bounded amount of deltas.

use std::io;
use std::path::Path;
use std::sync::Arc;

use super::catalog::{CachedLayer, CachedPart, CachedTable};
use super::folder::{Folder, stamp};
use super::layer::{Entry, Layer, merge, order};
use super::table::{Part, part_of};
use crate::checkpoint::fault::{Fallible, Fault};
use crate::embedding::row::Format;
use crate::embedding::saves::follow::weights::{WHAT, Weights};
use crate::embedding::saves::format::SavedTable;
use crate::embedding::saves::read::{self, PartReader, Stage};
use crate::embedding::versions::SHARDS;
use crate::error::Result;
use crate::rows::room;

/// A table is cut into parts of at least about this size.
const PART_BYTES: usize = if cfg!(fuzzing) { 256 } else { 4 << 20 };

/// Deltas are gathered in memory until they take this many words, and are then written together.
const GATHERED_WORDS: usize = if cfg!(fuzzing) { 64 } else { 1 << 25 };

/// The number of parts that suits a table.
pub(super) fn parts_for(saved: &SavedTable, format: &Format) -> usize {
    let bytes = saved.rows.saturating_mul(format.words * size_of::<u32>());
    (bytes / PART_BYTES).min(SHARDS).next_power_of_two()
}

/// One table whose layers are being built.
pub(super) struct Building {
    /// The table's entry for the new catalog.
    pub(super) listed: CachedTable,
    pub(super) parts: Vec<Part>,
    format: Format,
    /// For each part, the changes that have been read from saves but not yet written to a layer.
    changes: Vec<Changes>,
    /// During a full save, the parts before this one have been written.
    finished: usize,
    /// The number of parts that may still get a new base in this build, unless a large overlay
    /// forces one. It is limited because a host holds both the old and the new base until all
    /// processes have moved on.
    bases_left: usize,
    /// The ids of the layers that the build started with. The current catalog may list those
    /// layers, so their files must stay until the catalog is replaced.
    inherited: Vec<u64>,
}

/// The unwritten changes to one part.
#[derive(Default)]
struct Changes {
    /// Each id, with the start of its row in `words`, or `None` if it is removed. Entries from
    /// later saves come later.
    entries: Vec<(u64, Option<usize>)>,
    words: Vec<u32>,
}

/// Applies all the `stages` in order to `tables`, which are the tables of the last stage.
pub(super) fn build(
    cache: &Folder,
    folder: &Path,
    stages: &[Stage<'_>],
    tables: &mut [Building],
) -> Result<()> {
    let naming = |fault: Fault| fault.saving(&cache.path);
    for stage in stages {
        for (file, pieces) in stage.files() {
            file.read(folder, |listed| {
                let tensors = listed.tensors()?;
                pieces.into_iter().try_for_each(|piece| {
                    tables[piece.number].gather(
                        cache,
                        &PartReader::new(file, &tensors, piece),
                        piece.table,
                    )
                })
            })?;
        }
        for (number, table) in tables.iter_mut().enumerate() {
            if stage.table(number).is_some_and(|saved| saved.is_full) {
                table
                    .finish_parts_before(cache, table.parts.len())
                    .map_err(naming)?;
            }
        }
        let gathered = tables
            .iter()
            .flat_map(|table| &table.changes)
            .map(|changes| changes.words.len() + 6 * changes.entries.len());
        if gathered.sum::<usize>() > GATHERED_WORDS
            || std::ptr::eq(stage, &stages[stages.len() - 1])
        {
            for table in &mut *tables {
                (0..table.parts.len())
                    .try_for_each(|part| table.write(cache, part, false))
                    .map_err(naming)?;
            }
        }
    }
    Ok(())
}

impl Building {
    pub(super) fn new(listed: CachedTable, parts: Vec<Part>, format: Format) -> Self {
        let changes = parts.iter().map(|_| Changes::default()).collect();
        Self {
            bases_left: parts.len().div_ceil(10),
            inherited: parts
                .iter()
                .flat_map(Part::layers)
                .map(|layer| layer.shape.id)
                .collect(),
            listed,
            parts,
            format,
            changes,
            finished: 0,
        }
    }

    /// Reads one file's share of the table into `changes`. A table is full in at most one of the
    /// stages, and that is the first stage which has the table.
    fn gather(
        &mut self,
        cache: &Folder,
        part: &PartReader<'_>,
        saved: &SavedTable,
    ) -> Fallible<()> {
        let (ids, removed, count) = (part.ids("ids")?, part.ids("removed")?, self.parts.len());
        let (mut weights, words) = (
            Weights::of(part, &ids, saved, self.format)?,
            self.format.words,
        );
        for ids in ids
            .0
            .chunk_by(|&a, &b| part_of(a, count) == part_of(b, count))
        {
            let number = part_of(ids[0], count);
            if saved.is_full {
                self.finish_parts_before(cache, number)
                    .map_err(|fault| fault.saving(&cache.path))?;
            }
            let changes = &mut self.changes[number];
            let starts = (changes.words.len()..).step_by(words).map(Some);
            room::reserve(&mut changes.entries, ids.len(), WHAT)?;
            changes.entries.extend(ids.iter().copied().zip(starts));
            room::reserve(&mut changes.words, ids.len() * words, WHAT)?;
            ids.chunks(read::block_len(words * size_of::<u32>()))
                .try_for_each(|ids| weights.read(ids, &mut changes.words))?;
        }
        for &id in &removed.0 {
            room::push(
                &mut self.changes[part_of(id, count)].entries,
                (id, None),
                WHAT,
            )?;
        }
        Ok(())
    }

    /// Writes the parts before `end`, whose rows have all been read from a full save.
    fn finish_parts_before(&mut self, cache: &Folder, end: usize) -> Fallible<()> {
        while self.finished < end {
            self.write(cache, self.finished, true)?;
            self.finished += 1;
        }
        Ok(())
    }

    /// Writes a part's changes as a new overlay or a new base. If the changes `are_all` of the
    /// part's rows, any other rows are removed.
    fn write(&mut self, cache: &Folder, number: usize, are_all: bool) -> Fallible<()> {
        let Changes { mut entries, words } = std::mem::take(&mut self.changes[number]);
        let (old, listed, width) = (
            self.parts[number].clone(),
            &mut self.listed.parts[number],
            self.format.words,
        );
        // After the reversal and a stable sort, each id's newest entry comes first, and is the one
        // kept.
        entries.reverse();
        entries.sort_by_key(|&(id, _)| order(id));
        entries.dedup_by_key(|&mut (id, _)| id);
        let given = entries
            .iter()
            .map(|&(id, start)| (id, start.map(|start| &words[start..][..width])));
        let others = are_all
            .then(|| old.rows().map(|(id, _)| (id, None)))
            .into_iter()
            .flatten();

        let (mut changes, mut rows) = (Vec::<Entry<'_>>::new(), i64::from(listed.rows));
        for (id, row) in merge(others, given) {
            let before = old.get(id);
            rows += i64::from(row.is_some()) - i64::from(before.is_some());
            if row != before {
                room::push(&mut changes, (id, row), WHAT)?;
            }
        }
        if changes.is_empty() {
            return Ok(());
        }

        let overlay = collect(merge(old.overlaid(), changes.iter().copied()))?;
        let (rows, spent) = (
            rows as u32,
            listed.spent.saturating_add(overlay.len() as u64),
        );
        // Each base has a random budget for its overlays, from a fifth of its entries to all of
        // them, so that different parts get new bases at different saves.
        let is_due = listed.base.is_none_or(|CachedLayer { shape, .. }| {
            let has_paid = spent > shape.entries() as u64 * (20 + shape.id % 81) / 100;
            (has_paid && self.bases_left > 0) || overlay.len() > shape.entries() / 6
        });
        if is_due {
            drop(overlay);
            self.bases_left = self.bases_left.saturating_sub(1);
            let all =
                collect(merge(old.rows(), changes.into_iter()).filter(|(_, row)| row.is_some()))?;
            let (layer, base) = write_layer(cache, width, &all)?;
            *listed = CachedPart {
                base: Some(base),
                overlay: None,
                rows,
                spent: 0,
            };
            self.parts[number] = Part {
                base: Some(layer),
                overlay: None,
            };
        } else {
            let (layer, overlay) = write_layer(cache, width, &overlay)?;
            *listed = CachedPart {
                base: listed.base,
                overlay: Some(overlay),
                rows,
                spent,
            };
            self.parts[number].overlay = Some(layer);
        }
        // A build that applies many saves may write a part many times. Remove this build's own
        // replaced layers now, so that only the last version takes disk space.
        let replaced = old.overlay.iter().chain(old.base.iter().filter(|_| is_due));
        replaced
            .map(|layer| layer.shape.id)
            .filter(|id| !self.inherited.contains(id))
            .for_each(|id| cache.remove(id));
        Ok(())
    }
}

fn collect<'a>(mut entries: impl Iterator<Item = Entry<'a>>) -> Result<Vec<Entry<'a>>> {
    let mut list = Vec::new();
    entries
        .try_for_each(|entry| room::push(&mut list, entry, WHAT))
        .map(|()| list)
}

fn write_layer(
    cache: &Folder,
    words: usize,
    entries: &[Entry<'_>],
) -> Fallible<(Arc<Layer>, CachedLayer)> {
    let (id, file) = cache.create()?;
    let (shape, checksum) = Layer::write(&file, id, words, entries)?;
    let layer = Layer::map(&file, shape)?
        .ok_or_else(|| io::Error::other("something has changed a file that was being written"))?;
    Ok((
        layer.into(),
        CachedLayer {
            shape,
            checksum,
            stamp: stamp(&file.metadata()?),
        },
    ))
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use super::*;
    use crate::embedding::row::Precision;

    #[test]
    #[cfg_attr(miri, ignore)]
    fn a_build_removes_its_own_layers_as_it_replaces_them_and_keeps_the_catalogs() {
        let path = tempfile::tempdir().unwrap();
        let mut cache = Folder::new(path.path(), path.path(), None).unwrap();
        let (_turn, format) = (
            cache.take_turn().unwrap(),
            Format::new(1, Precision::F32, 0, false),
        );
        let write = |table: &mut Building, rows: usize, word| {
            table.changes[0] = Changes {
                entries: Vec::from_iter((0..rows).map(|row| (row as u64, Some(row)))),
                words: vec![word; rows],
            };
            assert!(table.write(&cache, 0, false).is_ok());
            let files = cache
                .path
                .read_dir()
                .unwrap()
                .map(|file| file.unwrap().path());
            files
                .filter(|path| path.extension().is_some_and(|end| end == "rows"))
                .count()
        };
        let listed = CachedTable {
            name: "items".into(),
            format: String::new(),
            parts: vec![CachedPart::default()],
        };
        let mut first = Building::new(listed, vec![Part::default()], format);
        assert_eq!(write(&mut first, 100, 0), 1);

        let mut second = Building::new(first.listed, first.parts, format);
        let files = [(1, 1), (1, 2), (100, 3), (1, 4), (100, 5)]
            .map(|(rows, word)| write(&mut second, rows, word));
        assert_eq!(files, [2, 2, 2, 3, 2]);
    }
}
