//! Makes short operations overlap, however few cores there are.
//!
//! At random allocations a thread stalls, in the middle of its operation, until another stalls or
//! ends its program. One thread is stalled at a time, and the others run freely.

use std::cell::Cell;
use std::sync::{Condvar, Mutex};

use crate::interrupt::interrupting;

struct Race {
    unfinished: usize,
    /// Counts the stalls and finishes.
    events: u64,
}

static RACE: Mutex<Race> = Mutex::new(Race {
    unfinished: 0,
    events: 0,
});
static EVENT: Condvar = Condvar::new();

thread_local! {
    static ODDS: Cell<u32> = const { Cell::new(1) };
}

/// Announces a race of this many calls of [`run`]. There is one race at a time.
pub fn begin(threads: usize) {
    RACE.lock().unwrap().unfinished = threads;
}

/// Runs one thread's program, stalling at one allocation in `odds`, if given.
pub fn run<T>(odds: Option<u32>, program: impl FnOnce() -> T) -> T {
    /// Releases the stalled thread even if the program panics.
    struct Finish;

    impl Drop for Finish {
        fn drop(&mut self) {
            let mut race = RACE.lock().unwrap();
            race.unfinished -= 1;
            race.events += 1;
            EVENT.notify_one();
        }
    }

    let _finish = Finish;
    let Some(odds) = odds else {
        return program();
    };
    ODDS.set(odds);
    interrupting(perhaps_stall, program)
}

fn perhaps_stall() {
    if fastrand::u32(..ODDS.get()) > 0 {
        return;
    }
    let mut race = RACE.lock().unwrap();
    if race.unfinished > 1 {
        race.events += 1;
        let ours = race.events;
        EVENT.notify_one();
        drop(EVENT.wait_while(race, |race| race.events == ours));
    }
}
