//! A call's features, each a table and its bags, and how they are cut into jobs for threads.

use ndarray::{ArrayBase, Axis, Ix2, RawData};

use super::bags::Bags;
use super::state::State;
use super::table::Table;
use super::threads::{self, Team};
use crate::error::{Error, Result};

/// A feature is cut into at least this many jobs, or not at all. The step has to merge the parts
/// again, which takes as long as a second thread would save.
const LEAST_PARTS: usize = if cfg!(any(tensorhold_model, fuzzing)) {
    2
} else {
    3
};

/// One thread's unit of work: some consecutive bags of one feature, and the block of the output or
/// of the gradients that has a row for each bag.
pub(super) struct Job<'a, Block> {
    pub(super) table: &'a Table,
    pub(super) bags: Bags<'a>,
    pub(super) block: Block,
}

impl<Block> Job<'_, Block> {
    pub(super) fn work(&self) -> usize {
        threads::work(self.bags.ids.len(), self.table.dim())
    }
}

/// A call's features, after they have been checked against a state.
#[derive(Clone, Copy)]
pub(super) struct Features<'a> {
    list: &'a [(&'a Table, &'a Bags<'a>)],
    /// The number of bags, and the sum of the tables' widths.
    pub(super) shape: (usize, usize),
    /// The estimated cost of the call, from [`threads::work`].
    pub(super) work: usize,
}

impl<'a> Features<'a> {
    /// Refuses a table that `state` cannot read, and unequal numbers of bags.
    pub(super) fn new(list: &'a [(&'a Table, &'a Bags<'a>)], state: &State) -> Result<Self> {
        let Some(&(first, first_bags)) = list.first() else {
            return Err(Error::invalid("features", "there are none"));
        };
        let (mut width, mut work) = (0, 0_usize);
        for (position, &(table, bags)) in list.iter().enumerate() {
            state.check(table)?;
            if bags.len() != first_bags.len() {
                let (name, first) = (table.name(), first.name());
                let reason = format!(
                    "feature {position} (`{name}`) has {} bags, and feature 0 (`{first}`) has {}",
                    bags.len(),
                    first_bags.len()
                );
                return Err(Error::invalid("features", reason));
            }
            (width, work) = (
                width + table.dim(),
                work.saturating_add(threads::work(bags.ids.len(), table.dim())),
            );
        }
        Ok(Self {
            list,
            shape: (first_bags.len(), width),
            work,
        })
    }

    pub(super) fn tables(self) -> impl Iterator<Item = &'a Table> {
        self.list.iter().map(|&(table, _)| table)
    }

    /// Refuses an array that does not have a row for each bag, and columns for each table.
    pub(super) fn check_shape(self, what: &'static str, shape: (usize, usize)) -> Result<()> {
        if shape == self.shape {
            return Ok(());
        }
        let error = Error::invalid(
            what,
            format!("expected the shape {:?}, got {shape:?}", self.shape),
        );
        Err(match self.list {
            [(table, _)] => error.about_table(table.name()),
            _ => error,
        })
    }

    /// Cuts the features into jobs for `team`, in order. `array` has the features' shape, and is
    /// divided among the jobs. `split` cuts an array in two along an axis.
    pub(super) fn jobs<S: RawData>(
        self,
        team: Team<'_>,
        mut array: ArrayBase<S, Ix2>,
        split: impl Fn(ArrayBase<S, Ix2>, Axis, usize) -> (ArrayBase<S, Ix2>, ArrayBase<S, Ix2>),
    ) -> Vec<Job<'a, ArrayBase<S, Ix2>>> {
        let mut jobs = Vec::with_capacity(self.list.len());
        for &(table, bags) in self.list {
            let mut columns;
            (columns, array) = split(array, Axis(1), table.dim());
            let parts = team
                .parts(threads::work(bags.ids.len(), table.dim()))
                .min(bags.len());
            let (parts, mut start) = (if parts < LEAST_PARTS { 1 } else { parts }, 0);
            for part in 1..parts {
                let (end, block);
                end = bags.first_from(bags.ids.len() * part / parts).max(start);
                (block, columns) = split(columns, Axis(0), end - start);
                jobs.push(Job {
                    table,
                    bags: bags.part(start..end),
                    block,
                });
                start = end;
            }
            jobs.push(Job {
                table,
                bags: bags.part(start..bags.len()),
                block: columns,
            });
        }
        jobs
    }
}
