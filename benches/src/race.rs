//! Runs one step again and again on several threads.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

/// How many threads to run, and for how long.
#[derive(Clone, Copy, Debug)]
pub struct Race {
    /// The threads that are timed.
    pub threads: usize,
    /// Each finishes the step that it is in at this time.
    pub length: Duration,
}

impl Race {
    /// Gives each thread the step that `prepare` makes for it, and returns the nanoseconds by the
    /// clock for each operation of any thread. A step returns how many operations it did.
    pub fn run<S: FnMut() -> usize>(self, prepare: impl Fn(usize) -> S + Sync) -> f64 {
        let (ready, started) = (Barrier::new(self.threads), std::sync::OnceLock::new());
        let run = |thread| {
            let mut step = prepare(thread);
            step(); // A thread's first step fills its caches and registers it with reclaimers.
            ready.wait();
            let (start, mut operations) = (*started.get_or_init(Instant::now), 0);
            while operations == 0 && thread == 0 || start.elapsed() < self.length {
                operations += step();
            }
            (operations, (operations > 0).then(|| start.elapsed()))
        };
        let (operations, times): (Vec<_>, Vec<_>) = thread::scope(|scope| {
            let others = Vec::from_iter((1..self.threads).map(|t| scope.spawn(move || run(t))));
            let first = run(0);
            let others = others
                .into_iter()
                .map(|other| other.join().expect("a step panicked"));
            others.chain([first]).unzip()
        });
        let time = times
            .into_iter()
            .flatten()
            .max()
            .expect("the first thread took a step");
        time.as_secs_f64() * 1e9 / operations.into_iter().sum::<usize>() as f64
    }
}
