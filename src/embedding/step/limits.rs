//! Eviction. A limit such as `max_rows` applies to a whole table, so the ranks have to agree on
//! which rows go. They do so in two exchanges, each of which covers all tables.
//!
//! 1. Each rank says how many rows it has in each class of the order of eviction. All ranks can
//!    then compute how many rows each class has to lose.
//! 2. For a class that has to lose `n` rows, each rank lists its `n` oldest. The `n` oldest of all
//!    the listed rows are evicted.
//!
//! A table that evicts by frequency counts as one class here. Each of its rows is listed with the
//! step at which its count will have decayed to one, in place of the step that made it.
//!
//! The second exchange is left out if no table is past its limit. A store in one process runs the
//! same code, as its own only peer.

use super::report::StepReport;
use super::task::{Context, Editors, Task};
use crate::embedding::plan::with_scratch;
use crate::embedding::policy::admission;
use crate::embedding::versions::{Candidate, Editor, Heads, Step};
use crate::error::Result;
use crate::rows::room;

const WHAT: &str = "a list of rows to evict";

/// The ranks that take a step together. If either call fails, it does so on all of them, and the
/// step is over.
pub(crate) trait Peers {
    /// Sends this rank's numbers to all ranks, and returns every rank's numbers.
    fn share(&mut self, ours: Result<Vec<u64>>) -> Result<Vec<Vec<u64>>>;

    /// Returns the combined report of all ranks, if the step has succeeded on each of them.
    fn confirm(&mut self, ours: Result<StepReport>) -> Result<StepReport>;
}

/// One of a table's maps, with its limit.
struct Limited<'a, 'step> {
    editor: &'a mut Editor<'step>,
    limit: usize,
    /// The half-life of its counts, if it evicts by frequency.
    half_life: Option<u64>,
    /// The counter in the step's report to which the map's evictions are added.
    lost: &'a mut usize,
}

impl<'step> Task<'step> {
    /// Whether the table may have gone past a limit in this step.
    ///
    /// All ranks must get the same answer. They do, since they have compared the settings of this
    /// step and of the table's last one. The answer must not depend on whether the table has been
    /// reconfigured, or on the settings that a new table was added with, since ranks may differ in
    /// those.
    pub(super) fn is_limited(&self) -> bool {
        let (state, config) = (self.state, &self.state.setup().config);
        let is_tighter = || !state.is_new && config.is_tighter_than(&state.storage.setup.config);
        (!self.input.is_empty() || is_tighter())
            && (config.max_rows.is_some() || config.admit_after > 1)
    }

    /// The table's maps with their limits. There are none until the task has been written.
    fn maps(&mut self) -> impl Iterator<Item = Limited<'_, 'step>> {
        let step = self.editors.as_ref().map(|editors| editors.rows.step());
        let half_life = step
            .and_then(|step| self.decay(step))
            .map(|decay| decay.half_life);
        let (
            config,
            StepReport {
                evicted, dropped, ..
            },
        ) = (&self.state.setup().config, &mut self.report);
        let maps = self.editors.as_mut().map(|Editors { rows, waiting }| {
            let rows = Limited {
                editor: rows,
                limit: config.max_rows.unwrap_or(usize::MAX),
                half_life,
                lost: evicted,
            };
            let waiting = waiting.as_mut().map(|editor| Limited {
                editor,
                limit: config.waiting_limit(),
                half_life: None,
                lost: dropped,
            });
            [Some(rows), waiting]
        });
        maps.into_iter().flatten().flatten()
    }

    /// Evicts the rows and the waiting ids that have been idle for the table's `evict_idle` steps.
    pub(super) fn evict_idle(&mut self, context: Context<'_>) -> Result<()> {
        let (config, clock) = (&self.state.setup().config, &self.progress.clock);
        let idle = config
            .evict_idle
            .filter(|_| !config.frozen && !context.is_load);
        let Some(last) = idle.and_then(|idle| clock.last_idle_step(context.attempt.step(), idle))
        else {
            return Ok(());
        };
        with_scratch(0, |heads| {
            self.maps().try_for_each(|mut map| {
                (0..map.editor.classes()).try_for_each(|class| {
                    let idle = map.editor.oldest(class, usize::MAX, last, heads)?;
                    map.evict(&idle, heads)
                })
            })
        })
    }
}

impl Limited<'_, '_> {
    /// The number of classes that the exchanges treat separately. It is 1 for eviction by
    /// frequency.
    fn classes(&self) -> usize {
        self.half_life.map_or(self.editor.classes(), |_| 1)
    }

    /// The number of rows in each of those [classes](Self::classes).
    fn census(&self) -> Vec<usize> {
        match self.half_life {
            Some(_) => vec![self.editor.len()],
            None => self.editor.census(),
        }
    }

    /// The first `count` rows of one of those [classes](Self::classes), in the order of eviction.
    fn first(&mut self, class: usize, count: usize, heads: &mut Heads) -> Result<Vec<Candidate>> {
        let Some(half_life) = self.half_life else {
            return self.editor.oldest(class, count, Step::MAX, heads);
        };
        let mut first = Vec::<Candidate>::new();
        for class in 0..self.editor.classes() {
            // A row of this class outlives a row of class 0 by `lead` steps. Once there are `count`
            // candidates, only rows that would go before the last of them matter.
            let (lead, cut) = (class as u64 * half_life, first.get(count - 1));
            let Some(last) = cut.map_or(Some(Step::MAX), |cut| cut.step.earlier_by(lead)) else {
                break;
            };
            let rows = self.editor.oldest(class, count, last, heads)?.into_iter();
            room::extend(
                &mut first,
                rows.map(|row| Candidate {
                    step: row.step.later_by(lead),
                    ..row
                }),
                WHAT,
            )?;
            first.sort_unstable();
            first.truncate(count);
        }
        Ok(first)
    }

    fn evict(&mut self, rows: &[Candidate], heads: &mut Heads) -> Result<()> {
        if !rows.is_empty() {
            heads.set(rows.iter().map(|row| row.id))?;
            *self.lost += self.editor.remove(heads)?;
        }
        Ok(())
    }
}

/// One class of one map that is past its limit.
struct Excess {
    map: usize,
    class: usize,
    /// How many rows all ranks together evict from it.
    count: usize,
    /// This rank's oldest rows.
    oldest: Vec<Candidate>,
}

/// Evicts rows until the tables of `tasks` are within their limits. `written` is the outcome of
/// writing them, and `share` does one exchange, as [`Peers::share`] does.
///
/// An outer error is one that all ranks have got. An inner error happened on this rank after the
/// last exchange, so the others do not know of it yet.
pub(super) fn enforce<'a, 'step: 'a>(
    tasks: impl Iterator<Item = &'a mut Task<'step>>,
    written: Result<()>,
    mut share: impl FnMut(Result<Vec<u64>>) -> Result<Vec<Vec<u64>>>,
) -> Result<Result<()>> {
    let mut maps = Vec::from_iter(
        tasks
            .flat_map(Task::maps)
            .filter(|map| map.limit < usize::MAX),
    );
    let census = written.map(|()| {
        maps.iter()
            .flat_map(Limited::census)
            .map(|rows| rows as u64)
            .collect()
    });
    let mut ranks = Vec::from_iter(share(census)?.into_iter().map(Vec::into_iter));
    let mut excesses = Vec::new();
    for (map, limited) in maps.iter().enumerate() {
        let total = |_| ranks.iter_mut().filter_map(Iterator::next).sum::<u64>() as usize;
        let counts = admission::excess(
            &Vec::from_iter((0..limited.classes()).map(total)),
            limited.limit,
        );
        let past = counts
            .into_iter()
            .enumerate()
            .filter(|&(_, count)| count > 0);
        excesses.extend(past.map(|(class, count)| Excess {
            map,
            class,
            count,
            oldest: Vec::new(),
        }));
    }
    if excesses.is_empty() {
        return Ok(Ok(()));
    }

    with_scratch(excesses.iter().map(|excess| excess.count).sum(), |heads| {
        let mut numbers = Vec::new();
        let listed = excesses.iter_mut().try_for_each(
            |Excess {
                 map,
                 class,
                 count,
                 oldest,
             }| {
                *oldest = maps[*map].first(*class, *count, heads)?;
                room::reserve(&mut numbers, 1 + 2 * oldest.len(), WHAT)?;
                numbers.push(oldest.len() as u64);
                numbers.extend(oldest.iter().flat_map(|row| [row.step.get(), row.id]));
                Ok(())
            },
        );
        let mut ranks = Vec::from_iter(
            share(listed.map(|()| numbers))?
                .into_iter()
                .map(Vec::into_iter),
        );
        Ok(excesses.iter().try_for_each(
            |Excess {
                 map, count, oldest, ..
             }| {
                let last = nth_oldest(&mut ranks, count - 1)?;
                let ours = oldest.partition_point(|row| last.is_none_or(|last| *row <= last));
                maps[*map].evict(&oldest[..ours], heads)
            },
        ))
    })
}

/// Reads the next list of rows from each rank's numbers, merges the lists, and returns the row at
/// position `n` in the order of eviction. Returns `None` if there are not that many.
fn nth_oldest(ranks: &mut [impl Iterator<Item = u64>], n: usize) -> Result<Option<Candidate>> {
    let mut rows = Vec::new();
    for numbers in ranks {
        for _ in 0..numbers.next().unwrap_or(0) {
            let Some((step, id)) = numbers.next().zip(numbers.next()) else {
                break;
            };
            let step = Step::new(step);
            room::push(&mut rows, Candidate { step, id }, WHAT)?;
        }
    }
    Ok((n < rows.len()).then(|| *rows.select_nth_unstable(n).1))
}
