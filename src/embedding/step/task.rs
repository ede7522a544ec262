//! One table's part of a step: edits, admission and updates.

use pulp::Arch;

use super::edits::LastEdits;
use super::gather::Gathered;
use super::inputs::Input;
use super::report::StepReport;
use super::update::{Updates, Updating};
use super::waiting::Admission;
use crate::embedding::placement::Placement;
use crate::embedding::plan::with_scratch;
use crate::embedding::row::Update;
use crate::embedding::state::TableState;
use crate::embedding::table::Maps;
use crate::embedding::threads::{self, Team};
use crate::embedding::versions::{Attempt, Editor};
use crate::error::Result;
use crate::rows::room::Floats;

/// What all tables' parts of a step share.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) attempt: &'a Attempt<'a>,
    pub(super) placement: Placement,
    pub(super) arch: Arch,
}

/// A table's maps during an attempt.
pub(super) struct Editors<'a> {
    pub(super) rows: Editor<'a>,
    pub(super) waiting: Option<Editor<'a>>,
}

pub(super) struct Task<'a> {
    pub(super) state: &'a TableState,
    pub(super) input: Input<'a>,
    /// The table's maps, until the attempt begins on them.
    maps: Option<&'a mut Maps>,
    pub(super) editors: Option<Editors<'a>>,
    pub(super) report: StepReport,
}

/// The memory that a thread's tasks work in.
#[derive(Default)]
struct Scratch {
    parts: Vec<Gathered>,
    admission: Admission,
}

impl<'a> Task<'a> {
    pub(super) fn new(state: &'a TableState, input: Input<'a>, maps: &'a mut Maps) -> Self {
        Self {
            state,
            input,
            maps: Some(maps),
            editors: None,
            report: StepReport::default(),
        }
    }

    pub(super) fn work(&self) -> usize {
        threads::work(
            self.input.pushed() + self.input.edited(),
            self.state.table.dim(),
        )
    }

    /// The number of steps that have had a gradient for the table, with this one.
    pub(super) fn updates(&self) -> u64 {
        self.state.progress.updates + u64::from(!self.input.sources.is_empty())
    }

    /// Does all but the eviction. The updates are shared among `team`, in so many `parts`.
    pub(super) fn write(
        &mut self,
        context: Context<'a>,
        team: Team<'_>,
        parts: usize,
    ) -> Result<()> {
        let Maps { rows, waiting } = self.maps.take().expect("a task runs once");
        let rows = Editor::begin(rows, context.attempt);
        let waiting = waiting
            .as_mut()
            .map(|map| Editor::begin(map, context.attempt));
        let mut editors = Editors {
            rows: rows?,
            waiting: waiting.transpose()?,
        };
        if !self.input.edits.is_empty() {
            let edits = LastEdits::of(self.input.edits, self.state.table.dim(), |id| {
                context.placement.holds(id)
            })?;
            edits.apply(
                self.state,
                &mut editors.rows,
                editors.waiting.as_mut(),
                &mut self.report,
            )?;
        }
        if self.input.pushed() > 0 {
            with_scratch(self.input.pushed(), |scratch| {
                self.update(context, team, parts, &mut editors, scratch)
            })?;
        }
        self.editors = Some(editors);
        Ok(())
    }

    fn update(
        &mut self,
        context: Context<'_>,
        team: Team<'_>,
        parts: usize,
        editors: &mut Editors<'_>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let (
            TableState {
                table,
                storage,
                learning_rate,
                ..
            },
            sources,
        ) = (self.state, self.input.sources);
        let (
            Context {
                placement, arch, ..
            },
            Editors { rows, waiting },
        ) = (context, editors);
        scratch
            .parts
            .resize_with(parts.max(scratch.parts.len()), Gathered::default);
        let gathered = &mut scratch.parts[..parts];

        let is_ours = (placement != Placement::WHOLE).then_some(|id| placement.holds(id));
        let gather = |(part, gathered): (usize, &mut Gathered)| {
            gathered.gather(sources, part, parts, is_ours)?;
            rows.refresh(&mut gathered.heads)
        };
        // One push is only cut into ranges, which is not worth waking a thread for.
        let gatherers = if sources.len() > 1 { team } else { Team::ALONE };
        gatherers.try_for_each(gathered.iter_mut().enumerate(), |_| 0, gather)?;
        if let Some(waiting) = waiting {
            let admit = |gathered| {
                scratch
                    .admission
                    .admit(gathered, sources, waiting, storage.config.admit_after)
            };
            gathered.iter_mut().try_for_each(admit)?;
        }

        let update = &Update::new(&storage.config.optimizer, *learning_rate, self.updates());
        let updates = Updates {
            table,
            storage,
            update,
            noise: table.0.noise.of(rows.step()),
            sources,
        };
        let (mut heads, lists): (Vec<_>, Vec<_>) = gathered
            .iter_mut()
            .map(|gathered| (&mut gathered.heads, &gathered.lists))
            .unzip();
        self.report.updated += heads.iter().map(|heads| heads.len()).sum::<usize>();
        let before = rows.len();
        rows.replace(&mut heads, |parts| {
            let mut not_finite = vec![None; parts.len()];
            team.try_for_each(
                parts.into_iter().zip(lists).zip(&mut not_finite),
                |_| 0,
                |((rows, lists), lowest)| {
                    let updating = |memory: &mut Floats| {
                        storage.format.dispatch(
                            arch,
                            Updating {
                                updates,
                                lists,
                                rows,
                                memory,
                            },
                        )
                    };
                    with_scratch(0, updating).map(|id| *lowest = id)
                },
            )?;
            match not_finite.into_iter().flatten().min() {
                Some(id) => Err(table.not_finite("updated row", Some(id), None)),
                None => Ok(()),
            }
        })?;
        self.report.admitted += rows.len() - before;
        Ok(())
    }
}
