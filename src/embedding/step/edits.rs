//! Assignments and removals, which a step applies before its gradients.

use pulp::Arch;

use super::report::StepReport;
use crate::embedding::commit::Edit;
use crate::embedding::plan::{Numbering, with_scratch};
use crate::embedding::policy::frequency;
use crate::embedding::row::Precision;
use crate::embedding::state::TableState;
use crate::embedding::versions::{Editor, Heads};
use crate::error::Result;
use crate::rows::kernel::dispatch;
use crate::rows::room;

const WHAT: &str = "a step's assignments and removals";

/// A row that is assigned to an id.
pub(crate) struct Assigned<'a> {
    pub(crate) id: u64,
    pub(crate) row: &'a [f32],
    /// Whether every edit of this id in the step asked to keep its optimiser's state.
    pub(crate) keeps_state: bool,
}

/// The last edit of each id, which is the one that counts.
#[derive(Default)]
pub(crate) struct LastEdits<'a> {
    pub(crate) assigned: Vec<Assigned<'a>>,
    pub(crate) removed: Vec<u64>,
}

impl<'a> LastEdits<'a> {
    /// Finds the last edit of each id in `edits` that the filter `keeps` accepts. A row has `dim`
    /// weights.
    pub(crate) fn of(edits: &[&'a Edit], dim: usize, keeps: impl Fn(u64) -> bool) -> Result<Self> {
        let (mut ids, mut distinct, mut numbers, mut last) =
            (Vec::new(), Vec::new(), Vec::new(), Self::default());
        edits
            .iter()
            .rev()
            .try_for_each(|edit| room::extend(&mut ids, edit.ids.iter().rev().copied(), WHAT))?;
        with_scratch(ids.len(), |numbering: &mut Numbering| {
            numbering.number(&ids, &mut distinct, &mut numbers)
        })?;

        // The ids were numbered backwards, so an id's last edit is the one at which its number
        // first appears.
        let all = edits.iter().rev().flat_map(|&edit| {
            (0..edit.ids.len())
                .rev()
                .map(move |position| (edit, position))
        });
        let mut is_reset = Vec::<bool>::new();
        room::resize(&mut is_reset, distinct.len(), WHAT)?;
        for ((edit, _), &number) in all.clone().zip(&numbers) {
            is_reset[number as usize] |= !edit.keeps_state;
        }
        let mut next = 0;
        for ((edit, position), number) in all.zip(numbers) {
            let (id, is_last) = (edit.ids[position], number == next);
            next += u32::from(is_last);
            match &edit.rows {
                _ if !is_last || !keeps(id) => {}
                Some(rows) => room::push(
                    &mut last.assigned,
                    Assigned {
                        id,
                        row: &rows[position * dim..][..dim],
                        keeps_state: !is_reset[number as usize],
                    },
                    WHAT,
                )?,
                None => room::push(&mut last.removed, id, WHAT)?,
            }
        }
        last.assigned.reverse();
        Ok(last)
    }

    /// Applies the removals and the assignments to `rows`. Every edited id is also removed from the
    /// map of `waiting` ids.
    pub(super) fn apply(
        &self,
        state: &TableState,
        rows: &mut Editor<'_>,
        mut waiting: Option<&mut Editor<'_>>,
        report: &mut StepReport,
    ) -> Result<()> {
        let (format, heads) = (&state.setup().format, &mut Heads::default());
        if format.precision != Precision::F32 {
            // The table may have had a wider element type when a writer checked these rows.
            let too_large = self
                .assigned
                .iter()
                .filter(|assigned| !format.precision.holds(assigned.row));
            if let Some(id) = too_large.map(|assigned| assigned.id).min() {
                return Err(state.table.not_finite("assigned row", Some(id), None));
            }
        }
        heads.set(self.removed.iter().copied())?;
        waiting
            .as_mut()
            .map(|waiting| waiting.remove(heads))
            .transpose()?;
        report.removed += rows.remove(heads)?;

        heads.set(self.assigned.iter().map(|assigned| assigned.id))?;
        waiting.map(|waiting| waiting.remove(heads)).transpose()?;
        report.assigned += self.assigned.len();
        let mut rounded = Vec::new();
        room::resize(&mut rounded, format.dim, WHAT)?;
        rows.replace_list(heads, |rows| {
            dispatch(
                Arch::new(),
                #[inline(always)]
                || {
                    for (position, assigned) in self.assigned.iter().enumerate() {
                        let kept = rows.old(position).filter(|_| assigned.keeps_state);
                        let (kept, new) = (kept.map(|(row, _)| row), rows.next());
                        if let Some(count) = format.count_mut(new.words) {
                            *count = kept
                                .and_then(|kept| format.count(kept.words))
                                .unwrap_or(frequency::FRESH);
                        }
                        let (weights, optimizers) = format.split_mut(new);
                        rounded.copy_from_slice(assigned.row);
                        format.precision.round(&mut rounded);
                        format
                            .precision
                            .store(&rounded, state.table.0.noise, weights);
                        match kept {
                            Some(kept) => optimizers.copy_from_slice(format.split(kept).1),
                            None => optimizers.fill(state.setup().config.optimizer.initial_state()),
                        }
                    }
                },
            );
            Ok(())
        })
    }
}
