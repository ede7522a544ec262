//! The whole of one step: it visits the tables, enforces their limits, and makes the step's lease.

use std::sync::Arc;

use pulp::Arch;

use super::agenda::Agenda;
use super::inputs::Inputs;
use super::limits::{self, Peers};
use super::remake::OwnedMaps;
use super::report::{Evicted, StepReport};
use super::task::{Context, Task};
use crate::embedding::commit::Commit;
use crate::embedding::gradients::Gradients;
use crate::embedding::state::{Progress, Removals, State, TableState, Tables};
use crate::embedding::table::{Storage, Table};
use crate::embedding::threads::{SharedThreads, Team};
use crate::embedding::versions::{DroppedMaps, Lease, Step, Timeline, work};
use crate::error::Result;
use crate::holder::Snapshot;
use crate::rows::room;

/// The state that only steps use: the timeline, and the writer's side of every map. There is one
/// stepper for each store, and only the thread that has taken it can run a step.
pub(crate) struct Stepper {
    timeline: Timeline,
    /// Each table with the writer's side of its maps, by table number. A dropped table has `None`.
    tables: Vec<Option<(Table, Box<OwnedMaps>)>>,
    /// The store's count of changes to its tables, as of the last step that succeeded.
    changes: u64,
    pub(crate) dropped_maps: DroppedMaps,
    agenda: Agenda,
    arch: Arch,
}

/// What the caller has chosen for one step.
#[derive(Default)]
pub(crate) struct Choices {
    pub(crate) dense: Option<Snapshot>,
    pub(crate) gradients: Vec<Gradients>,
    /// Whether the step is [a load](crate::embedding::NextStep::as_a_load), which makes no row more
    /// idle.
    pub(crate) is_load: bool,
    pub(crate) lists_evicted: bool,
}

/// A step that is ready to be published.
pub(crate) struct Stepped {
    pub(crate) lease: Lease,
    pub(crate) tables: Vec<Visit>,
    pub(crate) report: StepReport,
    pub(crate) evicted: Evicted,
}

/// What a step has done to one table.
pub(crate) struct Visit {
    pub(crate) number: usize,
    pub(crate) progress: Progress,
    /// The table's new settings and maps, if it has any.
    pub(in crate::embedding) storage: Option<Arc<Storage>>,
    /// The number of rows that the step evicted from the table.
    evicted: usize,
}

impl Stepper {
    /// A stepper on `timeline`. It takes ownership of the maps of a restored store's `tables` at
    /// once, so that freeing them can never fall to a reader.
    pub(crate) fn new(timeline: Timeline, tables: &Tables) -> Self {
        let mut stepper = Self {
            timeline,
            tables: Vec::new(),
            changes: 0,
            dropped_maps: DroppedMaps::default(),
            agenda: Agenda::default(),
            arch: Arch::new(),
        };
        stepper.catch_up(tables);
        stepper
    }

    #[cfg(all(test, not(tensorhold_model)))]
    pub(crate) fn with_arch(self, arch: Arch) -> Self {
        Self { arch, ..self }
    }

    /// Takes ownership of the maps of tables that have been added, and retires the maps of those
    /// that have been dropped. Returns the numbers of the tables that have new settings.
    fn catch_up(&mut self, tables: &Tables) -> Vec<usize> {
        let take = |state: &TableState| {
            let published = state.storage.maps.take().expect("only this takes them");
            (
                state.table.clone(),
                Box::new(OwnedMaps {
                    published,
                    copy: None,
                }),
            )
        };
        (self.tables)
            .extend((self.tables.len()..tables.end()).map(|number| tables.get(number).map(take)));
        if self.changes == tables.changes {
            return Vec::new();
        }
        for (number, place) in self.tables.iter_mut().enumerate() {
            if let Some((table, owned)) = place.take_if(|_| tables.get(number).is_none()) {
                owned
                    .published
                    .all()
                    .for_each(|map| self.dropped_maps.add(map.for_readers()));
                table.0.spares.clear();
                self.agenda.set_due(number, None);
            }
        }
        let reconfigured = tables.iter().filter(|state| state.wanted.is_some());
        reconfigured.map(|state| state.table.0.number).collect()
    }

    /// Applies `commits` to this rank's rows in `state`, which is the newest state. If there are
    /// `peers`, the step succeeds only if it does so on all of them. After an error nothing has
    /// changed that anyone can read.
    pub(in crate::embedding) fn step(
        &mut self,
        state: &State,
        commits: &[Arc<Commit>],
        choices: &Choices,
        threads: &SharedThreads,
        mut peers: Option<&mut dyn Peers>,
    ) -> Result<Stepped> {
        let inputs = Inputs::new(commits.iter().map(|commit| &**commit));
        let mut changed = inputs.tables();
        changed.extend(self.catch_up(&state.tables));
        changed.extend(if choices.is_load {
            0..state.tables.end()
        } else {
            0..0
        });
        let Self {
            timeline,
            tables,
            dropped_maps,
            agenda,
            ..
        } = self;
        let attempt = timeline.attempt();
        let mut visited = agenda.begin(&attempt, tables.len(), changed);
        visited.retain(|&number| tables[number].is_some());

        let context = Context {
            attempt: &attempt,
            placement: state.placement,
            arch: self.arch,
            is_load: choices.is_load,
        };
        let (mut rest, mut passed) = (tables.iter_mut(), 0);
        let mut tasks = Vec::from_iter(visited.iter().map(|&number| {
            work::count();
            let place = rest.nth(number - std::mem::replace(&mut passed, number + 1));
            let (_, owned) = place.and_then(Option::as_mut).expect("the table has maps");
            Task::new(&state.tables[number], inputs.of(number), owned, context)
        }));
        let team = threads.team(tasks.iter().map(Task::work).sum());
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
            step: attempt.step().get(),
            commits: commits.len(),
            ..Default::default()
        };
        let mut visits = Vec::with_capacity(tasks.len());
        for task in tasks {
            report.add_rows(task.report);
            visits.push(Visit {
                number: task.state.table.0.number,
                progress: task.progress,
                storage: None,
                evicted: task.report.evicted,
            });
        }
        let mut evicted = Evicted::default();
        let outcome = written.and_then(|()| {
            for visit in &mut visits {
                let (table, owned) = tables[visit.number].as_mut().expect("it was visited");
                if choices.lists_evicted && visit.evicted > 0 {
                    evicted.0.push((table.clone(), visit.evicted_ids(owned)?));
                }
                visit.conclude(&state.tables[visit.number], owned, attempt.step())?;
            }
            Ok(report)
        });
        let report = match peers {
            Some(peers) => peers.confirm(outcome)?,
            None => outcome?,
        };

        agenda.finish();
        for Visit {
            number, progress, ..
        } in &visits
        {
            let ((_, owned), config) = (
                tables[*number].as_mut().expect("it was visited"),
                &state.tables[*number].setup().config,
            );
            owned.keep_the_newest(config, dropped_maps);
            let evict_idle = config.evict_idle.filter(|_| !config.frozen);
            agenda.note(*number, &owned.published, &progress.clock, evict_idle);
        }
        self.changes = state.tables.changes;
        Ok(Stepped {
            lease: attempt.publish(),
            tables: visits,
            report,
            evicted,
        })
    }
}

impl Visit {
    /// The ids whose rows the step evicted, in ascending order. Eviction comes last, so they are
    /// the last ids that the step removed.
    fn evicted_ids(&self, owned: &mut OwnedMaps) -> Result<Vec<u64>> {
        let (removed, mut ids) = (owned.newest().rows.removed(), Vec::new());
        let evicted = &removed[removed.len() - self.evicted..];
        room::extend(&mut ids, evicted.iter().copied(), "a list of evicted ids")?;
        ids.sort_unstable();
        Ok(ids)
    }

    /// Completes the visit, once `step` has written the table and evicted from it. Compacts the
    /// table if a limit was lowered, and updates its log of removals, its counts and its storage.
    fn conclude(&mut self, state: &TableState, owned: &mut OwnedMaps, step: Step) -> Result<()> {
        let (old, new, progress) = (&state.storage.setup, state.setup(), &mut self.progress);
        if state.wanted.is_some() && new.config.is_tighter_than(&old.config) {
            owned.compact(new)?;
            state.table.0.spares.clear();
        }
        // In these cases the log of removals starts afresh, which makes the next save a full one. A
        // delta cannot say that all rows have another form, or that the waiting ids have gone. And
        // after a compaction, the log would take as much memory as the rows that are left.
        let is_remade =
            owned.copy.is_some() || (old.config.admit_after > 1 && new.config.admit_after == 1);
        let maps = owned.newest();
        let waiting = maps.waiting.as_ref().filter(|_| new.config.admit_after > 1);
        if is_remade {
            progress.removals = Removals::starting_at(step);
        } else {
            let removed = [
                maps.rows.removed(),
                waiting.map_or(&[], |map| map.removed()),
            ];
            (progress.removals).record(
                step,
                removed,
                progress.stats.rows + progress.stats.waiting,
            )?;
        }
        progress.count(&maps.rows, waiting);
        self.storage = state
            .wanted
            .is_some()
            .then(|| Storage::of(new.clone(), maps).into());
        Ok(())
    }
}

/// Runs all `tasks`. Each is one thread's job, unless it is so large that the whole `team` has to
/// share it. If the store `is_alone`, with no other rank to agree with, each table's limits are
/// enforced as soon as it is written. If several tasks fail, the error of the lowest table number
/// is returned.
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
            .and_then(|()| task.evict_idle(context));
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
