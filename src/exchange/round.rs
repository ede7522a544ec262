//! A round that spans several ranks, each with its own copy of the tables.
//!
//! # Protocol
//!
//! Every step ends in an *exchange*, in which each rank sends one message to each rank. A rank whose
//! step has failed reports that instead of data. So all ranks stop at the same exchange, with
//! the same failure, and none waits for a message that will not come.
//!
//! 1. **Agree.** Each rank claims its tables, and all [compare](super::agreement) them.
//! 2. **Scatter.** Each rank runs its share of the workers, and sends each copy to the one rank
//!    that [owns](owner) the row.
//! 3. **Gather.** An owner combines its rows, and sends them to everyone. Shares are consecutive,
//!    so messages in rank order have the copies in key order, and the bits are a single process's.
//! 4. **Commit.** Each rank builds its next versions. Only when all have done so does any publish.
//!
//! A rank sends its own copies once, and its share of the changed rows to each other rank. Neither
//! amount grows with the number of ranks.

use std::array;
use std::ops::Range;
use std::time::Instant;

use rayon::prelude::*;

use super::agreement::Agreed;
use super::message::Message;
use super::step::{Exchange, Failure, Recipients};
use super::wire::Wire;
use crate::averaging::collapse::runs;
use crate::averaging::round::{Claim, publish, recycle};
use crate::averaging::{AveragingProxy, Round, RoundOutcome, RoundStats, Writer};
use crate::error::{Error, Result};
use crate::rows::{Copies, Float, Slab};

/// One rank's end of a group of ranks.
pub(crate) struct Ranks<W: Wire> {
    exchange: Exchange<W>,
    agreed: Agreed,
}

/// The workers that `rank` runs.
pub(crate) fn share(workers: usize, rank: usize, size: usize) -> Range<usize> {
    let start = |rank: usize| (workers as u64 * rank as u64).div_ceil(size as u64) as usize;
    start(rank)..start(rank + 1)
}

/// The rank that combines `row`. Hashing spreads hot rows, and rows at a stride, evenly.
#[inline]
pub(super) fn owner(row: usize, size: usize) -> usize {
    let hash = (row as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((u128::from(hash) * size as u128) >> 64) as usize
}

impl<W: Wire> Ranks<W> {
    pub(crate) fn new(wire: W) -> Self {
        Self {
            exchange: Exchange::new(wire),
            agreed: Agreed::default(),
        }
    }

    pub(crate) fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.exchange.swap_bytes(Recipients::All, &[bytes])
    }

    pub(crate) fn all_to_all(&mut self, messages: &[Vec<u8>]) -> Result<Vec<Vec<u8>>> {
        let (given, size) = (messages.len(), self.exchange.place().1);
        if given != size {
            return Err(Error::invalid(
                "messages",
                format!("there are {given}, for {size} ranks"),
            ));
        }
        self.exchange.swap_bytes(Recipients::Each, messages)
    }

    pub(crate) fn run<T: Float, R: Send, const N: usize>(
        &mut self,
        round: &Round,
        tables: [&AveragingProxy<T>; N],
        work: impl Fn(usize, &mut [Writer<'_, T>; N]) -> Result<R> + Sync,
    ) -> Result<RoundOutcome<R, T, N>> {
        let exchange = &mut self.exchange;
        let (rank, size) = exchange.place();
        if size == 1 {
            return round.run(tables, work);
        }
        let (started, sent) = (Instant::now(), exchange.bytes_sent());
        let mut stats = RoundStats::default();
        let claims = self.agreed.claim(exchange, round, &tables)?;

        let results = exchange.step(Recipients::Each, |out| {
            let workers = share(round.workers(), rank, size);
            let (results, copies) = round.run_workers(workers, &claims, &work)?;
            stats.work_time = started.elapsed();
            round.install(|| scatter(&copies, out));
            recycle(&claims, copies);
            Ok(results)
        })?;

        exchange.reply(|received, out| {
            let mut slabs: [_; N] = array::from_fn(|_| Vec::new());
            for mut from in received {
                while !from.is_empty() {
                    for (slabs, claim) in slabs.iter_mut().zip(&claims) {
                        slabs.push(from.slab(claim.table.width()));
                    }
                }
            }
            (0..N).try_for_each(|t| round.install(|| combine(t, &claims[t], &slabs[t], out)))
        })?;

        let computed = exchange.reply(|received, _| {
            let mut slabs: [_; N] = array::from_fn(|_| Vec::new());
            for mut from in received {
                for (slabs, claim) in slabs.iter_mut().zip(&claims) {
                    stats.copies += from.number();
                    stats.shared_rows += from.number();
                    slabs.push(from.slab(claim.table.width()));
                }
            }
            Ok(round.compute(&claims, slabs)?)
        })?;

        stats.bytes_sent = exchange.bytes_sent() - sent;
        let before = Vec::from_iter(claims.iter().map(|claim| claim.version().id()));
        let outcome = publish(claims, computed, results, stats, started);
        for (before, after) in before.into_iter().zip(&outcome.snapshots) {
            self.agreed.replace(before, after.id());
        }
        Ok(outcome)
    }
}

/// Writes to each rank a slab for each worker and table, with the copies of the rows that it owns.
fn scatter<T: Float, const N: usize>(copies: &[[Copies<T>; N]], messages: &mut [Message]) {
    let (copies, size) = (copies.as_flattened(), messages.len());
    let by_owner = |copies: &Copies<T>| {
        let mut slots = vec![Vec::new(); size];
        for (slot, &row) in copies.rows().iter().enumerate() {
            slots[owner(row, size)].push(slot);
        }
        slots
    };
    let slots: Vec<_> = copies.par_iter().map(by_owner).collect();
    let pack = |(to, message): (usize, &mut Message)| {
        for (copies, slots) in copies.iter().zip(&slots) {
            let width = copies.width();
            let (rows, elements) = message.push_slab(slots[to].len(), width);
            for (position, &slot) in slots[to].iter().enumerate() {
                rows[position] = copies.rows()[slot];
                elements[position * width..][..width].copy_from_slice(copies.at(slot));
            }
        }
    };
    messages.par_iter_mut().enumerate().for_each(pack);
}

/// Writes the number of copies in `slabs`, that of the rows with several, and the new rows.
fn combine<T: Float>(
    position: usize,
    claim: &Claim<'_, T>,
    slabs: &[Slab<'_, T>],
    message: &mut Message,
) -> Result<(), Failure> {
    let width = claim.table.width();
    let failed = claim.table.spares().with_order(|order| {
        let items = order.of(slabs);
        let runs = Vec::from_iter(runs(items));
        message.push_number(items.len());
        message.push_number(runs.iter().filter(|run| run.len() > 1).count());
        let (rows, elements) = message.push_slab(runs.len(), width);
        (rows.iter_mut().zip(&runs)).for_each(|(row, run)| *row = run[0].row);

        claim.plan(slabs).combine_all(&runs, elements).err()
    });
    failed.map_or(Ok(()), |(row, error)| {
        Err(Failure::at([position, row], error.in_table(claim.position)))
    })
}
