//! One table's part of a step: edits, admission and updates.

use pulp::Arch;

use super::edits::LastEdits;
use super::gather::Gathered;
use super::inputs::{Input, Source};
use super::remake::OwnedMaps;
use super::report::StepReport;
use super::update::{Updates, Updating};
use super::waiting::Admission;
use crate::embedding::placement::Placement;
use crate::embedding::plan::with_scratch;
use crate::embedding::policy::frequency::Decay;
use crate::embedding::row::Update;
use crate::embedding::state::{Progress, TableState};
use crate::embedding::table::Maps;
use crate::embedding::threads::{self, Team};
use crate::embedding::versions::{Attempt, Editor, Step};
use crate::error::Result;
use crate::rows::room::Floats;

/// What all tables' parts of a step share.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) attempt: &'a Attempt<'a>,
    pub(super) placement: Placement,
    pub(super) arch: Arch,
    pub(super) is_load: bool,
}

/// The editors of a table's maps during an attempt.
pub(super) struct Editors<'a> {
    pub(super) rows: Editor<'a>,
    pub(super) waiting: Option<Editor<'a>>,
}

/// One table's part of one attempt.
pub(super) struct Task<'a> {
    pub(super) state: &'a TableState,
    pub(super) input: Input<'a>,
    /// The table's maps. [`write`](Self::write) takes them, and leaves `editors` in their place.
    maps: Option<&'a mut OwnedMaps>,
    /// The table's progress including this step. Its `stats` and `removals` are updated only at the
    /// end of the step.
    pub(super) progress: Progress,
    pub(super) editors: Option<Editors<'a>>,
    pub(super) report: StepReport,
}

/// The scratch memory of a thread's tasks.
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
    pub(super) fn new(
        state: &'a TableState,
        mut input: Input<'a>,
        maps: &'a mut OwnedMaps,
        context: Context<'_>,
    ) -> Self {
        if state.setup().config.frozen {
            input.sources = &[];
        }
        Self {
            state,
            input,
            maps: Some(maps),
            progress: progress_after(state, input, context),
            editors: None,
            report: StepReport::default(),
        }
    }

    /// An estimate of the task's cost, for sharing tasks among threads.
    pub(super) fn work(&self) -> usize {
        threads::work(
            self.input.pushed() + self.input.edited(),
            self.state.table.dim(),
        )
    }

    /// How counts decay in `step`, if the table evicts by frequency.
    pub(super) fn decay(&self, step: Step) -> Option<Decay> {
        let setup = self.state.setup();
        let max_rows = setup.config.max_rows.filter(|_| setup.format.has_count);
        max_rows.map(|rows| self.progress.traffic.decay(step, rows))
    }

    /// Applies the table's edits and gradients, which is everything but eviction. The updates are
    /// cut into `parts` parts, which `team` shares.
    pub(super) fn write(
        &mut self,
        context: Context<'a>,
        team: Team<'_>,
        parts: usize,
    ) -> Result<()> {
        let (owned, config) = (
            self.maps.take().expect("a task runs once"),
            &self.state.setup().config,
        );
        let Maps { rows, waiting } = owned.prepare(self.state, context.attempt)?;
        let begin = |map, classes| Editor::begin(map, context.attempt)?.ordered_by(classes);
        let [row_classes, waiting_classes] = config.classes();
        let rows = begin(rows, row_classes);
        let waiting = waiting
            .as_mut()
            .filter(|_| config.admit_after > 1)
            .map(|map| begin(map, waiting_classes));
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

    /// Gathers the pushed ids, sets aside those that must still wait for admission, and gives each
    /// of the others a new row.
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
                learning_rate,
                ..
            },
            setup,
            sources,
        ) = (self.state, self.state.setup(), self.input.sources);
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
        // Gathering from a single push only cuts it into ranges, which is not worth waking a thread
        // for.
        let gatherers = if sources.len() > 1 { team } else { Team::ALONE };
        gatherers.try_for_each(parts.iter_mut().enumerate(), |_| 0, gather)?;
        if let Some(waiting) = waiting {
            let admit = |Part { gathered, .. }: &mut Part| {
                scratch
                    .admission
                    .admit(gathered, sources, waiting, setup.config.admit_after)
            };
            parts.iter_mut().try_for_each(admit)?;
        }

        let update = &Update::new(
            &setup.config.optimizer,
            *learning_rate,
            self.progress.updates,
        );
        let updates = Updates {
            table,
            setup,
            decay: self.decay(rows.step()),
            update,
            noise: table.0.noise.of(rows.step().get()),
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
                    setup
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

/// Returns the table's progress after a step that gives it `input`: its count of updates, its
/// traffic and its clock.
fn progress_after(state: &TableState, input: Input<'_>, context: Context<'_>) -> Progress {
    let (old, new) = (&state.storage.setup, state.setup());
    let (step, mut progress) = (context.attempt.step(), state.progress.clone());
    if !new.has_the_state_of(old) {
        progress.updates = 0;
    }
    progress.updates += u64::from(!input.sources.is_empty());
    progress.traffic = match new.format.has_count {
        true => progress.traffic.and(step, input.given()),
        false => Default::default(),
    };

    // A frozen table's clock records only the start of the pause, and the end is filled in when the
    // table thaws. So the table needs no visits while it is frozen.
    let (was_frozen, is_frozen) = (old.config.frozen, new.config.frozen);
    if was_frozen && !is_frozen {
        progress.clock.prolong_pause(step.previous());
    }
    if (is_frozen && !was_frozen) || (!is_frozen && context.is_load) {
        progress.clock.pause(step, new.config.evict_idle);
    }
    progress
}
