//! Describes a folder's saves.

use std::collections::BTreeMap;
use std::path::Path;

use super::format::{Newest, Save, SavedTable};
use crate::embedding::config::TableConfig;
use crate::error::Result;

/// One of a folder's [saves](crate::embedding::StoreFolder::saves).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SaveInfo {
    /// The step that was saved.
    pub step: u64,
    /// Whether it has all rows. If not, it is a delta on the save before it.
    pub is_full: bool,
    /// The size of its files, apart from that of the dense weights.
    pub bytes: u64,
    /// The size of the file of its dense weights, if it has any. Consecutive saves share that file
    /// while the dense weights do not change.
    pub dense_bytes: Option<u64>,
    /// The [metadata](crate::embedding::StoreFolder::save_with) that it was given.
    pub metadata: BTreeMap<String, String>,
    /// The tables that the store had.
    pub tables: Vec<TableInfo>,
}

/// One table as of one [save](SaveInfo).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TableInfo {
    /// The name that the table was added under.
    pub name: String,
    /// The settings for the table's next step.
    pub config: TableConfig,
    /// The learning rate for the table's next step.
    pub learning_rate: f64,
    /// The number of ids that have a row.
    pub rows: usize,
    /// The number of ids that are waiting to be admitted.
    pub waiting: usize,
}

pub(super) fn saves(folder: &Path) -> Result<Vec<SaveInfo>> {
    Newest::load_with(folder, |newest| {
        let saves = newest
            .manifest
            .chains
            .iter()
            .flat_map(|chain| chain.iter().enumerate());
        saves
            .map(|(position, save)| describe(folder, save, position == 0))
            .collect()
    })
}

fn describe(folder: &Path, save: &Save, is_full: bool) -> Result<SaveInfo> {
    let contents = save.read_contents(folder)?;
    let table = |saved: &SavedTable| TableInfo {
        name: saved.settings.name.clone(),
        config: saved.next_config(),
        learning_rate: saved.learning_rate,
        rows: saved.rows,
        waiting: saved.waiting,
    };
    Ok(SaveInfo {
        step: save.step,
        is_full,
        bytes: save
            .contents
            .iter()
            .chain(&save.rows)
            .map(|file| file.bytes)
            .sum(),
        dense_bytes: save.dense.as_ref().map(|file| file.bytes),
        metadata: contents.metadata.clone(),
        tables: contents.tables.iter().map(table).collect(),
    })
}
