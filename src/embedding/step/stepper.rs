//! What the one running step owns, and its way through the tables.

use std::ops::Range;
use std::sync::Arc;

use pulp::Arch;
use rayon::prelude::*;

use super::report::StepReport;
use super::shard::{Outcome, Task, Worker};
use crate::embedding::commit::Commit;
use crate::embedding::row::Update;
use crate::embedding::state::TableState;
use crate::embedding::table::TableShard;
use crate::embedding::versions::{Attempt, Hasher, Lease, Timeline};
use crate::error::Result;
use crate::sync::{as_only_writer, in_user_model};

/// A table's shards go to rayon from this many occurrences, each counted as its weights plus
/// `OVERHEAD`. That is about a fifth of a millisecond: waking a thread costs too much for less.
const PARALLEL_WORK: usize = 200_000;
const OVERHEAD: usize = 48;

pub(crate) struct Stepper {
    timeline: Timeline,
    /// By the table's number.
    shards: Vec<Vec<TableShard>>,
    hasher: Hasher,
    arch: Arch,
}

impl Stepper {
    pub(crate) fn new(timeline: Timeline) -> Self {
        let (shards, hasher, arch) = (Vec::new(), Hasher::new(), Arch::new());
        Self {
            timeline,
            shards,
            hasher,
            arch,
        }
    }

    #[cfg(all(test, not(tensorhold_model)))]
    pub(crate) fn with_arch(self, arch: Arch) -> Self {
        Self { arch, ..self }
    }

    /// Applies `commits`, brings the counts in `tables` up to date, and returns a lease on the new step.
    /// It writes only the `owned` shards, and `confirm` has the last word. After an error nothing has
    /// changed that anyone can read.
    pub(crate) fn step(
        &mut self,
        tables: &mut [TableState],
        commits: &[Arc<Commit>],
        owned: Range<usize>,
        confirm: impl FnOnce(Result<StepReport>) -> Result<StepReport>,
    ) -> Result<(Lease, StepReport)> {
        for TableState { table, .. } in &tables[self.shards.len()..] {
            self.shards
                .push(table.0.shards.take().expect("only this takes them"));
        }
        let attempt = self.timeline.attempt();
        let step = attempt.step();
        let mut report = StepReport {
            step,
            commits: commits.len(),
            ..Default::default()
        };

        let applied = tables
            .iter_mut()
            .zip(&mut self.shards)
            .try_for_each(|(state, shards)| {
                let table = &state.table;
                let batches = commits
                    .iter()
                    .filter_map(|commit| commit.batches.get(table.0.number));
                let batches = Vec::from_iter(batches);
                state.updates += u64::from(batches.iter().any(|batch| batch.has_gradient()));
                let update = Update::new(
                    &table.0.config.optimizer,
                    state.learning_rate,
                    state.updates,
                );
                let (hasher, arch) = (self.hasher, self.arch);
                let task = Task {
                    table,
                    batches,
                    update,
                    hasher,
                    arch,
                };
                report.add_rows(run(
                    &task,
                    &attempt,
                    owned.start,
                    &mut shards[owned.clone()],
                )?);
                let removed = shards
                    .iter()
                    .flat_map(|shard| shard.rows.removed().chain(shard.waiting.removed()));
                state
                    .removals
                    .record(step, removed, state.stats.rows + state.stats.waiting)?;
                state.count(shards);
                Ok(())
            });
        let report = confirm(applied.map(|()| report))?;
        Ok((attempt.publish(), report))
    }
}

/// `shards` are numbered from `first`.
fn run(
    task: &Task<'_>,
    attempt: &Attempt<'_>,
    first: usize,
    shards: &mut [TableShard],
) -> Result<StepReport> {
    let occurrences: usize = (task.batches.iter())
        .map(|batch| batch.edits.len() + batch.gradients.len())
        .sum();
    let large = occurrences * (task.table.dim() + OVERHEAD) >= PARALLEL_WORK;
    let worker = || Worker::new(task, attempt);
    let work = |worker: &mut Worker<'_>, (position, shard)| worker.run(first + position, shard);
    let outcomes: Vec<Result<Outcome>> =
        if large && !in_user_model() && rayon::current_num_threads() > 1 {
            shards
                .par_iter_mut()
                .enumerate()
                .map_init(worker, work)
                .collect()
        } else {
            let (mut worker, shards) = (worker(), shards.iter_mut().enumerate());
            as_only_writer(|| shards.map(|shard| work(&mut worker, shard)).collect())
        };

    let (mut report, mut not_finite) = (StepReport::default(), Vec::new());
    for outcome in outcomes {
        let outcome = outcome?;
        report.add_rows(outcome.report);
        not_finite.extend(outcome.not_finite);
    }
    match not_finite.into_iter().min() {
        Some(id) => Err(task.table.not_finite("updated row", Some(id), None)),
        None => Ok(report),
    }
}
