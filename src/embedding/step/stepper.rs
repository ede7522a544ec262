//! What the one running step owns, and its way through the tables.

use std::sync::Arc;

use pulp::Arch;

use super::agenda::Agenda;
use super::inputs::Inputs;
use super::limits::{self, Peers};
use super::report::StepReport;
use super::task::{Context, Task};
use crate::embedding::commit::Commit;
use crate::embedding::state::{Progress, State};
use crate::embedding::table::Maps;
use crate::embedding::threads::{SharedThreads, Team};
use crate::embedding::versions::{Lease, Timeline, work};
use crate::error::Result;

pub(crate) struct Stepper {
    timeline: Timeline,
    /// By the table's number.
    maps: Vec<Maps>,
    agenda: Agenda,
    arch: Arch,
}

/// A step that is ready to be published.
pub(crate) struct Stepped {
    pub(crate) lease: Lease,
    /// The tables that it visited, by their numbers.
    pub(crate) tables: Vec<(usize, Progress)>,
    pub(crate) report: StepReport,
}

impl Stepper {
    pub(crate) fn new(timeline: Timeline) -> Self {
        Self {
            timeline,
            maps: Vec::new(),
            agenda: Agenda::default(),
            arch: Arch::new(),
        }
    }

    #[cfg(all(test, not(tensorhold_model)))]
    pub(crate) fn with_arch(self, arch: Arch) -> Self {
        Self { arch, ..self }
    }

    /// Applies `commits` to the rows that this rank holds of the newest `state`. Any `peers` have the last word. After an
    /// error nothing has changed that anyone can read.
    pub(in crate::embedding) fn step(
        &mut self,
        state: &State,
        commits: &[Arc<Commit>],
        threads: &SharedThreads,
        mut peers: Option<&mut dyn Peers>,
    ) -> Result<Stepped> {
        let Self {
            timeline,
            maps,
            agenda,
            arch,
        } = self;
        for number in maps.len()..state.tables.len() {
            maps.push(
                state.tables[number]
                    .storage
                    .maps
                    .take()
                    .expect("only this takes them"),
            );
        }
        let (attempt, inputs) = (
            timeline.attempt(),
            Inputs::new(commits.iter().map(|commit| &**commit)),
        );
        let (step, visited) = (
            attempt.step(),
            agenda.begin(&attempt, maps.len(), inputs.tables()),
        );

        let (mut rest, mut passed) = (maps.iter_mut(), 0);
        let mut tasks = Vec::from_iter(visited.iter().map(|&number| {
            work::count();
            let maps = rest.nth(number - std::mem::replace(&mut passed, number + 1));
            Task::new(
                &state.tables[number],
                inputs.of(number),
                maps.expect("the table has maps"),
            )
        }));
        let team = threads.team(tasks.iter().map(Task::work).sum());
        let context = Context {
            attempt: &attempt,
            placement: state.placement,
            arch: *arch,
        };
        let written = team.writing(|| {
            let written = write_all(&mut tasks, context, team, peers.is_none());
            match peers
                .as_mut()
                .filter(|_| tasks.iter().any(Task::is_limited))
            {
                Some(peers) => limits::enforce(
                    tasks.iter_mut().filter(|task| task.is_limited()),
                    written,
                    |ours| peers.share(ours),
                ),
                None => Ok(written),
            }
        })?;

        let mut report = StepReport {
            step,
            commits: commits.len(),
            ..Default::default()
        };
        tasks.iter().for_each(|task| report.add_rows(task.report));
        let updates = Vec::from_iter(tasks.into_iter().map(|task| task.updates()));
        let mut tables = Vec::with_capacity(visited.len());
        let outcome = written.and_then(|()| {
            for (&number, updates) in visited.iter().zip(updates) {
                let (maps, mut progress) = (&maps[number], state.tables[number].progress.clone());
                let removed = [
                    maps.rows.removed(),
                    maps.waiting.as_ref().map_or(&[], |map| map.removed()),
                ];
                progress.removals.record(
                    step,
                    removed,
                    progress.stats.rows + progress.stats.waiting,
                )?;
                progress.updates = updates;
                progress.count(maps);
                tables.push((number, progress));
            }
            Ok(report)
        });
        let report = match peers {
            Some(peers) => peers.confirm(outcome)?,
            None => outcome?,
        };

        agenda.finish();
        for number in visited {
            agenda.note(
                number,
                &maps[number],
                state.tables[number].storage.config.evict_idle,
            );
        }
        Ok(Stepped {
            lease: attempt.publish(),
            tables,
            report,
        })
    }
}

/// Each task is one thread's job, unless it is so large that the whole `team` has to share it. A store that `is_alone`
/// enforces each table's limits at once. Of several errors, that of the first table counts.
fn write_all<'a>(
    tasks: &mut [Task<'a>],
    context: Context<'a>,
    team: Team<'_>,
    is_alone: bool,
) -> Result<()> {
    let run = |task: &mut Task<'a>, team: Team<'_>, parts: usize| {
        let number = task.state.table.0.number;
        let mut written = task
            .write(context, team, parts)
            .and_then(|()| task.evict_idle(context.attempt.step()));
        if is_alone && task.is_limited() {
            written =
                limits::enforce([task].into_iter(), written, |ours| Ok(vec![ours?])).flatten();
        }
        written.map_err(|error| (number, error))
    };
    let parts = |task: &Task<'_>| team.parts(task.work());
    let small = team.try_for_each(
        tasks.iter_mut().filter(|task| parts(task) == 1),
        |task| task.work(),
        |task| run(task, Team::ALONE, 1),
    );
    let large = tasks
        .iter_mut()
        .map(|task| (parts(task), task))
        .filter(|&(parts, _)| parts > 1)
        .try_for_each(|(parts, task)| run(task, team, parts));
    let first = [small, large]
        .into_iter()
        .filter_map(Result::err)
        .min_by_key(|&(number, _)| number);
    first.map_or(Ok(()), |(_, error)| Err(error))
}
