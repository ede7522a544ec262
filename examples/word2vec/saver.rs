//! The thread that saves while training goes on.

use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

/// Training's end of the hand-over.
pub struct Saver<T> {
    /// Has no buffer, so at most one state is kept alive for saving, and it is never stale.
    sender: SyncSender<T>,
    interval: Duration,
    last_taken: Instant,
}

impl<T> Saver<T> {
    /// Hands `state` over if a save is due and the last has ended, or else drops it. Never waits.
    pub fn offer(&mut self, state: T) {
        if self.last_taken.elapsed() >= self.interval && self.sender.try_send(state).is_ok() {
            self.last_taken = Instant::now();
        }
    }
}

/// Runs `work` while another thread calls `save` on what it offers, at most once in `interval`.
/// Returns when both have ended.
pub fn while_saving<T: Send, R>(
    interval: Duration,
    save: impl FnMut(T) + Send,
    work: impl FnOnce(Saver<T>) -> R,
) -> R {
    thread::scope(|scope| {
        // The sender is dropped when `work` returns or panics, which stops the thread.
        let (sender, states) = mpsc::sync_channel(0);
        scope.spawn(|| states.into_iter().for_each(save));
        work(Saver {
            sender,
            interval,
            last_taken: Instant::now(),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offers_made_during_a_save_are_dropped_without_waiting() {
        let (begin, begun) = mpsc::channel();
        let (end, ended) = mpsc::channel();
        let save = move |state| {
            begin.send(state).unwrap();
            ended.recv().unwrap()
        };
        while_saving(Duration::ZERO, save, |mut saver| {
            for state in ["first", "second"] {
                let taken = loop {
                    match begun.try_recv() {
                        Ok(taken) => break taken,
                        Err(_) => saver.offer(state),
                    }
                    thread::yield_now();
                };
                assert_eq!(taken, state);
                saver.offer("while the disk is busy");
                end.send(()).unwrap();
            }
        });
        assert_eq!(begun.iter().count(), 0);
    }

    #[test]
    fn nothing_is_handed_over_until_a_save_is_due() {
        for (interval, expected) in [(Duration::MAX, 0), (Duration::ZERO, 1)] {
            // With a buffer, the channel acts as a thread that is always ready.
            let (sender, states) = mpsc::sync_channel(1);
            let mut saver = Saver {
                sender,
                interval,
                last_taken: Instant::now(),
            };
            saver.offer(());
            assert_eq!(states.try_iter().count(), expected);
        }
    }
}
