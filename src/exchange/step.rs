//! One step that all ranks take together, and that ends in the same way on all of them.
//!
//! Ranks first swap a [`Header`]: the length of the message to come and whether it reports a
//! failure, or else that the sender is leaving. Then the messages travel. A rank that is dropped
//! gives its header to the next exchange of the others, which then do not wait for it again.

use std::mem;
use std::panic::{self, AssertUnwindSafe};

use super::message::{Message, MessageReader};
use super::wire::{Wire, Word};
use crate::error::{Error, Result};

/// A message's length in words, above a byte of flags.
type Header = Word;
const FLAG_BITS: u32 = 8;
const FAILURE: Header = 1;
const LEAVING: Header = 2;
/// The message is a caller's own, for all ranks or for one, and no part of a round.
const GATHERING: Header = 4;
const SWAPPING: Header = 8;

/// An error, and its place among those of other ranks. The lowest is the one reported.
pub(super) struct Failure {
    place: [usize; 2],
    error: Error,
}

impl Failure {
    pub(super) fn at(place: [usize; 2], error: Error) -> Self {
        Self { place, error }
    }
}

/// An error with no place of its own goes by its rank.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::at([0; 2], error)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Recipients {
    /// A step writes one message for each rank.
    Each,
    /// A step writes one message, which goes to all.
    All,
}

pub(super) struct Exchange<W: Wire> {
    wire: W,
    outgoing: Vec<Message>,
    incoming: Vec<Message>,
    /// A rank that has left. After that there are no exchanges.
    left: Option<usize>,
    bytes_sent: u64,
}

impl<W: Wire> Exchange<W> {
    pub(super) fn new(wire: W) -> Self {
        let messages = || Vec::from_iter((0..wire.place().1).map(|_| Message::default()));
        Self {
            outgoing: messages(),
            incoming: messages(),
            wire,
            left: None,
            bytes_sent: 0,
        }
    }

    pub(super) fn place(&self) -> (usize, usize) {
        self.wire.place()
    }

    pub(super) fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    /// The last step's messages, in rank order.
    pub(super) fn received(&self) -> impl Iterator<Item = MessageReader<'_>> {
        self.incoming.iter().map(|from| MessageReader(from.words()))
    }

    /// Swaps a caller's own `messages`: one for all ranks, or one for each.
    pub(super) fn swap_bytes(
        &mut self,
        recipients: Recipients,
        messages: &[impl AsRef<[u8]>],
    ) -> Result<Vec<Vec<u8>>> {
        self.check_all_present()?;
        for (to, bytes) in self.outgoing.iter_mut().zip(messages) {
            to.clear();
            to.push_bytes(bytes.as_ref());
        }
        self.swap(
            if recipients == Recipients::All {
                GATHERING
            } else {
                SWAPPING
            },
            recipients,
        )?;
        Ok(self
            .received()
            .map(|mut from| from.bytes().to_vec())
            .collect())
    }

    /// Lets `write` fill the messages, and swaps them. It succeeds on all ranks or on none.
    pub(super) fn step<R>(
        &mut self,
        recipients: Recipients,
        write: impl FnOnce(&mut [Message]) -> Result<R, Failure>,
    ) -> Result<R> {
        self.take_step(recipients, |_, outgoing| write(outgoing))
    }

    /// A step that reads the last one's messages, and writes one message to all.
    pub(super) fn reply<R>(
        &mut self,
        write: impl FnOnce(Vec<MessageReader<'_>>, &mut Message) -> Result<R, Failure>,
    ) -> Result<R> {
        self.take_step(Recipients::All, |incoming, outgoing| {
            let received = incoming.iter().map(|from| MessageReader(from.words()));
            write(received.collect(), &mut outgoing[0])
        })
    }

    fn take_step<R>(
        &mut self,
        recipients: Recipients,
        write: impl FnOnce(&[Message], &mut [Message]) -> Result<R, Failure>,
    ) -> Result<R> {
        self.check_all_present()?;
        self.outgoing.iter_mut().for_each(Message::clear);
        // The panic goes on below, so nobody sees a state that it has broken.
        let write = AssertUnwindSafe(|| {
            // The text of a caller's error is the caller's code too.
            write(&self.incoming, &mut self.outgoing)
                .map_err(|failure| (failure.error.to_string(), failure))
        });
        let written = panic::catch_unwind(write);
        let failure = match &written {
            Ok(Ok(_)) => self.swap(0, recipients),
            Ok(Err((reason, ours))) => self.announce(ours.place, reason),
            Err(_) => self.announce([0; 2], "it panicked"),
        };
        let written = written.unwrap_or_else(|panic| panic::resume_unwind(panic));
        match failure {
            Err(Error::Rank { rank, .. }) if rank == self.place().0 => {}
            other => other?,
        }
        written.map_err(|(_, failure)| failure.error)
    }

    fn announce(&mut self, place: [usize; 2], reason: &str) -> Result<()> {
        let report = &mut self.outgoing[0];
        report.clear();
        place.into_iter().for_each(|part| report.push_number(part));
        report.push_bytes(reason.as_bytes());
        self.swap(FAILURE, Recipients::All)
    }

    /// Swaps the messages, and returns the lowest failure among them.
    fn swap(&mut self, flags: Header, recipients: Recipients) -> Result<()> {
        let (rank, size) = self.place();
        let message =
            |to| self.outgoing[if recipients == Recipients::All { 0 } else { to }].words();
        let mut outgoing = Vec::from_iter((0..size).map(message));
        let headers = Vec::from_iter(
            outgoing
                .iter()
                .map(|to| (to.len() as Word) << FLAG_BITS | flags),
        );
        let headers = self.wire.all_to_all(&headers);
        self.left = headers.iter().position(|&header| header == LEAVING);
        self.check_all_present()?;
        let call = |rank: usize| match headers[rank] & (GATHERING | SWAPPING) {
            GATHERING => "`all_gather`",
            SWAPPING => "`all_to_all`, as a store does",
            _ => "a round",
        };
        if let Some(other) = (1..size).find(|&rank| call(rank) != call(0)) {
            let reason = format!(
                "rank {other} called {}, and rank 0 {}",
                call(other),
                call(0)
            );
            return Err(Error::invalid("order of calls", reason));
        }

        let mut incoming = Vec::from_iter(self.incoming.iter_mut().zip(&headers).map(
            |(from, header)| {
                from.clear();
                from.push_words((header >> FLAG_BITS) as usize)
            },
        ));
        mem::take(&mut incoming[rank]).copy_from_slice(mem::take(&mut outgoing[rank]));
        self.wire.swap(&outgoing, &mut incoming);
        let words = outgoing.iter().map(|to| to.len()).sum::<usize>() + size - 1;
        self.bytes_sent += (words * size_of::<Word>()) as u64;

        let failures = (self.received().zip(headers).enumerate())
            .filter(|(_, (_, header))| header & FAILURE != 0)
            .map(|(rank, (mut report, _))| {
                ([report.number(), report.number()], rank, report.text())
            });
        (failures.min()).map_or(Ok(()), |(_, rank, reason)| {
            Err(Error::Rank { rank, reason })
        })
    }

    fn check_all_present(&self) -> Result<()> {
        self.left.map_or(Ok(()), |rank| {
            let reason = "it has dropped its communicator".into();
            Err(Error::Rank { rank, reason })
        })
    }
}

impl<W: Wire> Drop for Exchange<W> {
    fn drop(&mut self) {
        if self.left.is_none() {
            self.wire.all_to_all(&vec![LEAVING; self.place().1]);
        }
    }
}
