//! An exchange of messages that ends in the same way on all ranks.
//!
//! A *collective call* is one that every rank makes, such as a step or a round. It consists of a few
//! *exchanges*, in each of which every rank sends one message to every rank.
//!
//! # Failures
//!
//! A call does everything that can fail while it writes the messages of its next exchange. A rank
//! that fails there, or panics, sends a report of that to all ranks in place of its messages. So all
//! ranks stop at the same exchange and name the same failure, and none waits for a message that will
//! not come.
//!
//! # Disagreements
//!
//! The first messages of a call carry the hash of a [`Description`] of that call. Later ones carry
//! the hash of their position in the call, so a rank that has lost its place is never taken to
//! agree. Every rank sees every hash. If they differ, all ranks exchange the full descriptions, and
//! all name the same difference.

use std::convert::Infallible;
use std::fmt::Display;
use std::hash::{BuildHasher, Hash};
use std::panic::{self, AssertUnwindSafe};

use foldhash::quality::FixedState;

use super::message::{Message, Received, well_formed};
use super::transport::Transport;
use crate::error::{Error, Result};

/// The header of a report of a failure. The hash of a description is always odd.
const FAILURE: u64 = 0;

/// The facts that all ranks must have in common for a call to go ahead.
pub(crate) trait Description {
    /// One fact on each line, in words that can follow "rank 1 has".
    fn text(&self) -> String;

    /// A value that differs whenever the text does, and that may be much cheaper to hash.
    fn summary(&self) -> impl Hash;
}

impl Description for String {
    fn text(&self) -> String {
        self.clone()
    }

    fn summary(&self) -> impl Hash {
        self
    }
}

/// An error on one rank, with its place among the errors of other ranks.
pub(crate) struct Failure {
    /// If several ranks fail, the failure with the lowest order is reported, and then that of the
    /// lowest rank.
    pub(crate) order: [u64; 2],
    pub(crate) error: Error,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let order = [0; 2];
        Self { order, error }
    }
}

/// This rank's part in one collective call.
pub(crate) struct Group<'a> {
    transport: &'a mut dyn Transport,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// How many exchanges this call has begun.
    exchanges: usize,
    /// Whether the other ranks will come to another exchange of this call.
    is_awaited: bool,
    /// How many bytes this call has sent to other ranks.
    pub(crate) bytes_sent: u64,
}

impl<'a> Group<'a> {
    pub(crate) fn new(transport: &'a mut dyn Transport) -> Result<Self> {
        let (rank, size) = (transport.rank(), transport.size());
        if rank >= size {
            let reason = format!("it says that this is rank {rank} of {size}");
            return Err(Error::invalid("transport", reason));
        }
        Ok(Self {
            transport,
            rank,
            size,
            exchanges: 0,
            is_awaited: true,
            bytes_sent: 0,
        })
    }

    /// Makes the first [exchange](Self::exchange) of the method named `call`. Here `write` also
    /// returns a description, and the call is refused unless all ranks give the same one.
    pub(crate) fn begin<D: Description, R>(
        &mut self,
        call: &str,
        write: impl FnOnce(&mut [Message]) -> Result<(D, R)>,
    ) -> Result<(R, Vec<Received>)> {
        let ((description, written), messages) = self.write(|messages| Ok(write(messages)?))?;
        let version = env!("CARGO_PKG_VERSION");
        let received = self.agree(messages, (version, call, description.summary()), || {
            let facts = description.text();
            format!("begun a call of tensorhold {version}\ncalled `{call}`\n{facts}")
        })?;
        Ok((written, received))
    }

    /// Lets `write` fill a message for each rank, and sends them. It returns the result of `write`,
    /// and the message from each rank.
    pub(crate) fn exchange<R>(
        &mut self,
        write: impl FnOnce(&mut [Message]) -> Result<R>,
    ) -> Result<(R, Vec<Received>)> {
        self.exchange_with_order(|messages| Ok(write(messages)?))
    }

    /// Like [`exchange`](Self::exchange), where `write` decides which rank's failure is reported.
    pub(crate) fn exchange_with_order<R>(
        &mut self,
        write: impl FnOnce(&mut [Message]) -> Result<R, Failure>,
    ) -> Result<(R, Vec<Received>)> {
        let (written, messages) = self.write(write)?;
        let position = self.exchanges + 1;
        let text = || format!("come to exchange {position} of a call");
        Ok((written, self.agree(messages, position, text)?))
    }

    /// Reports the error that `error` makes in place of the next exchange, and returns the error that
    /// the exchange gives.
    pub(crate) fn fail(&mut self, error: impl FnOnce() -> Error) -> Error {
        let Err(error) = self.write(|_| Err::<Infallible, _>(error().into()));
        error
    }

    /// Runs `work`, which does things that can panic between its exchanges. A panic is reported in
    /// place of the next exchange, and then goes on. `work` calls [`end`](Self::end) after its last
    /// exchange.
    pub(crate) fn reporting_panics<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        if self.size == 1 {
            return work(self);
        }
        // The panic is resumed, so nobody sees a state that it has broken.
        panic::catch_unwind(AssertUnwindSafe(|| work(self))).unwrap_or_else(|panic| {
            if self.is_awaited {
                let _ = self.tell_all(FAILURE, [0; 2], "it panicked");
            }
            panic::resume_unwind(panic)
        })
    }

    /// Records that the call has made its last exchange.
    pub(crate) fn end(&mut self) {
        self.is_awaited = false;
    }

    /// Lets `write` fill the messages. If it fails or panics, this reports that to all ranks.
    fn write<R>(
        &mut self,
        write: impl FnOnce(&mut [Message]) -> Result<R, Failure>,
    ) -> Result<(R, Vec<Message>)> {
        let mut messages = self.empty_messages();
        let attempt = || {
            let written = write(&mut messages)?;
            messages.iter().try_for_each(Message::check)?;
            Ok::<_, Failure>(written)
        };
        if self.size == 1 {
            return Ok((attempt().map_err(|failure| failure.error)?, messages));
        }
        // Formatting a caller's error runs the caller's code, which may panic too.
        let attempt = || attempt().map_err(|failure| (failure.error.to_string(), failure));
        let (reason, Failure { order, error }) = match self.reporting_panics(|_| attempt()) {
            Ok(written) => return Ok((written, messages)),
            Err(failed) => failed,
        };
        drop(messages); // The failure may be a lack of memory.
        Err(match self.tell_all(FAILURE, order, &reason) {
            Err(Error::Rank { rank, reason, .. }) => {
                let own = Some(Box::new(error));
                Error::Rank { rank, reason, own }
            }
            other => other.err().unwrap_or(error),
        })
    }

    /// Sends `messages`, and refuses the call unless all ranks have the same `summary` or `text`.
    fn agree(
        &mut self,
        messages: Vec<Message>,
        summary: impl Hash,
        text: impl FnOnce() -> String,
    ) -> Result<Vec<Received>> {
        self.exchanges += 1;
        let hash = FixedState::default().hash_one(summary) | 1;
        let (headers, received) = self.swap(hash, messages)?;
        if headers.iter().all(|&theirs| theirs == hash) {
            return Ok(received);
        }
        // The texts may be equal all the same, since two kinds of machine may hash them differently.
        let texts = self.tell_all(!FAILURE, [0; 2], &text())?;
        let Some(rank) = texts.iter().position(|text| *text != texts[0]) else {
            return Ok(received);
        };
        let mut pairs = texts[rank].lines().zip(texts[0].lines());
        let difference = pairs.find(|(theirs, first)| theirs != first);
        let (theirs, first) = difference.unwrap_or((&texts[rank], &texts[0]));
        let reason = format!("rank {rank} has {theirs}, and rank 0 has {first}");
        self.end();
        Err(Error::invalid("call across ranks", reason))
    }

    fn empty_messages(&self) -> Vec<Message> {
        Vec::from_iter((0..self.size).map(|_| Message::new()))
    }

    /// Sends `text` to all ranks, and returns the text from each.
    fn tell_all(&mut self, header: u64, order: [u64; 2], text: &str) -> Result<Vec<String>> {
        let mut messages = self.empty_messages();
        for to in &mut messages {
            to.append(&order);
            to.list(text.as_bytes());
        }
        let (headers, received) = self.swap(header, messages)?;
        well_formed(headers.iter().all(|&theirs| theirs == header).then_some(()))?;
        (received.iter().map(|from| Ok(read_report(from)?.1))).collect()
    }

    /// Sends `messages`, and returns each rank's header and message, or else the first failure.
    fn swap(&mut self, header: u64, messages: Vec<Message>) -> Result<(Vec<u64>, Vec<Received>)> {
        let Self { rank, size, .. } = *self;
        let route = |from: usize, to: usize| (from * size + to) as u64;
        let finish = |(to, message): (usize, Message)| message.finish([route(rank, to), header]);
        let outgoing = Vec::from_iter(messages.into_iter().enumerate().map(finish));
        let bytes = outgoing.iter().map(Vec::len).sum::<usize>() - outgoing[rank].len();
        self.bytes_sent += bytes as u64;

        // If this exchange fails in any way, the other ranks do not come to another.
        self.is_awaited = false;
        let incoming = self.transport.all_to_all(outgoing)?;
        let incoming = well_formed(Some(incoming).filter(|all| all.len() == size))?;
        let received = Vec::from_iter(incoming.into_iter().map(Received::new));
        let (mut headers, mut failures) = (Vec::with_capacity(size), Vec::new());
        for (from, message) in received.iter().enumerate() {
            if message.number()? != route(from, rank) {
                let reason =
                    format!("the message in place {from} is not rank {from}'s to rank {rank}");
                return Err(Error::invalid("transport", reason));
            }
            headers.push(message.number()?);
            if headers[from] == FAILURE {
                let (order, reason) = read_report(message)?;
                failures.push((order, from, reason));
            }
        }
        if let Some((_, rank, reason)) = failures.into_iter().min() {
            return Err(Error::rank(rank, reason));
        }
        self.is_awaited = true;
        Ok((headers, received))
    }
}

/// Reads what [`Group::tell_all`] wrote.
fn read_report(from: &Received) -> Result<([u64; 2], String)> {
    let order = [from.number()?, from.number()?];
    Ok((order, String::from_utf8_lossy(from.slice()?).into_owned()))
}

/// Tells the other ranks that your own code has failed. Call it in place of this rank's next
/// collective call, such as a step or a round.
///
/// That call then fails on the other ranks with an [`Error::Rank`] and changes nothing, and this
/// function returns the same error. A job of one rank gets an [`Error::Other`].
///
/// **Not lock-free:** it waits for all ranks.
#[must_use]
pub fn fail_across(transport: &mut dyn Transport, reason: impl Display) -> Error {
    match Group::new(transport) {
        Ok(mut group) => group.fail(|| Error::other(reason.to_string())),
        Err(error) => error,
    }
}
