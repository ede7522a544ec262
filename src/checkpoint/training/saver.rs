//! The thread that saves while training goes on.

use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};
use std::{fmt, thread};

/// Hands a trainer's snapshots to a thread that saves them, so that training never waits for the disk.
///
/// ```
/// use std::time::Duration;
/// use tensorhold::checkpoint::Saver;
/// use tensorhold::embedding::{EmbeddingStore, StoreFolder};
/// # let path = tempfile::tempdir().unwrap();
///
/// let (store, mut folder) = (EmbeddingStore::new(1), StoreFolder::open(&path)?);
/// let save = |snapshot| {
///     if let Err(error) = folder.save(&snapshot) {
///         eprintln!("{error}"); // The next save tries again.
///     }
/// };
/// Saver::scope(Duration::from_secs(60), save, |saver| {
///     for _ in 0..100 {
///         store.step()?;
///         saver.offer(store.snapshot());
///     }
///     Ok::<_, tensorhold::Error>(())
/// })?;
/// folder.save(&store.snapshot())?; // The last offer may not have been taken.
/// # Ok::<(), tensorhold::Error>(())
/// ```
pub struct Saver<T> {
    /// Has no buffer, so at most one state is kept alive for saving, and it is never stale.
    sender: SyncSender<T>,
    interval: Duration,
    last_taken: Instant,
}

impl<T: Send> Saver<T> {
    /// Runs `work` while another thread calls `save` on what it [offers](Self::offer), at most once in
    /// `interval`, and first when that has passed. It **waits** for the last save to end.
    ///
    /// # Panics
    ///
    /// If no thread can be started, or once `work` has ended if `save` has panicked.
    pub fn scope<R>(
        interval: Duration,
        save: impl FnMut(T) + Send,
        work: impl FnOnce(&mut Self) -> R,
    ) -> R {
        thread::scope(|scope| {
            // The sender is dropped when `work` returns or panics, which stops the thread.
            let (sender, states) = mpsc::sync_channel(0);
            scope.spawn(|| states.into_iter().for_each(save));
            let last_taken = Instant::now();
            work(&mut Self {
                sender,
                interval,
                last_taken,
            })
        })
    }

    /// Hands `state` over if a save is due and the last one has ended, or else drops it.
    ///
    /// **Not lock-free:** when a save is due it takes a channel's lock, which is never held during a save.
    pub fn offer(&mut self, state: T) {
        if self.last_taken.elapsed() >= self.interval && self.sender.try_send(state).is_ok() {
            self.last_taken = Instant::now();
        }
    }
}

impl<T> fmt::Debug for Saver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saver")
            .field("interval", &self.interval)
            .finish_non_exhaustive()
    }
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
        Saver::scope(Duration::ZERO, save, |saver| {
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
