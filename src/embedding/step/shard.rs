//! One shard's part of a step: edits, admission, updates and eviction.

use pulp::{Arch, Simd};

use super::gather::{Edit, Gathered};
use super::report::StepReport;
use super::rows::{RowMaker, Start};
use crate::embedding::admission;
use crate::embedding::commit::Batch;
use crate::embedding::row::{Format, Kernel, Update};
use crate::embedding::table::{Table, TableShard};
use crate::embedding::versions::{Attempt, Cursor, Editor, Hasher};
use crate::error::{Error, Result};

/// How many ids ahead a table with admission looks among its waiting ids.
const LOOKAHEAD: usize = 8;

/// What one step asks of one table.
pub(super) struct Task<'a> {
    pub(super) table: &'a Table,
    pub(super) batches: Vec<&'a Batch>,
    pub(super) update: Update,
    pub(super) hasher: Hasher,
    pub(super) arch: Arch,
}

/// What became of a shard.
#[derive(Default)]
pub(super) struct Outcome {
    pub(super) report: StepReport,
    /// The lowest id whose new row is not finite.
    pub(super) not_finite: Option<u64>,
}

/// Works through shards of one table, on one thread.
pub(super) struct Worker<'a> {
    task: &'a Task<'a>,
    attempt: &'a Attempt<'a>,
    gathered: Gathered<'a>,
    rows: RowMaker<'a>,
}

impl<'a> Worker<'a> {
    pub(super) fn new(task: &'a Task<'a>, attempt: &'a Attempt<'a>) -> Self {
        Self {
            task,
            attempt,
            gathered: Gathered::new(&task.batches, task.table.dim(), task.hasher),
            rows: RowMaker::new(task.table, &task.update, attempt.step()),
        }
    }

    pub(super) fn run(&mut self, number: usize, shard: &mut TableShard) -> Result<Outcome> {
        let rows = shard.rows.begin(self.attempt);
        let admitting = self.task.table.0.config.admit_after > 1;
        let waiting = admitting.then(|| shard.waiting.begin(self.attempt));
        let (mut rows, mut waiting) = (rows?, waiting.transpose()?);

        let refused = |_| Error::out_of_memory("a step's gradients");
        self.gathered.gather(number).map_err(refused)?;
        for map in waiting.iter_mut().chain([&mut rows]) {
            map.reserve(self.gathered.ids().len())?;
        }
        let mut outcome = self.task.table.0.format.dispatch(
            self.task.arch,
            Pass {
                gathered: &self.gathered,
                maker: &mut self.rows,
                admit_after: self.task.table.0.config.admit_after,
                rows: &mut rows,
                waiting: waiting.as_mut(),
            },
        )?;
        outcome.report.evicted = rows.evict()?;
        if let Some(waiting) = waiting {
            let limit = self.task.table.0.config.waiting_limits().rows;
            let class = |words: &[u32]| admission::class_under(limit, words[1]);
            outcome.report.dropped =
                waiting.evict_by_class(class, |counts| admission::excess(counts, limit))?;
        }
        Ok(outcome)
    }
}

/// The loop over a shard's ids, which is compiled for each instruction set.
struct Pass<'a, 'step, 'shard> {
    gathered: &'a Gathered<'step>,
    maker: &'a mut RowMaker<'step>,
    admit_after: u32,
    rows: &'a mut Editor<'shard>,
    waiting: Option<&'a mut Editor<'shard>>,
}

impl Kernel for Pass<'_, '_, '_> {
    type Output = Result<Outcome>;

    #[inline(always)]
    fn run<S: Simd, const DIM: usize>(self, simd: S) -> Result<Outcome> {
        let Self {
            gathered,
            maker,
            admit_after,
            rows,
            mut waiting,
        } = self;
        let (ids, mut outcome) = (gathered.ids(), Outcome::default());
        let format = maker.format().known::<DIM>();
        rows.for_each(
            ids,
            format.words,
            #[inline(always)]
            |number, row| {
                let (id, edit) = (ids[number], gathered.edit(number));
                let mut updated = gathered.has_gradient(number);
                if let Some(waiting) = &mut waiting {
                    ids.get(number + LOOKAHEAD)
                        .inspect(|&&id| _ = waiting.prefetch(id));
                    if edit.is_some() || !row.has_row() {
                        updated =
                            admit(waiting, id, edit, gathered.occurrences(number), admit_after)?;
                    }
                }
                if updated {
                    gathered.sum(simd, number, &mut maker.gradient[..format.dim]);
                }
                write(simd, &format, row, edit, updated, maker, &mut outcome)
            },
        )?;
        Ok(outcome)
    }
}

/// Counts the `occurrences` of an id that has no row or has an `edit`. Says whether its gradient, if it
/// has one, is applied.
#[inline(always)]
fn admit(
    waiting: &mut Editor<'_>,
    id: u64,
    edit: Option<Edit<'_>>,
    occurrences: u32,
    admit_after: u32,
) -> Result<bool> {
    let step = waiting.step();
    let counted = waiting.cursor(id);
    let waited = counted.get().filter(|_| edit.is_none());
    let class = waited.map_or_else(|| admission::draw_class(step, id), |words| words[1]);
    let count = match edit {
        Some(Edit::Assign(_)) => admit_after,
        Some(Edit::Remove) => occurrences,
        None => occurrences.saturating_add(counted.get().map_or(0, |words| words[0])),
    };
    if (1..admit_after).contains(&count) {
        counted.put()?.1.copy_from_slice(&[count, class]);
    } else {
        counted.remove()?;
    }
    Ok(occurrences > 0 && count >= admit_after)
}

/// Makes the one new version that follows from the id's `edit` and then, if it is `updated`, its gradient.
#[inline(always)]
fn write(
    simd: impl Simd,
    format: &Format,
    row: Cursor<'_>,
    edit: Option<Edit<'_>>,
    updated: bool,
    maker: &mut RowMaker<'_>,
    Outcome { report, not_finite }: &mut Outcome,
) -> Result<()> {
    match edit {
        Some(Edit::Assign(_)) => report.assigned += 1,
        Some(Edit::Remove) => report.removed += usize::from(row.has_row()),
        None => {}
    }
    if !updated {
        match edit {
            Some(Edit::Assign(values)) => maker.assign(values, row.put()?.1),
            Some(Edit::Remove) => row.remove()?,
            None => {}
        }
        return Ok(());
    }

    let (id, (old, new)) = (row.id(), row.put()?);
    let start = match (edit, old) {
        (Some(Edit::Assign(values)), _) => Start::Assigned(values),
        (None, Some(old)) => Start::Stored(old),
        (Some(Edit::Remove), _) | (None, None) => Start::Initial,
    };
    report.updated += 1;
    report.admitted += usize::from(matches!(start, Start::Initial));
    if !maker.update(simd, format, id, start, new) {
        *not_finite = Some(not_finite.map_or(id, |lowest| lowest.min(id)));
    }
    Ok(())
}
