//! A save's own list of its tables, with their settings. It is a file apart from the manifest, so that
//! the manifest does not grow with the number of tables.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::settings::{Settings, is_default};
use crate::checkpoint::fault::{Fallible, Fault, refuse};
use crate::embedding::config::TableConfig;
use crate::embedding::policy::Clock;
use crate::embedding::row::check_rate;
use crate::embedding::state::MAX_TABLES;
use crate::embedding::versions::{SHARDS, Step};
use crate::error::Error;

/// A table that was carried over from another store can have had more updates than this one has had steps.
const MAX_UPDATES: u64 = i64::MAX as u64;

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Contents {
    pub(crate) seed: u64,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) tables: Vec<SavedTable>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SavedTable {
    /// The settings that its rows were written under.
    pub(crate) settings: Settings,
    /// Those of its next step, if it has been reconfigured since its last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) next_settings: Option<Settings>,
    /// Whether that step starts the optimiser afresh in any case.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) restarts_optimizer: bool,
    /// Whether the parts have all of its rows. If not, they change the table of this name in the save before.
    pub(crate) is_full: bool,
    pub(crate) learning_rate: f64,
    pub(crate) updates: u64,
    /// The pauses of the clock by which its rows grow idle.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) pauses: Vec<[u64; 2]>,
    /// If it evicts by frequency: a step, and how many ids it has been pushed after that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) traffic: [u64; 2],
    /// How many rows and waiting ids the table has at this save, however many its parts have.
    pub(crate) rows: usize,
    pub(crate) waiting: usize,
    /// They are in the order of their shards, and may leave out shards for which they would have no id.
    pub(crate) parts: Vec<Part>,
}

/// What one file has of one table.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Part {
    pub(crate) shards: Range<usize>,
    /// The file's position among the save's files of rows.
    pub(crate) file: usize,
}

impl Contents {
    /// Checks it as the list of a save of `step` that has so many `files` of rows.
    pub(super) fn check(&self, step: u64, files: usize) -> Fallible<()> {
        let names = BTreeSet::from_iter(self.tables.iter().map(|table| &table.settings.name));
        if self.tables.len() > MAX_TABLES || names.len() < self.tables.len() {
            refuse!("it has over {MAX_TABLES} tables, or two of one name");
        }
        self.tables
            .iter()
            .try_for_each(|table| table.check(step, files))
    }
}

impl SavedTable {
    /// The settings of its next step.
    pub(crate) fn next_config(&self) -> TableConfig {
        self.next_settings
            .as_ref()
            .unwrap_or(&self.settings)
            .config()
    }

    fn check(&self, step: u64, files: usize) -> Fallible<()> {
        let name = &self.settings.name;
        let in_table = |error: Error| Fault::Refused(error.about_table(name).to_string());
        let dim = self.settings.config().format().map_err(in_table)?.dim;
        if self.next_config().format().map_err(in_table)?.dim != dim {
            refuse!("at step {step}, the next settings of table `{name}` have another width");
        } else if Clock::with_pauses(&self.pauses, Step::new(step)).is_none()
            || self.traffic[0] > step
        {
            refuse!(
                "at step {step}, table `{name}` has pauses or traffic that no run could have had"
            );
        }
        check_rate(self.learning_rate).map_err(in_table)?;

        let end = self.parts.iter().try_fold(0, |end, Part { shards, .. }| {
            (shards.start >= end && !shards.is_empty()).then_some(shards.end)
        });
        let are_listed = self.parts.is_sorted_by(|a, b| a.file < b.file)
            && self.parts.last().is_none_or(|last| last.file < files);
        if !are_listed || end.is_none_or(|end| end > SHARDS) {
            refuse!(
                "at step {step}, the parts of table `{name}` have shards or files that are out of order or range"
            );
        } else if self.updates > MAX_UPDATES {
            refuse!("at step {step}, table `{name}` has had more updates than any run has steps");
        }
        Ok(())
    }
}
