//! What a commit sends to another rank: for each of that rank's ids, the last edit and the sum of the gradients.
//!
//! A step sums each commit's gradients from zero before it adds the commits. A sum from zero is never
//! negative zero, so summing it from zero again changes no bit. The receiver can therefore treat it as
//! a commit that pushed each id once, and only admission and eviction by frequency need to know better.
//!
//! Every rank hears of every table that the commit names, so all agree on which tables a step has touched.

use std::iter;

use pulp::{Arch, Simd};

use crate::embedding::commit::{Commit, Edit};
use crate::embedding::placement::Placement;
use crate::embedding::plan::with_scratch;
use crate::embedding::row::{ANY, Kernel};
use crate::embedding::state::{TableState, Tables};
use crate::embedding::step::{Gathered, Input, Inputs, LastEdits};
use crate::error::Result;
use crate::ranks::{Message, Received, well_formed};
use crate::rows::room::{self, Floats};

const WHAT: &str = "the ids and rows that travel between ranks";

/// Appends each other rank's part of `commit` to its message.
pub(super) fn write(
    commit: &Commit,
    tables: &Tables,
    placement: Placement,
    messages: &mut [Message],
) -> Result<()> {
    let inputs = Inputs::new(iter::once(commit));
    let mut numbers = inputs.tables();
    numbers.retain(|&number| tables.get(number).is_some());
    placement
        .others(messages)
        .for_each(|(_, to)| to.number(numbers.len() as u64));
    for number in numbers {
        let (state, input) = (&tables[number], inputs.of(number));
        let header = [
            number,
            input.edits.len(),
            input.sources.len(),
            input.given(),
        ]
        .map(|count| count as u64);
        placement
            .others(messages)
            .for_each(|(_, to)| to.append(&header));
        if !input.edits.is_empty() {
            write_edits(state, input, placement, messages)?;
        }
        if !input.sources.is_empty() {
            let summing = |memory: &mut _| {
                state.setup().format.dispatch(
                    Arch::new(),
                    Summing {
                        state,
                        input,
                        placement,
                        messages,
                        memory,
                    },
                )
            };
            with_scratch(input.pushed(), summing)?;
        }
    }
    Ok(())
}

fn write_edits(
    state: &TableState,
    input: Input<'_>,
    placement: Placement,
    messages: &mut [Message],
) -> Result<()> {
    let LastEdits { assigned, removed } =
        LastEdits::of(input.edits, state.table.dim(), |id| !placement.holds(id))?;
    for (rank, to) in placement.others(messages) {
        for keeps_state in [false, true] {
            let theirs = || {
                assigned.iter().filter(|edit| {
                    edit.keeps_state == keeps_state && placement.rank_of(edit.id) == rank
                })
            };
            to.list_with(|list| theirs().for_each(|edit| list.append(&[edit.id])));
            to.list_with(|list| theirs().for_each(|edit| list.append(edit.row)));
        }
        to.list_with(|list| {
            removed
                .iter()
                .filter(|&&id| placement.rank_of(id) == rank)
                .for_each(|&id| list.append(&[id]))
        });
    }
    Ok(())
}

#[derive(Default)]
struct Memory {
    gathered: Gathered,
    /// For each rank, the positions of its ids.
    positions: Vec<Vec<u32>>,
    floats: Floats,
}

struct Summing<'a> {
    state: &'a TableState,
    input: Input<'a>,
    placement: Placement,
    messages: &'a mut [Message],
    memory: &'a mut Memory,
}

impl Kernel for Summing<'_> {
    type Output = Result<()>;

    #[inline(always)]
    fn run<S: Simd, const DIM: usize>(self, simd: S) -> Result<()> {
        let Self {
            state,
            input: Input { sources, .. },
            placement,
            messages,
            memory,
        } = self;
        let Memory {
            gathered,
            positions,
            floats,
        } = memory;
        gathered.gather(sources, 0, 1, None::<fn(u64) -> bool>)?;
        let (ids, lists) = (gathered.heads.ids(), &gathered.lists);
        positions.iter_mut().for_each(Vec::clear);
        positions.resize(placement.size, Vec::new());
        (0..).zip(ids).try_for_each(|(position, &id)| {
            room::push(&mut positions[placement.rank_of(id)], position, WHAT)
        })?;

        let dim = if DIM == ANY { state.table.dim() } else { DIM };
        let (sum, total) = floats.resize(2 * dim, WHAT)?.split_at_mut(dim);
        for (rank, to) in placement.others(messages) {
            let theirs = positions[rank].iter().map(|&position| position as usize);
            to.reserve(theirs.len() * (size_of::<u64>() + size_of_val(sum)));
            to.list_with(|list| {
                theirs
                    .clone()
                    .for_each(|position| list.append(&[ids[position]]))
            });
            let counted = theirs
                .clone()
                .filter(|_| state.setup().config.counts_occurrences());
            to.list_with(|list| {
                counted.for_each(|position| list.append(&[lists.occurrences(sources, position)]))
            });
            to.list_with(
                #[inline(always)]
                |list| {
                    for position in theirs {
                        lists.sum(simd, sources, position, sum, total);
                        list.append(sum);
                    }
                },
            );
        }
        Ok(())
    }
}

pub(super) fn read(key: u64, tables: &Tables, from: &Received) -> Result<Commit> {
    let mut commit = Commit::new(key);
    for _ in 0..from.number()? {
        let (table, edits) = (from.number()? as usize, from.number()?);
        let (pushes, given) = (from.number()?, from.number()?);
        let handle = &well_formed(tables.get(table))?.table;
        if edits > 0 {
            let edit = |ids, rows, keeps_state| {
                Edit {
                    table,
                    ids,
                    rows,
                    keeps_state,
                }
                .into()
            };
            for keeps_state in [false, true] {
                let (ids, rows): (Vec<_>, Vec<_>) = (from.list()?, from.list()?);
                well_formed((rows.len() == ids.len() * handle.dim()).then_some(()))?;
                commit.edits.push(edit(ids, Some(rows), keeps_state));
            }
            commit.edits.push(edit(from.list()?, None, false));
        }
        if pushes > 0 {
            let mut push = handle.0.spares.take();
            (*push.heads.ids_mut(), push.counts) = (from.list()?, from.list()?);
            let sums = from.slice_of(push.heads.len() * handle.dim())?;
            push.values.resize(sums.len(), WHAT)?.copy_from_slice(sums);
            push.numbers.clear();
            push.given = given as usize;
            push.group_as_sums();
            commit.pushes.0.push((handle.clone(), push));
        }
    }
    Ok(commit)
}
