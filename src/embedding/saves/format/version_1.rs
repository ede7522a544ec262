//! Reads the manifest of version 1 of the format. In that version `store.json` is the manifest, and
//! it also holds every save's list of tables.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;

use super::contents::{self, Contents};
use super::file::{File, Hex};
use super::manifest::{self, Envelope, Manifest};
use super::settings::Settings;
use crate::checkpoint::fault::{Fallible, refuse};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Chain {
    seed: u64,
    /// The settings of the last save's tables. The tables of each earlier save are a prefix of this
    /// list.
    tables: Vec<Settings>,
    saves: Vec<Save>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Save {
    id: Hex,
    step: u64,
    metadata: BTreeMap<String, String>,
    tables: Vec<SavedTable>,
    dense: Option<File>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SavedTable {
    learning_rate: f64,
    updates: u64,
    rows: usize,
    waiting: usize,
    parts: Vec<Part>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Part {
    shards: Range<usize>,
    file: File,
}

pub(super) fn read(envelope: &Envelope<'_>) -> Fallible<Manifest> {
    let chains: Vec<Chain> = envelope.body()?;
    let chains = chains
        .into_iter()
        .map(Chain::convert)
        .collect::<Fallible<_>>()?;
    Ok(Manifest {
        savers: Vec::new(),
        chains,
    })
}

impl Chain {
    fn convert(self) -> Fallible<Vec<manifest::Save>> {
        let counts = self.saves.iter().map(|save| save.tables.len());
        if !counts.clone().is_sorted() || counts.max() != Some(self.tables.len()) {
            refuse!("the tables of its saves do not follow one another");
        }
        let mut earlier_tables = 0;
        let convert = |save: Save| {
            let mut rows = Vec::new();
            let tables = save.tables.into_iter().zip(&self.tables).enumerate();
            let tables = tables.map(|(number, (table, settings))| {
                table.convert(settings, number >= earlier_tables, &mut rows)
            });
            let (seed, metadata, tables) = (self.seed, save.metadata, Vec::from_iter(tables));
            earlier_tables = tables.len();
            manifest::Save {
                id: save.id,
                run: None,
                saver: None,
                step: save.step,
                contents: None,
                rows,
                dense: save.dense,
                inline: Some(Contents {
                    seed,
                    metadata,
                    tables,
                }),
            }
        };
        Ok(self.saves.into_iter().map(convert).collect())
    }
}

impl SavedTable {
    /// Converts the table to the current format, and appends its files to `files`. `is_new` says
    /// that the save before does not have this table.
    fn convert(
        self,
        settings: &Settings,
        is_new: bool,
        files: &mut Vec<File>,
    ) -> contents::SavedTable {
        let parts = self.parts.into_iter().map(|Part { shards, file }| {
            files.push(file);
            let file = files.len() - 1;
            contents::Part { shards, file }
        });
        contents::SavedTable {
            settings: settings.clone(),
            next_settings: None,
            restarts_optimizer: false,
            pauses: Vec::new(),
            traffic: [0; 2],
            is_full: is_new,
            learning_rate: self.learning_rate,
            updates: self.updates,
            rows: self.rows,
            waiting: self.waiting,
            parts: parts.collect(),
        }
    }
}
