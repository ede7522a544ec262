//! Copying other ranks' rows: distinct ids go to their owners, and the weights of those that have rows come back.

use std::sync::Arc;

use super::group::{Group, describe};
use super::message::{Message, Received, extend, out_of_memory, well_formed};
use super::transport::Transport;
use crate::embedding::fetched::Fetched;
use crate::embedding::read::StoreSnapshot;
use crate::embedding::state::State;
use crate::embedding::store::EmbeddingStore;
use crate::embedding::table::Table;
use crate::embedding::versions::Rings;
use crate::error::{Error, Result};
use crate::sync;

/// One table's distinct ids that other ranks hold.
struct Request {
    fetched: Fetched,
    /// By rank, its ids and their numbers in `fetched`.
    asked: Vec<(Vec<u64>, Vec<usize>)>,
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
        let (ids, mut group) = (Vec::from_iter(ids), Group::new(transport)?);
        let (state, placement) = (self.snapshot().0, group.placement);
        let (mut requests, received) = group.begin(|messages| {
            state.placement.check(placement)?;
            Ok((
                describe("fetch_across", &state, false),
                ask(&state, &ids, messages)?,
            ))
        })?;
        let ((), received) = group.exchange(|messages| {
            (received.into_iter().zip(messages)).try_for_each(|(from, to)| answer(&state, from, to))
        })?;

        for (rank, mut from) in received.into_iter().enumerate() {
            for Request { fetched, asked } in &mut requests {
                let ((has_rows, weights), numbers) = (from.two_lists()?, &asked[rank].1);
                let numbers = numbers
                    .iter()
                    .zip(has_rows)
                    .filter(|&(_, &has_row)| has_row == 1);
                let weights = Some(weights).filter(|bytes| bytes.len() % size_of::<u32>() == 0);
                fetched.answer(numbers.map(|(&number, _)| number), well_formed(weights)?);
            }
        }
        let fetched = Vec::from_iter(
            requests
                .into_iter()
                .map(|request| Arc::new(request.fetched)),
        );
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

/// Writes each table's ids to their owners.
fn ask(state: &State, ids: &[(&Table, &[u64])], messages: &mut [Message]) -> Result<Vec<Request>> {
    let placement = state.placement;
    let mut requests = Vec::from_iter(state.tables.iter().map(|state| Request {
        fetched: Fetched::new(&state.table.0.format),
        asked: vec![Default::default(); placement.size],
    }));
    for &(table, ids) in ids {
        table.check(&state.lease)?;
        let too_new =
            || Error::invalid("table", format!("`{}` is still being added", table.name()));
        let Request { fetched, asked } = requests.get_mut(table.0.number).ok_or_else(too_new)?;
        for &id in ids.iter().filter(|&&id| !placement.holds(id)) {
            if let Some(number) = fetched.ask(id).map_err(|_| out_of_memory())? {
                let (ids, numbers) = &mut asked[placement.rank_of(id)];
                extend(ids, &[id])?;
                extend(numbers, &[number])?;
            }
        }
    }
    for request in &mut requests {
        // The answers come with the last exchange, after which the others could not be told of a failure.
        request
            .fetched
            .reserve_answers()
            .map_err(|_| out_of_memory())?;
        (messages.iter_mut().zip(&request.asked)).for_each(|(to, (ids, _))| to.list(ids));
    }
    Ok(requests)
}

/// Writes whether each of a rank's ids has a row, and then those rows' weights.
fn answer(state: &State, mut from: Received, to: &mut Message) -> Result<()> {
    for table in state.tables.iter().map(|state| &state.table.0) {
        let (ids, weights) = (from.list::<u64>()?, &table.format.weights);
        table.rows.read(&state.lease, |view| -> Result<()> {
            let mut rings = Rings::default();
            let mut found = view.get_all(&ids, weights.end, &mut rings);
            let mut rows = Vec::new();
            rows.try_reserve_exact(ids.len())
                .map_err(|_| out_of_memory())?;
            rows.extend(ids.iter().map(|_| found.next()));
            to.list_with(|list| {
                rows.iter()
                    .for_each(|row| list.append(&[u8::from(row.is_some())]))
            });
            to.list_with(|list| {
                list.reserve(ids.len() * weights.len() * size_of::<u32>());
                rows.iter()
                    .flatten()
                    .for_each(|row| list.append(&row[weights.clone()]));
            });
            Ok(())
        })?;
    }
    Ok(())
}
