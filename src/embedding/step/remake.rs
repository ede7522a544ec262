//! Copies a table into new maps, when new settings lay its rows out differently or leave much of
//! its memory unused.
//!
//! The copy is made beside the maps that readers have, and takes their place only if the step
//! succeeds. So a step that fails has none of the copy to undo, and a snapshot goes on reading the
//! maps of its own step.

use pulp::Arch;

use crate::embedding::config::{Setup, TableConfig};
use crate::embedding::policy::{admission, frequency};
use crate::embedding::state::TableState;
use crate::embedding::table::{Maps, Table};
use crate::embedding::versions::{Attempt, DroppedMaps, Editor, Row, RowMapWriter, RowMut};
use crate::error::Result;
use crate::rows::kernel::dispatch;
use crate::rows::room;

/// The writer's side of one table's maps, which the [`Stepper`](super::Stepper) owns.
pub(super) struct OwnedMaps {
    /// The maps that the published state refers to.
    pub(super) published: Maps,
    /// A copy that the last attempt made, which replaces `published` if that attempt succeeds.
    pub(super) copy: Option<Maps>,
}

impl OwnedMaps {
    /// The maps that the last attempt wrote.
    pub(super) fn newest(&mut self) -> &mut Maps {
        self.copy.as_mut().unwrap_or(&mut self.published)
    }

    /// Returns the maps that `attempt` is to write. If the table's new settings need another layout
    /// or a fresh optimiser state, those are a converted copy.
    pub(super) fn prepare(
        &mut self,
        state: &TableState,
        attempt: &Attempt<'_>,
    ) -> Result<&mut Maps> {
        let (old, new) = (&state.storage.setup, state.setup());
        self.copy = None;
        if state.wanted.is_some() && !new.has_the_rows_of(old) {
            // Beginning the attempt on the old maps undoes any failed attempt, whose rows must not
            // be copied.
            let Maps { rows, waiting } = &mut self.published;
            (waiting.iter_mut().chain([rows]))
                .try_for_each(|map| Editor::begin(map, attempt).map(drop))?;
            self.copy = Some(Maps {
                rows: convert(&self.published.rows, &state.table, old, new)?,
                waiting: self
                    .published
                    .waiting
                    .as_ref()
                    .map(RowMapWriter::duplicate)
                    .transpose()?,
            });
        }
        let maps = self.newest();
        if new.config.admit_after > 1 && maps.waiting.is_none() {
            maps.waiting = Some(maps.rows.sibling(admission::WAITING_WORDS)?);
        }
        Ok(maps)
    }

    /// Copies the maps that the last attempt wrote, leaving out their spare slots, if those take
    /// more than a fifth of their memory.
    pub(super) fn compact(&mut self, setup: &Setup) -> Result<()> {
        let maps = self.newest();
        let (spare, all) = (
            maps.all().map(RowMapWriter::spare_bytes).sum::<usize>(),
            maps.all().map(RowMapWriter::bytes).sum::<usize>(),
        );
        if spare <= all / 5 {
            return Ok(());
        }
        let mut copy = Maps {
            rows: maps.rows.duplicate()?,
            waiting: maps
                .waiting
                .as_ref()
                .map(RowMapWriter::duplicate)
                .transpose()?,
        };
        copy.order_for(&setup.config)?;
        self.copy = Some(copy);
        Ok(())
    }

    /// Makes any copy the published maps, and retires the maps that are no longer needed under
    /// `config`. Call it once the step is sure to be published.
    pub(super) fn keep_the_newest(&mut self, config: &TableConfig, dropped_maps: &mut DroppedMaps) {
        if let Some(copy) = self.copy.take() {
            let old = std::mem::replace(&mut self.published, copy);
            old.all()
                .for_each(|map| dropped_maps.add(map.for_readers()));
        }
        if let Some(waiting) = self.published.waiting.take_if(|_| config.admit_after == 1) {
            dropped_maps.add(waiting.for_readers());
        }
    }
}

/// Copies `rows`, converting each from the layout of the `old` settings to that of the `new` ones.
/// Fails if a weight does not fit the new element type.
fn convert(rows: &RowMapWriter, table: &Table, old: &Setup, new: &Setup) -> Result<RowMapWriter> {
    let (mut floats, mut too_large) = (Vec::new(), None);
    room::resize(&mut floats, table.dim(), "a copy of a table")?;
    let (keeps_state, precision) = (new.has_the_state_of(old), new.format.precision);
    let copy = rows.copy(new.format.words, |id, from: Row<'_>, to: RowMut<'_>| {
        if let Some(count) = new.format.count_mut(to.words) {
            *count = old.format.count(from.words).unwrap_or(frequency::FRESH);
        }
        let ((old_weights, old_state), (weights, state)) =
            (old.format.split(from), new.format.split_mut(to));
        dispatch(
            Arch::new(),
            #[inline(always)]
            || {
                old.format.precision.load(old_weights, &mut floats);
                if !precision.holds(&floats) {
                    too_large = Some(too_large.map_or(id, |lowest: u64| lowest.min(id)));
                }
                precision.round(&mut floats);
                precision.store(&floats, table.0.noise, weights);
            },
        );
        match keeps_state {
            true => state.copy_from_slice(old_state),
            false => state.fill(new.config.optimizer.initial_state()),
        }
    })?;
    match too_large {
        Some(id) => Err(table.not_finite("row in the new element type", Some(id), None)),
        None => Ok(copy),
    }
}
