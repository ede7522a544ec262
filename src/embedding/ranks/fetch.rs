//! Copying other ranks' rows: distinct ids go to their owners, and the weights of those that have rows come back.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::description::StoreDescription;
use crate::embedding::placement::Placement;
use crate::embedding::plan::{Numbering, with_scratch};
use crate::embedding::read::StoreSnapshot;
use crate::embedding::state::{Fetched, State};
use crate::embedding::store::EmbeddingStore;
use crate::embedding::table::Table;
use crate::embedding::versions::{Addresses, Heads};
use crate::error::{Error, Result};
use crate::ranks::{Group, Message, Received, Transport, well_formed};
use crate::rows::room;
use crate::sync;

const WHAT: &str = "the ids and rows that travel between ranks";

/// How many rows ahead of the one that is being copied are prefetched.
const LOOKAHEAD: usize = 16;

/// One table's distinct ids that other ranks hold.
struct Request {
    table: usize,
    fetched: Fetched,
    /// By rank.
    ids: Vec<Vec<u64>>,
}

impl EmbeddingStore {
    /// Copies the rows of these ids from the ranks that hold them. The snapshot that it returns reads them as
    /// it reads this rank's own, and so do writers and snapshots that are opened before the next fetch or step.
    ///
    /// Make one call for all of a rank's writers, even if it has none. Tables and ids may repeat, and each
    /// id travels once.
    ///
    /// **Not lock-free:** it is collective, and waits for all ranks.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] on all ranks if they differ in their call, seed, step or tables, and
    /// [`Error::Rank`] on all if one gives a table or a transport of another store, or runs out of memory. Or the
    /// transport's own.
    pub fn fetch_across<'a>(
        &self,
        transport: &mut dyn Transport,
        ids: impl IntoIterator<Item = (&'a Table, &'a [u64])>,
    ) -> Result<StoreSnapshot> {
        sync::with_enough_stack(|| self.fetch_in(transport, ids))
    }

    fn fetch_in<'a>(
        &self,
        transport: &mut dyn Transport,
        ids: impl IntoIterator<Item = (&'a Table, &'a [u64])>,
    ) -> Result<StoreSnapshot> {
        let placement = Placement::of(transport)?;
        let (state, mut group) = (self.snapshot().0, Group::new(transport)?);
        let (mut requests, received) = group.begin("fetch_across", |messages| {
            state.placement.check(placement)?;
            Ok((
                StoreDescription::new(&state, false),
                ask(&state, &Vec::from_iter(ids), messages)?,
            ))
        })?;
        let ((), received) = group.exchange(|messages| {
            (received.into_iter().zip(messages)).try_for_each(|(from, to)| answer(&state, from, to))
        })?;

        for (rank, from) in placement.others(&mut { received }) {
            for Request { fetched, ids, .. } in &mut requests {
                let (has_rows, weights) = (from.slice()?, from.slice()?);
                well_formed(fetched.answer(&ids[rank], has_rows, weights))?;
            }
        }
        let fetched = Some(Arc::new(BTreeMap::from_iter(
            requests
                .into_iter()
                .map(|request| (request.table, request.fetched)),
        )));
        self.transition(|newest| {
            if newest.step() == state.step() {
                newest.fetched.clone_from(&fetched);
            }
            Ok(())
        })?;
        Ok(StoreSnapshot(sync::Arc::new(State {
            fetched,
            ..State::clone(&state)
        })))
    }
}

/// Writes each table's ids to their owners. A table that is not asked for costs nothing.
fn ask(
    state: &State,
    wanted: &[(&Table, &[u64])],
    messages: &mut [Message],
) -> Result<Vec<Request>> {
    let (placement, mut by_table) = (state.placement, BTreeMap::<usize, Vec<u64>>::new());
    for &(table, ids) in wanted {
        state.check(table)?;
        if state.of(table).is_none() {
            return Err(Error::invalid(
                "table",
                format!("`{}` is still being added", table.name()),
            ));
        }
        room::extend(
            by_table.entry(table.0.number).or_default(),
            ids.iter().copied(),
            WHAT,
        )?;
    }

    let (mut distinct, mut numbers) = (Vec::new(), Vec::new());
    let request = |(table, all): (usize, Vec<u64>)| {
        with_scratch(all.len(), |numbering: &mut Numbering| {
            numbering.number(&all, &mut distinct, &mut numbers)
        })?;
        let mut ids = vec![Vec::new(); placement.size];
        distinct
            .iter()
            .try_for_each(|&id| room::push(&mut ids[placement.rank_of(id)], id, WHAT))?;
        // The answers come with the last exchange, after which the others could not be told of a failure.
        let fetched = Fetched::new(
            distinct.len() - ids[placement.rank].len(),
            state.tables[table].storage.setup.format.weights,
        )?;
        Ok(Request {
            table,
            fetched,
            ids,
        })
    };
    let requests = by_table
        .into_iter()
        .map(request)
        .collect::<Result<Vec<_>>>()?;
    for (rank, to) in messages.iter_mut().enumerate() {
        let requests = if rank == placement.rank {
            &[][..]
        } else {
            &requests
        };
        to.number(requests.len() as u64);
        for request in requests {
            to.number(request.table as u64);
            to.list(&request.ids[rank]);
        }
    }
    Ok(requests)
}

/// For each table that a rank asks for, writes whether each of its ids has a row, and then those rows' weights.
fn answer(state: &State, from: Received, to: &mut Message) -> Result<()> {
    let (mut heads, mut addresses, mut has_rows) =
        (Heads::default(), Addresses::default(), Vec::new());
    for _ in 0..from.number()? {
        let storage = &well_formed(state.tables.get(from.number()? as usize))?.storage;
        *heads.ids_mut() = from.list()?;
        let (len, words) = (heads.len(), storage.setup.format.weights);
        let found = storage
            .rows
            .at(&state.lease)
            .find(&mut heads, words, &mut addresses)?;
        room::resize(&mut has_rows, len, WHAT)?;
        has_rows.fill(1_u8);
        found
            .missing()
            .iter()
            .for_each(|&position| has_rows[position as usize] = 0);
        to.list(&has_rows);
        to.list_with(|list| {
            list.reserve(len * words * size_of::<u32>());
            for position in (0..len).filter(|&position| has_rows[position] == 1) {
                found.prefetch((position + LOOKAHEAD).min(len - 1), words);
                list.append(found.get(position, words));
            }
        });
    }
    Ok(())
}
