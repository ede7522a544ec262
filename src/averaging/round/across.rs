//! A round that spans several ranks, each with its own copy of the tables.
//!
//! # Protocol
//!
//! Each stage ends in an [exchange](crate::ranks), which succeeds on all ranks or on none.
//!
//! 1. **Agree.** Each rank claims its tables, and all [compare](super::agreement) them.
//! 2. **Scatter.** Each rank runs its share of the workers, and sends each copy of a row to the one
//!    rank that [owns](owner) that row.
//! 3. **Gather.** An owner combines the copies of its rows, and sends the results to everyone. Each
//!    rank runs consecutive workers, so messages in rank order have the copies in key order, and the
//!    bits are those of a single process.
//! 4. **Commit.** Each rank builds its next versions. Only when all have done so does any publish.
//!
//! A rank sends its own copies once, and its share of the changed rows to each other rank. Neither
//! amount grows with the number of ranks.

use std::array;
use std::ops::Range;
use std::time::Instant;

use rayon::prelude::*;

use super::agreement;
use super::claim::Claim;
use super::outcome::{RoundOutcome, RoundStats, publish};
use super::run::{Round, recycle};
use crate::averaging::collapse::runs;
use crate::averaging::proxy::AveragingProxy;
use crate::averaging::writer::Writer;
use crate::error::{Error, Result};
use crate::ranks::{Failure, Group, Message, Received, Transport, well_formed};
use crate::rows::{Copies, Float, Slab, room};
use crate::sync::with_enough_stack;

impl Round {
    /// The workers that this rank runs in [`run_across`](Self::run_across). With more ranks than
    /// workers, some ranks run none.
    pub fn local_workers(&self, transport: &dyn Transport) -> Range<usize> {
        self.share(transport.rank(), transport.size())
    }

    /// Like [`run`](Self::run), with the workers shared out among the ranks of `transport`, which
    /// must all make this call. Each rank's tables end with the bits that `run` would give them.
    ///
    /// The outcome has the results of [this rank's workers](Self::local_workers) only.
    ///
    /// **Not lock-free:** it waits for all ranks. Readers of the tables still never wait.
    ///
    /// # Errors
    ///
    /// If the round fails on one rank it fails on all, and no table has changed. The rank with the
    /// lowest failing worker or row gets the error that `run` would give, and the others get its
    /// text in an [`Error::Rank`].
    ///
    /// [`Error::Invalid`], before any worker runs, if the ranks differ in the number of workers, or
    /// in a table's shape, type, rule, limits or values. Two custom rules are taken to be the same.
    ///
    /// An error of the transport itself may reach only some ranks.
    ///
    /// # Panics
    ///
    /// Passes on a panic of `work` or of a custom rule, once the other ranks have been told.
    pub fn run_across<T: Float, R: Send, const N: usize>(
        &self,
        transport: &mut dyn Transport,
        tables: [&AveragingProxy<T>; N],
        work: impl Fn(usize, &mut [Writer<'_, T>; N]) -> Result<R> + Sync,
    ) -> Result<RoundOutcome<R, T, N>> {
        let mut group = Group::new(transport)?;
        if group.size == 1 {
            return self.run(tables, work);
        }
        match with_enough_stack(|| self.run_in(&mut group, tables, work)) {
            Err(Error::Rank {
                rank,
                own: Some(own),
                ..
            }) if rank == group.rank => Err(*own),
            outcome => outcome,
        }
    }

    fn share(&self, rank: usize, size: usize) -> Range<usize> {
        let start = |rank| (self.workers() as u64 * rank as u64).div_ceil(size as u64) as usize;
        start(rank)..start(rank + 1)
    }

    fn run_in<T: Float, R: Send, const N: usize>(
        &self,
        group: &mut Group<'_>,
        tables: [&AveragingProxy<T>; N],
        work: impl Fn(usize, &mut [Writer<'_, T>; N]) -> Result<R> + Sync,
    ) -> Result<RoundOutcome<R, T, N>> {
        let (started, mut stats) = (Instant::now(), RoundStats::default());
        let (claims, stamps) = agreement::claim(group, self, &tables)?;

        let workers = self.share(group.rank, group.size);
        let (results, received) = group.exchange(|messages| {
            let (results, copies) = self.run_workers(workers, &claims, &work)?;
            stats.work_time = started.elapsed();
            self.install(|| scatter(&copies, messages));
            recycle(&claims, copies);
            Ok(results)
        })?;

        let ((), received) = group.exchange_with_order(|messages| {
            let slabs = read_slabs::<T, N>(&received, &claims)?;
            let combine = |table| self.install(|| combine(table, &claims[table], &slabs[table]));
            let combined: Vec<_> = (0..N).map(combine).collect::<Result<_, _>>()?;
            drop(received);
            messages.iter_mut().for_each(|to| gather(&combined, to));
            Ok(())
        })?;

        let (computed, _) = group.exchange(|_| {
            for from in &received {
                stats.copies += from.number()? as usize;
                stats.shared_rows += from.number()? as usize;
            }
            self.compute(&claims, read_slabs::<T, N>(&received, &claims)?)
        })?;

        stats.bytes_sent = group.bytes_sent;
        let outcome = publish(claims, computed, results, stats, started);
        for ((table, version), stamp) in tables.iter().zip(&outcome.snapshots).zip(stamps) {
            table.table().spares().put_stamp(version.id(), stamp);
        }
        Ok(outcome)
    }
}

/// The rank that combines the copies of `row`. Hashing spreads hot rows, and rows at a stride, evenly.
#[inline]
fn owner(row: usize, size: usize) -> usize {
    let hash = (row as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((u128::from(hash) * size as u128) >> 64) as usize
}

/// Writes to each rank a slab for each worker and table, with the copies of the rows that it owns.
fn scatter<T: Float, const N: usize>(by_worker: &[[Copies<T>; N]], messages: &mut [Message]) {
    let (copies, size) = (by_worker.as_flattened(), messages.len());
    let by_owner = |copies: &Copies<T>| {
        let mut slots = vec![Vec::new(); size];
        for (slot, &row) in copies.rows().iter().enumerate() {
            slots[owner(row, size)].push(slot);
        }
        slots
    };
    let slots: Vec<_> = copies.par_iter().map(by_owner).collect();
    let pack = |(rank, to): (usize, &mut Message)| {
        let slabs = copies.iter().zip(slots.iter().map(|slots| &slots[rank]));
        let bytes =
            |(copies, slots): (&Copies<T>, &Vec<_>)| slab_bytes::<T>(slots.len(), copies.width());
        to.reserve(size_of::<u64>() + slabs.clone().map(bytes).sum::<usize>());
        to.number(by_worker.len() as u64);
        for (copies, slots) in slabs {
            to.list_with(|list| {
                slots
                    .iter()
                    .for_each(|&slot| list.append(&[copies.rows()[slot]]))
            });
            to.list_with(|list| slots.iter().for_each(|&slot| list.append(copies.at(slot))));
        }
    };
    messages.par_iter_mut().enumerate().for_each(pack);
}

/// The most bytes that a slab takes in a message: two lists, each with a length and padding.
fn slab_bytes<T>(rows: usize, width: usize) -> usize {
    rows * (size_of::<usize>() + width * size_of::<T>()) + 4 * size_of::<u64>()
}

/// Borrows each table's slabs from the messages, in rank order. A message has a count, and then that
/// many sets of one slab for each table. A slab is a list of row numbers and a list of elements.
fn read_slabs<'a, T: Float, const N: usize>(
    received: &'a [Received],
    claims: &[Claim<'_, T>],
) -> Result<[Vec<Slab<'a, T>>; N]> {
    let mut slabs: [_; N] = array::from_fn(|_| Vec::new());
    for from in received {
        for _ in 0..from.number()? {
            for (slabs, claim) in slabs.iter_mut().zip(claims) {
                let (rows, width) = (from.slice::<usize>()?, claim.table.width());
                let count = claim.version().nrows();
                well_formed(rows.iter().all(|&row| row < count).then_some(()))?;
                slabs.push(Slab {
                    rows,
                    elements: from.slice_of(rows.len() * width)?,
                    width,
                    stride: width,
                });
            }
        }
    }
    Ok(slabs)
}

/// The new values of the rows that this rank owns in one table.
struct Combined<T> {
    rows: Vec<usize>,
    elements: Vec<T>,
    /// How many copies were combined into the rows.
    copies: usize,
    /// How many of the rows had several copies.
    shared_rows: usize,
}

/// Combines the copies in `slabs` by the rule of the round's table at `position`.
fn combine<T: Float>(
    position: usize,
    claim: &Claim<'_, T>,
    slabs: &[Slab<'_, T>],
) -> Result<Combined<T>, Failure> {
    claim.table.spares().with_order(|order| {
        let items = order.of(slabs);
        let (runs, mut elements) = (Vec::from_iter(runs(items)), Vec::new());
        let len = runs.len() * claim.table.width();
        room::resize(&mut elements, len, "the rows that a round has changed")?;
        if let Err((row, error)) = claim.plan(slabs).combine_all(&runs, &mut elements) {
            // One process would report the lowest row of the first table that has a bad one.
            let (order, error) = (
                [position as u64, row as u64],
                error.in_table(claim.position),
            );
            return Err(Failure { order, error });
        }
        Ok(Combined {
            rows: Vec::from_iter(runs.iter().map(|run| run[0].row)),
            elements,
            copies: items.len(),
            shared_rows: runs.iter().filter(|run| run.len() > 1).count(),
        })
    })
}

/// Writes the totals for [`RoundStats`], and then one slab of new rows for each table.
fn gather<T: Float>(tables: &[Combined<T>], to: &mut Message) {
    let total = |count: fn(&Combined<T>) -> usize| tables.iter().map(count).sum::<usize>();
    to.reserve(
        total(|table| slab_bytes::<T>(table.rows.len(), 0) + size_of_val(&table.elements[..]))
            + 3 * size_of::<u64>(),
    );
    to.number(total(|table| table.copies) as u64);
    to.number(total(|table| table.shared_rows) as u64);
    to.number(1);
    for table in tables {
        to.list(&table.rows);
        to.list(&table.elements);
    }
}
