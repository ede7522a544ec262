//! One exchange of messages, which ends in the same way on all ranks.
//!
//! A collective call is a few exchanges, and does all that can fail while it writes the messages of the
//! next. A rank that fails sends its error to all instead. So all stop at the same exchange, with the same
//! error, and none waits for a message that will not come.
//!
//! A call's first messages carry the hash of a description of the call and of the store, and later ones that
//! of their place in the call, so a rank that has lost its place is never taken to agree. Every rank sees
//! every hash, so if they differ, all exchange the descriptions and name the same difference.

use std::fmt::Display;
use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;

use super::message::{Message, Received, well_formed};
use super::transport::Transport;
use crate::embedding::placement::Placement;
use crate::embedding::state::{State, Tables};
use crate::error::{Error, Result};

/// The header of a message that has an error's text. No description has this hash.
const FAILURE: u64 = 0;

pub(crate) struct Group<'a> {
    transport: &'a mut dyn Transport,
    pub(in crate::embedding) placement: Placement,
    /// Those of this call so far.
    exchanges: usize,
}

impl<'a> Group<'a> {
    pub(crate) fn new(transport: &'a mut dyn Transport) -> Result<Self> {
        let placement = Placement::new(transport.rank(), transport.size())?;
        Ok(Self {
            transport,
            placement,
            exchanges: 0,
        })
    }

    /// A call's first exchange. `write` also describes the call, in lines that all ranks must share.
    pub(crate) fn begin<R>(
        &mut self,
        write: impl FnOnce(&mut [Message]) -> Result<(Description, R)>,
    ) -> Result<(R, Vec<Received>)> {
        let mut messages = Vec::from_iter((0..self.placement.size).map(|_| Message::new()));
        let (description, written) = write(&mut messages)
            .and_then(|written| {
                messages
                    .iter()
                    .try_for_each(Message::check)
                    .map(|()| written)
            })
            .map_err(|error| self.fail(error))?;
        self.exchanges += 1;
        let hash = FixedState::default().hash_one(description.summary()) | 1;
        let (headers, received) = self.swap(hash, messages)?;
        if headers.iter().any(|&theirs| theirs != hash) {
            self.compare(&description.text())?;
        }
        Ok((written, received))
    }

    /// Has `write` fill a message for each rank, and gives the message from each.
    pub(crate) fn exchange<R>(
        &mut self,
        write: impl FnOnce(&mut [Message]) -> Result<R>,
    ) -> Result<(R, Vec<Received>)> {
        let description = Description {
            call: format!("come to exchange {} of a call", self.exchanges + 1),
            tables: None,
        };
        self.begin(|messages| Ok((description, write(messages)?)))
    }

    /// Takes the place of an exchange, and gives the error that all ranks get from it.
    pub(super) fn fail(&mut self, error: Error) -> Error {
        if self.placement == Placement::WHOLE {
            return error;
        }
        self.tell_all(FAILURE, &error.to_string())
            .err()
            .unwrap_or(error)
    }

    fn tell_all(&mut self, header: u64, text: &str) -> Result<Vec<Received>> {
        let mut messages = Vec::from_iter((0..self.placement.size).map(|_| Message::new()));
        messages
            .iter_mut()
            .for_each(|message| message.list(text.as_bytes()));
        Ok(self.swap(header, messages)?.1)
    }

    /// Gives each rank's header and message, or the failure of the lowest.
    fn swap(&mut self, header: u64, messages: Vec<Message>) -> Result<(Vec<u64>, Vec<Received>)> {
        let Placement { rank, size } = self.placement;
        let route = |from: usize, to: usize| (from * size + to) as u64;
        let outgoing = (0..)
            .zip(messages)
            .map(|(to, message)| message.finish([route(rank, to), header]));
        let incoming = self.transport.all_to_all(outgoing.collect())?;
        let incoming = well_formed(Some(incoming).filter(|all| all.len() == size))?;
        let mut received = Vec::from_iter(incoming.into_iter().map(Received::new));
        for (from, message) in received.iter_mut().enumerate() {
            if message.number()? != route(from, rank) {
                let reason =
                    format!("the message in place {from} is not rank {from}'s to rank {rank}");
                return Err(Error::invalid("transport", reason));
            }
        }
        let headers: Vec<_> = received
            .iter_mut()
            .map(Received::number)
            .collect::<Result<_>>()?;
        match headers.iter().position(|&header| header == FAILURE) {
            Some(rank) => Err(Error::Rank {
                rank,
                reason: received[rank].text()?,
            }),
            None => Ok((headers, received)),
        }
    }

    /// Equal descriptions pass, since machines may hash them differently.
    fn compare(&mut self, description: &str) -> Result<()> {
        let mut received = self.tell_all(!FAILURE, description)?;
        let texts: Vec<_> = received
            .iter_mut()
            .map(Received::text)
            .collect::<Result<_>>()?;
        for (rank, text) in texts.iter().enumerate() {
            if let Some((theirs, first)) = text.lines().zip(texts[0].lines()).find(|(a, b)| a != b)
            {
                let reason = format!("rank {rank} has {theirs}, and rank 0 has {first}");
                return Err(Error::invalid("call across ranks", reason));
            }
        }
        Ok(())
    }
}

/// What all ranks must share at one exchange, in lines that follow "has".
pub(crate) struct Description {
    call: String,
    /// The store's tables, and whether their learning rates count. Those may be set at any time between steps.
    tables: Option<(Tables, bool)>,
}

impl Description {
    /// Of a `call` on `state`.
    pub(in crate::embedding) fn new(call: &str, state: &State, with_rates: bool) -> Self {
        let (version, seed, step, tables) = (
            env!("CARGO_PKG_VERSION"),
            state.seed,
            state.step(),
            state.tables.len(),
        );
        Self {
            call: format!(
                "begun a call of tensorhold {version}\ncalled `{call}`\nthe seed {seed}\nthe store of step {step}\n{tables} tables"
            ),
            tables: Some((state.tables.clone(), with_rates)),
        }
    }

    #[cfg(feature = "checkpoint")]
    pub(crate) fn and(mut self, line: &str) -> Self {
        self.call = format!("{}\n{line}", self.call);
        self
    }

    /// It stands for the whole text, and its cost does not follow the number of tables.
    fn summary(&self) -> impl Hash {
        (
            &self.call,
            self.tables.as_ref().map(|(tables, with_rates)| {
                (
                    tables.settings_hash,
                    with_rates.then_some(tables.rates_hash),
                )
            }),
        )
    }

    fn text(&self) -> String {
        let mut lines = vec![self.call.clone()];
        for (state, &with_rates) in self
            .tables
            .iter()
            .flat_map(|(tables, rates)| tables.iter().map(move |state| (state, rates)))
        {
            let (name, config) = (state.table.name(), &state.setup().config);
            let rate = with_rates.then(|| format!("the learning rate {}", state.learning_rate));
            lines.push(format!("{name:?} as table {}", state.table.0.number));
            let restarts = format!("{} restarts of the optimiser", state.setup().restarts);
            let facts = rate.into_iter().chain(config.describe()).chain([restarts]);
            lines.extend(facts.map(|fact| format!("{fact} for table {name:?}")));
        }
        lines.join("\n")
    }
}

/// Takes the place of this rank's next collective call on a store, after a failure in your own code. That call
/// then fails on all ranks and changes nothing, and this returns the error that they get. One rank
/// alone gets an [`Error::Other`].
///
/// **Not lock-free:** it waits for all ranks.
#[must_use]
pub fn fail_across(transport: &mut dyn Transport, reason: impl Display) -> Error {
    match Group::new(transport) {
        Ok(mut group) => group.fail(Error::other(reason.to_string())),
        Err(error) => error,
    }
}
