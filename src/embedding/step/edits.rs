//! Assignments and removals, which a step applies before its gradients.

use pulp::Arch;

use super::report::StepReport;
use crate::embedding::commit::Edit;
use crate::embedding::plan::{Numbering, with_scratch};
use crate::embedding::state::TableState;
use crate::embedding::versions::{Editor, Heads};
use crate::error::Result;
use crate::rows::kernel::dispatch;
use crate::rows::room;

const WHAT: &str = "a step's assignments and removals";

/// The last edit of each id, which is the one that counts.
#[derive(Default)]
pub(crate) struct LastEdits<'a> {
    pub(crate) assigned: Vec<(u64, &'a [f32])>,
    pub(crate) removed: Vec<u64>,
}

impl<'a> LastEdits<'a> {
    /// Of the ids in `edits` that the filter `keeps`. A row has `dim` weights.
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

        // Going backwards, an id's last edit is the one at which it got its number.
        let all = edits.iter().rev().flat_map(|&edit| {
            (0..edit.ids.len())
                .rev()
                .map(move |position| (edit, position))
        });
        let mut next = 0;
        for ((edit, position), number) in all.zip(numbers) {
            let (id, is_last) = (edit.ids[position], number == next);
            next += u32::from(is_last);
            match &edit.rows {
                _ if !is_last || !keeps(id) => {}
                Some(rows) => room::push(
                    &mut last.assigned,
                    (id, &rows[position * dim..][..dim]),
                    WHAT,
                )?,
                None => room::push(&mut last.removed, id, WHAT)?,
            }
        }
        last.assigned.reverse();
        Ok(last)
    }

    /// An edited id also stops `waiting`.
    pub(super) fn apply(
        &self,
        state: &TableState,
        rows: &mut Editor<'_>,
        mut waiting: Option<&mut Editor<'_>>,
        report: &mut StepReport,
    ) -> Result<()> {
        let (format, heads) = (&state.storage.format, &mut Heads::default());
        heads.set(self.removed.iter().copied())?;
        waiting
            .as_mut()
            .map(|waiting| waiting.remove(heads))
            .transpose()?;
        report.removed += rows.remove(heads)?;

        heads.set(self.assigned.iter().map(|&(id, _)| id))?;
        waiting.map(|waiting| waiting.remove(heads)).transpose()?;
        report.assigned += self.assigned.len();
        let mut rounded = Vec::new();
        room::resize(&mut rounded, format.dim, WHAT)?;
        rows.replace_list(heads, |rows| {
            dispatch(
                Arch::new(),
                #[inline(always)]
                || {
                    for (_, values) in &self.assigned {
                        let (weights, optimizers) = format.split_mut(rows.next());
                        rounded.copy_from_slice(values);
                        format.precision.round(&mut rounded);
                        format
                            .precision
                            .store(&rounded, state.table.0.noise, weights);
                        optimizers.fill(state.storage.config.optimizer.initial_state());
                    }
                },
            );
            Ok(())
        })
    }
}
