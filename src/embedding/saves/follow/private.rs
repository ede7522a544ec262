//! Applies saves to tables in this process's memory.
//!
//! Each save is one step, by the protocol of [`versions`](crate::embedding::versions). So a file
//! that turns out to be damaged is a step that failed: no reader has seen it, and the next attempt
//! undoes it.
//!
//! A map keeps the slots of the rows that a step has replaced, because readers may still see them.
//! Once those slots amount to a quarter of its rows, the step continues in a copy of the map. The
//! copy has no readers yet, so it need not keep replaced rows.

use std::collections::BTreeMap;
use std::path::Path;

use super::roster::Roster;
use super::weights::{WHAT, Weights};
use crate::checkpoint::fault::Fallible;
use crate::embedding::row::Format;
use crate::embedding::saves::format::{Save, SavedTable};
use crate::embedding::saves::read::{self, PartReader, Stage};
use crate::embedding::state::{Progress, Rows};
use crate::embedding::table::{Maps, Storage};
use crate::embedding::versions::{
    DroppedMaps, Editor, Heads, Loading, RowMapWriter, Step, Timeline, shard_of,
};
use crate::error::Result;
use crate::rows::room;

/// The one writer of a follower's tables.
#[derive(Default)]
pub(super) struct Private {
    /// Each table's map of rows, keyed by the table's number.
    maps: BTreeMap<usize, RowMapWriter>,
    pub(super) dropped_maps: DroppedMaps,
    /// The id of the save that the last catch-up was aiming for, which was then the newest. After a
    /// failed poll this may be later than the last save that was applied. The tables then have only
    /// the rows that this save needs.
    aim: Option<u64>,
}

impl Private {
    /// Applies the saves of `chain` that the `roster` has not reached, and stops at the first
    /// error.
    pub(super) fn catch_up(
        &mut self,
        roster: &mut Roster,
        timeline: &mut Timeline,
        folder: &Path,
        chain: &[Save],
    ) -> Result<()> {
        let position_of = |id| chain.iter().rposition(|save| Some(save.id.0) == id);
        let applied = position_of(self.aim).and(position_of(roster.save()));
        let new = &chain[applied.map_or(0, |position| position + 1)..];
        if new.is_empty() {
            return Ok(());
        }
        let stages = Stage::read_all(folder, new, applied.is_some())?;
        let newest = &stages[stages.len() - 1];
        roster.check(folder, newest)?;
        for stage in &stages {
            self.apply(roster, timeline, folder, stage, &newest.contents.tables)?;
            self.aim = Some(newest.save.id.0);
            // Each save may replace a table by a copy. Free the old copies now, so that those which
            // no reader has seen do not pile up.
            self.dropped_maps.free();
        }
        Ok(())
    }

    /// Applies one save, `stage`, as one step. Only the data that the `newest` save's tables depend
    /// on is read.
    fn apply(
        &mut self,
        roster: &mut Roster,
        timeline: &mut Timeline,
        folder: &Path,
        stage: &Stage<'_>,
        newest: &[SavedTable],
    ) -> Result<()> {
        let (mut tables, numbers) = roster.arrange(stage.contents.seed, newest)?;
        let (attempt, old) = (timeline.attempt(), &roster.state.lease);

        // Every map begins the attempt, even one that this save does not touch, because beginning
        // undoes the rows of an earlier attempt that failed.
        let mut targets = BTreeMap::new();
        for (&number, map) in &mut self.maps {
            targets.insert(number, Target::Stepping(Editor::begin(map, &attempt)?));
        }
        let mut appliers = Vec::new();
        for &number in &numbers {
            let (storage, kept) = (&tables[number].storage, Vec::new());
            // A table that is new, or whose precision has changed, still holds its initial empty
            // maps. It is loaded into a fresh map.
            let target = match (storage.maps.take(), targets.remove(&number)) {
                (None, Some(target)) => target,
                _ => Target::Copying(Loading::during(&attempt, storage.setup.format.words)?.into()),
            };
            appliers.push(TableApplier {
                target,
                format: storage.setup.format,
                kept,
            });
        }
        for (file, pieces) in stage.files() {
            file.read(folder, |listed| {
                let tensors = listed.tensors()?;
                pieces.into_iter().try_for_each(|piece| {
                    let has_old_rows = tables[numbers[piece.number]].progress.stats.rows > 0;
                    appliers[piece.number].apply(
                        &PartReader::new(file, &tensors, piece),
                        piece.table,
                        has_old_rows,
                    )
                })
            })?;
        }

        let mut copies = BTreeMap::new();
        for ((position, &number), mut applier) in numbers.iter().enumerate().zip(appliers) {
            let state = &tables[number];
            if let Some(saved) = stage.table(position) {
                if saved.is_full {
                    applier.remove_the_rest(state.storage.at(old))?;
                }
                stage.check_count(
                    folder,
                    &saved.settings.name,
                    saved.rows,
                    applier.target.len(),
                )?;
            }
            if let Target::Copying(copy) = applier.target {
                copies.insert(
                    number,
                    Maps {
                        rows: copy.finish(),
                        waiting: None,
                    },
                );
            }
        }
        for &number in &numbers {
            let (copy, mut progress) = (copies.get(&number), Progress::default());
            progress.count(
                copy.map_or_else(|| &self.maps[&number], |copy| &copy.rows),
                None,
            );
            let storage =
                copy.map(|copy| Storage::of(tables[number].storage.setup.clone(), copy).into());
            tables.advance(number, &progress, storage.as_ref());
        }

        let is_replaced =
            |number: &usize| tables.get(*number).is_none() || copies.contains_key(number);
        for number in Vec::from_iter(self.maps.keys().copied().filter(is_replaced)) {
            self.maps
                .remove(&number)
                .inspect(|map| self.dropped_maps.add(map.for_readers()));
        }
        self.maps
            .extend(copies.into_iter().map(|(number, copy)| (number, copy.rows)));
        roster.advance(attempt.publish(), tables, stage);
        Ok(())
    }
}

/// Where a save's rows for one table go.
enum Target<'a> {
    /// The rows go into the map that readers are using, as new versions.
    Stepping(Editor<'a>),
    /// The rows go into a new map, which will replace the one that readers are using.
    Copying(Box<Loading>),
}

impl Target<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Stepping(editor) => editor.len(),
            Self::Copying(copy) => copy.len(),
        }
    }

    /// Stores `rows` under `ids`, where each row has `words` words. In a map that readers are
    /// using, a row that has not changed is skipped.
    fn put(&mut self, ids: &[u64], rows: &[u32], words: usize, heads: &mut Heads) -> Result<()> {
        let editor = match self {
            Self::Stepping(editor) => editor,
            Self::Copying(copy) => {
                return copy.put(ids, &vec![Step::MAX; ids.len()], |position, row| {
                    row.words
                        .copy_from_slice(&rows[position * words..][..words])
                });
            }
        };
        heads.set(ids.iter().copied())?;
        editor.refresh(heads)?;
        let differs = |(position, new)| {
            editor
                .row(heads, position)
                .is_none_or(|old| old.words != new)
        };
        let changed = Vec::from_iter(rows.chunks_exact(words).enumerate().map(differs));
        heads.retain(|position| changed[position]);
        editor.replace_list(heads, |slots| {
            let new = rows
                .chunks_exact(words)
                .zip(&changed)
                .filter(|&(_, &is_changed)| is_changed);
            new.for_each(|(new, _)| slots.next().words.copy_from_slice(new));
            Ok(())
        })?;
        self.leave_waste_behind()
    }

    fn remove(&mut self, ids: Vec<u64>) -> Result<()> {
        match self {
            Self::Copying(copy) => copy.remove(&ids)?,
            Self::Stepping(editor) => {
                let mut heads = Heads::default();
                *heads.ids_mut() = ids;
                editor.remove(&mut heads)?;
            }
        }
        self.leave_waste_behind()
    }

    /// Switches to a copy of the map if too many of its slots hold replaced rows, or compacts the
    /// copy if there already is one.
    fn leave_waste_behind(&mut self) -> Result<()> {
        match self {
            Self::Stepping(editor) if editor.writer().is_wasteful() => {
                *self = Self::Copying(Loading::copy_of(editor.writer(), editor.step())?.into());
            }
            Self::Stepping(_) => {}
            Self::Copying(copy) => copy.compact()?,
        }
        Ok(())
    }
}

/// Applies one save to one table.
struct TableApplier<'a> {
    target: Target<'a>,
    format: Format,
    /// The ids in the save, sorted by shard and then by id. They are collected only if the save is
    /// full and the table already had rows, so that the other rows can be removed.
    kept: Vec<u64>,
}

impl TableApplier<'_> {
    fn apply(
        &mut self,
        part: &PartReader<'_>,
        saved: &SavedTable,
        has_old_rows: bool,
    ) -> Fallible<()> {
        let (ids, removed, words) = (part.ids("ids")?, part.ids("removed")?, self.format.words);
        let (mut weights, mut heads, mut rows) = (
            Weights::of(part, &ids, saved, self.format)?,
            Heads::default(),
            Vec::new(),
        );
        if let Target::Copying(copy) = &mut self.target
            && !has_old_rows
        {
            copy.reserve(&ids.0)?;
        }
        for ids in ids.0.chunks(read::block_len(size_of::<u32>() * words)) {
            rows.clear();
            weights.read(ids, &mut rows)?;
            self.target.put(ids, &rows, words, &mut heads)?;
        }
        if saved.is_full && has_old_rows {
            room::extend(&mut self.kept, ids.0.iter().copied(), WHAT)?;
        }
        Ok(self.target.remove(removed.0)?)
    }

    /// Removes the rows that the table had `before` and that are not in the full save.
    fn remove_the_rest(&mut self, before: Rows<'_>) -> Result<()> {
        let mut absent = Vec::new();
        if self.kept.len() < self.target.len() {
            before.for_each_id(|id| {
                match self
                    .kept
                    .binary_search_by_key(&(shard_of(id), id), |&kept| (shard_of(kept), kept))
                {
                    Ok(_) => Ok(()),
                    Err(_) => room::push(&mut absent, id, WHAT),
                }
            })?;
        }
        self.target.remove(absent)
    }
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use ndarray::Array2;

    use super::*;
    use crate::embedding::saves::format::Newest;
    use crate::embedding::{EmbeddingStore, StoreFolder, TableConfig};

    #[test]
    #[cfg_attr(miri, ignore)]
    fn copies_do_not_pile_up_while_several_large_deltas_are_applied() -> Result<()> {
        let (path, store) = (tempfile::tempdir().unwrap(), EmbeddingStore::new(1));
        let table = store.add_table("items", TableConfig::new(1024))?;
        let mut folder = StoreFolder::open(&path)?;
        for (rows, weight) in [(4096, 1.0), (1400, 2.0), (1400, 3.0)] {
            let (mut writer, ids) = (store.writer(0), Vec::from_iter(0..rows as u64));
            writer.assign(&table, &ids, Array2::from_elem((rows, 1024), weight).view())?;
            writer.commit().and_then(|()| store.step())?;
            folder.save(&store.snapshot())?;
        }
        let (newest, (mut timeline, lease)) =
            (Newest::read(path.path())?, Timeline::new(Step::ZERO));
        let chain = newest.manifest.chains.last().unwrap();
        let (mut private, mut roster) = (Private::default(), Roster::new(lease, None));
        private.catch_up(&mut roster, &mut timeline, path.path(), chain)?;
        assert_eq!((chain.len(), private.dropped_maps.len()), (3, 0));
        Ok(())
    }
}
