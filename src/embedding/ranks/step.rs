//! A step of all ranks, in two exchanges, and up to two more if it touches a table that has a limit.
//!
//! 1. Each rank takes its commits, and sends every other rank their keys and that rank's [sums].
//!    Sums are never merged, so an owner adds them in key order, as one process would.
//! 2. Each makes the new rows of its shards, which no reader sees yet. All agree on the rows that limits evict.
//! 3. Each says whether it has succeeded. Only if all have does any publish, and that cannot fail. Otherwise the next
//!    attempt undoes the new rows, as it does those of any failed step.

use std::sync::Arc;

use super::description::StoreDescription;
use super::sums;
use crate::embedding::commit::Commit;
use crate::embedding::gradients::{GradientSums, Gradients};
use crate::embedding::placement::Placement;
use crate::embedding::savable;
use crate::embedding::state::{State, Tables};
use crate::embedding::step::{Choices, Evicted, Peers, StepReport};
use crate::embedding::store::{EmbeddingStore, Running};
use crate::embedding::versions::{Step, Timeline};
use crate::error::{Error, Result};
use crate::ranks::{Group, Message, Received, Transport};
use crate::sync::with_enough_stack;

impl EmbeddingStore {
    /// One rank's part of a store that spans the ranks of `transport`: it holds only its share of each
    /// table's shards. Every rank gives the same `seed`, and adds the same tables in the same order.
    ///
    /// Writers and snapshots read this rank's ids, and those that it has [fetched](Self::fetch_across). They
    /// may push to any. The same commits, under the same keys, give the bits that one process would.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for more ranks than [`SHARDS`](crate::embedding::SHARDS).
    pub fn sharded(seed: u64, transport: &dyn Transport) -> Result<Self> {
        let placement = Placement::of(transport)?;
        let (timeline, lease) = Timeline::new(Step::ZERO);
        Ok(Self::starting_from(
            timeline,
            State {
                placement,
                ..State::empty(lease, seed)
            },
        ))
    }

    /// This rank's part in a step of all.
    pub(in crate::embedding) fn step_with_ranks(
        &self,
        transport: &mut dyn Transport,
        choices: Choices,
    ) -> Result<(StepReport, Evicted)> {
        with_enough_stack(|| self.step_in(transport, choices))
    }

    fn step_in(
        &self,
        transport: &mut dyn Transport,
        choices: Choices,
    ) -> Result<(StepReport, Evicted)> {
        let (placement, mut group) = (Placement::of(transport)?, Group::new(transport)?);
        let call = match choices.is_load {
            true => "as_a_load",
            false => "step_across",
        };
        let ((mut running, state, mut others), received) = group.begin(call, |messages| {
            choices.dense.iter().try_for_each(savable::check_dense)?;
            let (running, state) = (Running::begin(self)?, self.snapshot().0);
            state.placement.check(placement)?;
            let given = Gradients::commits(&choices.gradients, &state.lease)?;
            send(
                &[running.commits(), &given].concat(),
                &state.tables,
                placement,
                messages,
            )?;
            Ok((StoreDescription::new(&state, true), (running, state, given)))
        })?;

        group.reporting_panics(|group| {
            others.extend(receive(received, &state.tables, group)?);
            running.finish(state, others, choices, Some(group))
        })
    }

    /// Like [`sum_gradients`](Self::sum_gradients), for the gradients of all ranks. It returns only the sums of the ids that this
    /// rank holds, for a norm to be taken over all ranks.
    ///
    /// **Not lock-free:** it is collective, and waits for all ranks.
    ///
    /// # Errors
    ///
    /// As for [`step_across`](Self::step_across).
    pub fn sum_gradients_across(
        &self,
        transport: &mut dyn Transport,
        gradients: &[Gradients],
    ) -> Result<Vec<f32>> {
        with_enough_stack(|| self.sum_in(transport, gradients))
    }

    fn sum_in(&self, transport: &mut dyn Transport, gradients: &[Gradients]) -> Result<Vec<f32>> {
        let (placement, state) = (Placement::of(transport)?, self.snapshot().0);
        let mut group = Group::new(transport)?;
        let (mut commits, received) = group.begin("sum_gradients_across", |messages| {
            state.placement.check(placement)?;
            let given = Gradients::commits(gradients, &state.lease)?;
            send(&given, &state.tables, placement, messages)?;
            Ok((StoreDescription::new(&state, false), given))
        })?;
        commits.extend(receive(received, &state.tables, &mut group)?);
        commits.sort_by_key(|commit| commit.key);
        let sum = |_: &mut [Message]| {
            GradientSums::of(&state, &commits, |_| true, |id| placement.holds(id))
        };
        group.exchange(sum).map(|((_, values), _)| values)
    }
}

/// The commits of the other ranks. A failure takes the place of the next exchange.
fn receive(
    received: Vec<Received>,
    tables: &Tables,
    group: &mut Group<'_>,
) -> Result<Vec<Arc<Commit>>> {
    let keys: Vec<_> = received
        .iter()
        .map(Received::slice)
        .collect::<Result<_>>()?;
    check_keys(&keys)?;
    let mut theirs = Vec::new();
    let ours = group.rank;
    let others = keys
        .iter()
        .zip(&received)
        .enumerate()
        .filter(|(rank, _)| *rank != ours);
    for (_, (keys, from)) in others {
        for &key in *keys {
            let commit = sums::read(key, tables, from).map_err(|error| group.fail(|| error))?;
            theirs.push(commit.into());
        }
    }
    Ok(theirs)
}

fn send(
    commits: &[Arc<Commit>],
    tables: &Tables,
    placement: Placement,
    messages: &mut [Message],
) -> Result<()> {
    if let Some(refusal) = commits.iter().find_map(|commit| commit.refusal.as_deref()) {
        return Err(Error::other(format!(
            "{refusal}; call `discard_gradients` on every rank to go on"
        )));
    }
    let keys = Vec::from_iter(commits.iter().map(|commit| commit.key));
    messages.iter_mut().for_each(|to| to.list(&keys));
    let mut commits = commits.iter().filter(|_| placement.size > 1);
    commits.try_for_each(|commit| sums::write(commit, tables, placement, messages))
}

/// Every rank has all `keys`, so all find the same fault with no further exchange.
fn check_keys(keys: &[&[u64]]) -> Result<()> {
    let owned = keys
        .iter()
        .enumerate()
        .flat_map(|(rank, keys)| keys.iter().map(move |&key| (key, rank)));
    let mut owned = Vec::from_iter(owned);
    owned.sort_unstable();
    match owned
        .windows(2)
        .find(|pair| pair[0].0 == pair[1].0 && pair[0].1 != pair[1].1)
    {
        Some(&[(key, first), (_, second)]) => {
            let reason =
                format!("rank {first} and rank {second} both have a commit with key {key}");
            Err(Error::invalid("key", reason))
        }
        _ => Ok(()),
    }
}

impl Peers for Group<'_> {
    fn share(&mut self, ours: Result<Vec<u64>>) -> Result<Vec<Vec<u64>>> {
        let ((), received) = self.exchange(|messages| {
            ours.map(|ours| messages.iter_mut().for_each(|to| to.list(&ours)))
        })?;
        // The others go on to their next exchange, where they learn of a failure here.
        received
            .iter()
            .map(Received::list)
            .collect::<Result<_>>()
            .map_err(|error| self.fail(|| error))
    }

    fn confirm(&mut self, ours: Result<StepReport>) -> Result<StepReport> {
        let (mut report, received) = self.exchange(|messages| {
            let mut report = ours?;
            let counts = report
                .row_counts()
                .map(|count| std::mem::take(count) as u64);
            messages.iter_mut().for_each(|to| to.list(&counts));
            Ok(report)
        })?;
        // The other ranks now publish, so nothing below may need memory.
        self.end();
        for from in received {
            let totals = report.row_counts();
            let counts = from.slice_of::<u64>(totals.len())?;
            for (total, &count) in totals.into_iter().zip(counts) {
                *total += count as usize;
            }
        }
        Ok(report)
    }
}
