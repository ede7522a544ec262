//! One table's part of a step: edits, admission and updates.

use pulp::Arch;

use super::edits::LastEdits;
use super::gather::Gathered;
use super::inputs::{Input, Source};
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
    parts: Vec<Part>,
    admission: Admission,
}

/// Some of a table's ids, which one thread updates.
#[derive(Default)]
struct Part {
    gathered: Gathered,
    memory: Floats,
    /// The lowest id whose new row is not finite.
    not_finite: Option<u64>,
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
            .resize_with(parts.max(scratch.parts.len()), Part::default);
        let (count, parts) = (parts, &mut scratch.parts[..parts]);

        let is_ours = (placement != Placement::WHOLE).then_some(|id| placement.holds(id));
        let gather = |(number, Part { gathered, .. }): (usize, &mut Part)| {
            gathered.gather(sources, number, count, is_ours)?;
            rows.refresh(&mut gathered.heads)
        };
        // One push is only cut into ranges, which is not worth waking a thread for.
        let gatherers = if sources.len() > 1 { team } else { Team::ALONE };
        gatherers.try_for_each(parts.iter_mut().enumerate(), |_| 0, gather)?;
        if let Some(waiting) = waiting {
            let admit = |Part { gathered, .. }: &mut Part| {
                scratch
                    .admission
                    .admit(gathered, sources, waiting, storage.config.admit_after)
            };
            parts.iter_mut().try_for_each(admit)?;
        }

        let update = &Update::new(&storage.config.optimizer, *learning_rate, self.updates());
        let updates = Updates {
            table,
            storage,
            update,
            noise: table.0.noise.of(rows.step()),
            sources,
        };
        let (mut heads, mut rest): (Vec<_>, Vec<_>) = parts
            .iter_mut()
            .map(
                |Part {
                     gathered,
                     memory,
                     not_finite,
                 }| (&mut gathered.heads, (&gathered.lists, memory, not_finite)),
            )
            .unzip();
        self.report.updated += heads.iter().map(|heads| heads.len()).sum::<usize>();
        let before = rows.len();
        rows.replace(&mut heads, |parts| {
            team.try_for_each(
                parts.iter_mut().zip(&mut rest),
                |_| 0,
                |(rows, (lists, memory, lowest))| {
                    if count > 1 {
                        sources.iter().for_each(Source::prefetch);
                    }
                    let updating = Updating {
                        updates,
                        lists,
                        rows,
                        memory,
                    };
                    storage
                        .format
                        .dispatch(arch, updating)
                        .map(|id| **lowest = id)
                },
            )?;
            match rest.iter().filter_map(|(_, _, lowest)| **lowest).min() {
                Some(id) => Err(table.not_finite("updated row", Some(id), None)),
                None => Ok(()),
            }
        })?;
        self.report.admitted += rows.len() - before;
        Ok(())
    }
}
