//! Ranks that are threads.

#![allow(dead_code)] // Each test program uses a part of it.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use tensorhold::embedding::Transport;
use tensorhold::{Error, Result};

pub struct Channels {
    rank: usize,
    to: Vec<Sender<Vec<u8>>>,
    from: Vec<Receiver<Vec<u8>>>,
    /// The bytes that have gone to other ranks.
    pub sent: usize,
    /// After this many more exchanges, one is sent but never received.
    pub deaf_after: usize,
}

impl Transport for Channels {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.to.len()
    }

    fn all_to_all(&mut self, outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        self.sent += outgoing.iter().map(Vec::len).sum::<usize>() - outgoing[self.rank].len();
        (self.to.iter().zip(outgoing)).for_each(|(to, bytes)| _ = to.send(bytes));
        self.deaf_after = self
            .deaf_after
            .checked_sub(1)
            .ok_or_else(|| Error::other("the network is down"))?;
        let gone = |rank| Error::other(format!("rank {rank} has gone"));
        (self.from.iter().enumerate())
            .map(|(rank, from)| from.recv().map_err(|_| gone(rank)))
            .collect()
    }
}

/// What `program` returns on each of `size` ranks.
pub fn on_ranks<R: Send>(size: usize, program: impl Fn(&mut Channels) -> R + Sync) -> Vec<R> {
    let end = |rank| Channels {
        rank,
        to: Vec::new(),
        from: Vec::new(),
        sent: 0,
        deaf_after: usize::MAX,
    };
    let (mut ends, program) = (Vec::from_iter((0..size).map(end)), &program);
    for (sender, receiver) in (0..size * size).map(|pair| (pair / size, pair % size)) {
        let (to, from) = channel();
        ends[sender].to.push(to);
        ends[receiver].from.push(from);
    }
    thread::scope(|scope| {
        let running = Vec::from_iter(
            ends.into_iter()
                .map(|mut end| scope.spawn(move || program(&mut end))),
        );
        running
            .into_iter()
            .map(|rank| rank.join().unwrap())
            .collect()
    })
}

/// Has each exchange made by a closure, over a sound transport.
pub struct Faulty<'a, F>(pub &'a mut Channels, pub F);

type Messages = Vec<Vec<u8>>;

impl<F: FnMut(&mut Channels, Messages) -> Result<Messages>> Transport for Faulty<'_, F> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_to_all(&mut self, outgoing: Messages) -> Result<Messages> {
        self.1(self.0, outgoing)
    }
}
