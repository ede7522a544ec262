//! A save's list of its tables, with their settings. The list has a file of its own, so that the
//! manifest does not grow with the number of tables.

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

/// The limit on a table's count of updates. The save's step is no limit, because a table that was
/// copied from another store can have had more updates than this store has had steps.
const MAX_UPDATES: u64 = i64::MAX as u64;

/// The contents of a save's `tables.json`.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Contents {
    pub(crate) seed: u64,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) tables: Vec<SavedTable>,
}

/// One table, as a save records it.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SavedTable {
    /// The settings that its rows were written under.
    pub(crate) settings: Settings,
    /// The settings for its next step, if it has been reconfigured since its last step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) next_settings: Option<Settings>,
    /// Whether its next step resets the optimiser state, even if the settings do not call for that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) restarts_optimizer: bool,
    /// Whether the parts have all of its rows. If not, they have the changes to the table of the
    /// same name in the save before.
    pub(crate) is_full: bool,
    pub(crate) learning_rate: f64,
    /// The number of steps that have had a gradient for it since its optimiser was last reset.
    pub(crate) updates: u64,
    /// The pauses of its [`Clock`], during which its rows did not grow idle.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) pauses: Vec<[u64; 2]>,
    /// If it evicts by frequency: a step, and the number of ids pushed to the table after that
    /// step.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) traffic: [u64; 2],
    /// The numbers of rows and of waiting ids in the whole table at this save, even if the parts
    /// have only changes.
    pub(crate) rows: usize,
    pub(crate) waiting: usize,
    /// Its parts, in the order of their shards. A shard with no id to record may be in no part.
    pub(crate) parts: Vec<Part>,
}

/// The share of one table that is in one file: the ids of a range of shards, with their rows.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Part {
    pub(crate) shards: Range<usize>,
    /// The file's position among the save's files of rows.
    pub(crate) file: usize,
}

impl Contents {
    /// Validates the list, for a save of `step` whose number of row files is `files`.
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
