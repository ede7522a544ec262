//! Runs programs on real threads, and notes when each call began and ended.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use tensorhold_reference::{Answer, OpOf, Reference, SetupOf, Subject};

use crate::stall;

pub const THREADS: usize = 3;

/// What to run.
pub struct Script<S: Subject> {
    pub setup: SetupOf<S>,
    /// Performed before the threads start.
    pub prologue: Vec<OpOf<S>>,
    pub programs: [Vec<OpOf<S>>; THREADS],
    /// A thread stalls at one allocation in this many.
    pub odds: Option<u32>,
}

#[derive(Debug)]
pub struct Call<Op> {
    /// The prologue and the final inspection count as thread 0's.
    pub thread: usize,
    pub began: i64,
    pub ended: i64,
    pub op: Op,
    pub answer: Answer,
}

/// How many of the calls were in progress at the same time as another.
pub fn overlapping<Op>(history: &[Call<Op>]) -> usize {
    let meet =
        |a: &Call<Op>, b: &Call<Op>| a.thread != b.thread && a.began < b.ended && b.began < a.ended;
    history
        .iter()
        .filter(|a| history.iter().any(|b| meet(a, b)))
        .count()
}

fn perform<S: Subject>(subject: &S, thread: usize, ops: Vec<OpOf<S>>) -> Vec<Call<OpOf<S>>> {
    // A counter orders the calls exactly, which clocks on different cores need not.
    static CLOCK: AtomicI64 = AtomicI64::new(0);
    let call = |op| {
        let began = CLOCK.fetch_add(1, SeqCst);
        let answer = subject.apply(&op);
        let ended = CLOCK.fetch_add(1, SeqCst);
        Call {
            thread,
            began,
            ended,
            op,
            answer,
        }
    };
    ops.into_iter().map(call).collect()
}

type Job = Box<dyn FnOnce() + Send>;

/// Threads that are reused from one history to the next.
pub struct Recorder {
    threads: [Sender<Job>; THREADS],
    _only_race: MutexGuard<'static, ()>,
}

impl Recorder {
    /// Waits until no other test is recording.
    pub fn new() -> Self {
        static RACING: Mutex<()> = Mutex::new(());
        let spawn = |_| {
            let (sender, jobs): (_, Receiver<Job>) = channel();
            thread::spawn(move || jobs.into_iter().for_each(|job| job()));
            sender
        };
        Self {
            _only_race: RACING.lock().unwrap_or_else(PoisonError::into_inner),
            threads: std::array::from_fn(spawn),
        }
    }

    /// Runs `script` on a new subject, inspects that, and checks that it drops all its values.
    pub fn record<S: Subject>(&self, script: &Script<S>) -> Vec<Call<OpOf<S>>> {
        let subject = Arc::new(S::new(&script.setup));
        let mut history = perform(&*subject, 0, script.prologue.clone());

        let (report, reports) = channel();
        stall::begin(THREADS);
        for (thread, program) in script.programs.clone().into_iter().enumerate() {
            let (subject, report, odds) = (subject.clone(), report.clone(), script.odds);
            let race = move || stall::run(odds, || perform(&*subject, thread, program));
            let job = move || report.send(catch_unwind(AssertUnwindSafe(race))).unwrap();
            self.threads[thread].send(Box::new(job)).unwrap();
        }
        for calls in Vec::from_iter(reports.iter().take(THREADS)) {
            history.extend(calls.unwrap_or_else(|panic| resume_unwind(panic)));
        }

        history.extend(perform(&*subject, 0, S::Model::inspection()));
        Arc::into_inner(subject)
            .expect("the threads are done")
            .finish();
        history.sort_by_key(|call| call.began);
        history
    }
}
