//! One follower's use of a cache.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;

use super::build::{Building, build, parts_for};
use super::catalog::{CachedLayer, CachedTable, Catalog};
use super::folder::{Folder, Turn, stamp};
use super::layer::Layer;
use super::table::{Mapped, Part};
use crate::checkpoint::fault::Fault;
use crate::embedding::row::{Format, Precision};
use crate::embedding::saves::follow::roster::Roster;
use crate::embedding::saves::format::Save;
use crate::embedding::saves::read::Stage;
use crate::embedding::state::{Progress, TableStats};
use crate::embedding::versions::Timeline;
use crate::error::{Error, Result};

/// One follower's connection to a cache: the cache's folder, and the layers that it has mapped.
pub(crate) struct Shared {
    folder: Folder,
    /// Every layer that this follower has mapped, by its id.
    layers: HashMap<u64, Arc<Layer>>,
    /// The old mappings of layers that were mapped again because their files had changed. Snapshots
    /// may still be using them.
    replaced: Vec<Arc<Layer>>,
}

/// A table's width and precision, as the catalog records them.
fn describe(format: &Format) -> String {
    format!("{} of {:?}", format.dim, format.precision)
}

impl Shared {
    /// Prepares to use a subfolder of `cache` for the saves in the folder `source`.
    pub(crate) fn new(cache: &Path, source: &Path, precision: Option<Precision>) -> Result<Self> {
        let folder = Folder::new(cache, source, precision)
            .map_err(|cause| Fault::Io(cause).loading(source))?;
        Ok(Self {
            folder,
            layers: HashMap::default(),
            replaced: Vec::new(),
        })
    }

    /// Converts `cause` to an error that names the cache's folder.
    fn naming(&self, cause: io::Error) -> Error {
        Fault::Io(cause).saving(&self.folder.path)
    }

    /// Waits until no other follower is using the catalog, and locks it until the result is
    /// dropped.
    pub(crate) fn take_turn(&mut self) -> Result<Turn> {
        self.folder.take_turn().map_err(|cause| self.naming(cause))
    }

    /// Brings the cache and the `roster` up to the last save of `chain`. The caller must hold the
    /// catalog's lock.
    pub(crate) fn catch_up(
        &mut self,
        roster: &mut Roster,
        timeline: &mut Timeline,
        source: &Path,
        chain: &[Save],
    ) -> Result<()> {
        if roster.save() == Some(chain[chain.len() - 1].id.0) {
            return Ok(());
        }
        let newest = Stage::read_all(source, &chain[chain.len() - 1..], true)?.remove(0);
        roster.check(source, &newest)?;
        let formats = newest
            .contents
            .tables
            .iter()
            .map(|saved| Ok(roster.setup(saved)?.format));
        let formats = formats.collect::<Result<Vec<_>>>()?;

        let on_disk = self.folder.read_catalog();
        let mut catalog = on_disk.clone();
        let first_unsound = catalog
            .layers()
            .map(|layer| self.open(layer))
            .find(|opened| !matches!(opened, Ok(true)));
        match first_unsound {
            // Running out of memory or file descriptors does not mean that the files are damaged.
            // Keep them, since other processes may be using them.
            Some(Err(cause)) if cause.kind() != io::ErrorKind::NotFound => {
                return Err(self.naming(cause));
            }
            Some(_) => catalog = Catalog::default(),
            None => {}
        }
        // Remove unlisted files before building. That frees space if an earlier builder was killed
        // or the disk has filled.
        self.folder
            .sweep(catalog.layers().map(|layer| layer.shape.id));
        self.folder.sweep_others();
        let built = self
            .build(&catalog, source, chain, &newest, &formats)
            .and_then(|tables| {
                let listed = tables.iter().map(|table| table.listed.clone()).collect();
                let new = Catalog {
                    save: Some(newest.save.id.0),
                    tables: listed,
                };
                if new != on_disk {
                    self.folder
                        .write_catalog(&new)
                        .map_err(|cause| self.naming(cause))?;
                }
                catalog = new;
                Ok(tables)
            });
        self.folder
            .sweep(catalog.layers().map(|layer| layer.shape.id));
        let tables = built?;

        let (mut states, numbers) =
            roster.arrange(newest.contents.seed, &newest.contents.tables)?;
        for ((number, Building { parts, .. }), saved) in
            numbers.into_iter().zip(tables).zip(&newest.contents.tables)
        {
            let (old, mut bytes) = (&states[number].storage, 0);
            for layer in parts.iter().flat_map(Part::layers) {
                bytes += layer.bytes();
                self.layers
                    .entry(layer.shape.id)
                    .or_insert_with(|| layer.clone());
                // A layer is new if only `self.layers` and this part refer to it. The layers of the
                // first save are not warmed, so that a process starts at once, and their readers
                // take the page faults.
                if Arc::strong_count(layer) == 2 && roster.save().is_some() {
                    layer.warm();
                }
            }
            let stats = TableStats {
                rows: saved.rows,
                bytes,
                ..TableStats::default()
            };
            let storage = old.with_fixed(Mapped::new(parts, old.setup.format.words)?);
            states.advance(
                number,
                &Progress {
                    stats,
                    ..Progress::default()
                },
                Some(&storage.into()),
            );
        }
        roster.advance(timeline.attempt().publish(), states, &newest);
        Ok(())
    }

    /// Maps a layer unless it is already mapped, and returns whether it is undamaged. The checksum
    /// is verified only if the file's stamp has changed or is unavailable.
    fn open(&mut self, listed: &mut CachedLayer) -> io::Result<bool> {
        let path = self.folder.file(listed.shape.id);
        let stamp = stamp(&fs::metadata(&path)?);
        let is_unchanged = stamp == listed.stamp;
        let mapped = self
            .layers
            .get(&listed.shape.id)
            .filter(|layer| is_unchanged && layer.shape == listed.shape);
        if mapped.is_none() {
            let layer = Layer::map(&File::open(&path)?, listed.shape)?;
            let is_sound = |layer: &Layer| {
                (is_unchanged && stamp.is_some()) || layer.checksum() == listed.checksum
            };
            let Some(layer) = layer.filter(is_sound) else {
                return Ok(false);
            };
            let earlier = self.layers.insert(listed.shape.id, layer.into());
            self.replaced.extend(earlier);
        }
        listed.stamp = stamp;
        Ok(true)
    }

    /// Builds the tables of the `newest` save, starting from the tables in the `catalog` and
    /// applying the saves of `chain` that the catalog lacks.
    fn build(
        &self,
        catalog: &Catalog,
        source: &Path,
        chain: &[Save],
        newest: &Stage<'_>,
        formats: &[Format],
    ) -> Result<Vec<Building>> {
        let by_name = HashMap::from_iter(catalog.tables.iter().map(|table| (&*table.name, table)));
        let (mut tables, mut are_cached) = (Vec::new(), Vec::new());
        for (saved, &format) in newest.contents.tables.iter().zip(formats) {
            let (name, parts) = (&saved.settings.name, parts_for(saved, &format));
            let fits = |table: &&&CachedTable| {
                let mut layers = table
                    .parts
                    .iter()
                    .flat_map(|part| part.base.iter().chain(&part.overlay));
                table.format == describe(&format)
                    && 4 * table.parts.len() > parts
                    && layers.all(|layer| layer.shape.words as usize == format.words)
            };
            let cached = by_name
                .get(&**name)
                .filter(fits)
                .map(|&table| table.clone());
            are_cached.push(cached.is_some());
            let listed = cached.unwrap_or_else(|| CachedTable {
                name: name.clone(),
                format: describe(&format),
                parts: vec![Default::default(); parts],
            });
            let layer = |listed: Option<CachedLayer>| {
                listed.map(|listed| self.layers[&listed.shape.id].clone())
            };
            let parts = listed
                .parts
                .iter()
                .map(|part| Part {
                    base: layer(part.base),
                    overlay: layer(part.overlay),
                })
                .collect();
            tables.push(Building::new(listed, parts, format));
        }

        // Continue from the cache's own save if it is in the chain, and if each table that the
        // cache lacks is full in one of the later saves. Otherwise read the whole chain.
        let later = chain
            .iter()
            .rposition(|save| Some(save.id.0) == catalog.save)
            .map(|position| &chain[position + 1..]);
        let later = later.map(|saves| {
            if saves.is_empty() {
                Ok(Vec::new())
            } else {
                Stage::read_all(source, saves, true)
            }
        });
        let is_full = |stages: &[Stage<'_>], number| {
            stages
                .iter()
                .any(|stage| stage.table(number).is_some_and(|saved| saved.is_full))
        };
        let stages = match later.transpose()? {
            Some(stages)
                if (0..tables.len())
                    .all(|number| are_cached[number] || is_full(&stages, number)) =>
            {
                stages
            }
            _ => Stage::read_all(source, chain, false)?,
        };
        build(&self.folder, source, &stages, &mut tables)?;
        for (table, saved) in tables.iter().zip(&newest.contents.tables) {
            let rows = table
                .listed
                .parts
                .iter()
                .map(|part| part.rows as usize)
                .sum();
            newest.check_count(source, &saved.settings.name, saved.rows, rows)?;
        }
        Ok(tables)
    }

    /// Unmaps the layers that no snapshot is using.
    pub(crate) fn free(&mut self) {
        self.layers.retain(|_, layer| Arc::strong_count(layer) > 1);
        self.replaced.retain(|layer| Arc::strong_count(layer) > 1);
    }
}
