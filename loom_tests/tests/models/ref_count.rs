//! The contract of a reference count, to which the shipped one and its stand-in are both held.
//!
//! Each operation takes effect at one instant, on a number for which zero is final. Whoever takes it to
//! zero sees what every other owner did before letting go.

use std::sync::Arc;

use loom::sync::atomic::{AtomicBool, Ordering};
use tensorhold::model::RefCount;
use tensorhold_loom_tests::{Model, Scene, Threads};
use tensorhold_reference::{Answer, Pick, Reference, Subject, ToAnswer};

#[derive(Clone, Copy)]
enum Call {
    Retain,
    TryRetain,
    Release,
    ReleaseIfLast,
    IsUnique,
}

use Call::*;

/// What a thread does. The first four start with a reference, and the last two with none.
const PROGRAMS: [(&str, &[Call]); 6] = [
    ("drop", &[Release]),
    ("clone", &[Retain, Release, Release]),
    ("unwrap", &[ReleaseIfLast, Release]),
    ("is_unique", &[IsUnique, Release]),
    ("acquire", &[TryRetain, Release]),
    ("acquire_twice", &[TryRetain, Release, TryRetain, Release]),
];
const OWNERS: u8 = 4;

/// The next call of a program that has had these answers. It ends once it can have no reference.
fn next_call(program: Pick<6>, answers: &[Answer]) -> Option<Call> {
    let calls = PROGRAMS[program.index()].1;
    let has_ended = matches!(
        answers.last().map(|last| (calls[answers.len() - 1], last)),
        Some((TryRetain, Answer::Bool(false)) | (ReleaseIfLast, Answer::Bool(true)))
    );
    calls.get(answers.len()).copied().filter(|_| !has_ended)
}

/// One for each owner, of which there is a second if the setup says so.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Number(u8);

impl Reference for Number {
    type Setup = bool;
    /// The thread, and its program.
    type Op = (bool, Pick<6>);

    fn new(second: &bool) -> Self {
        Self(1 + u8::from(*second))
    }

    fn step(&mut self, &(_, program): &Self::Op, answers: &mut Vec<Answer>) -> Option<Answer> {
        let (change, answer) = match next_call(program, answers)? {
            Retain => (1, true),
            TryRetain => ((self.0 > 0).into(), self.0 > 0),
            Release => (-1, self.0 == 1),
            ReleaseIfLast => (-i8::from(self.0 == 1), self.0 == 1),
            IsUnique => (0, self.0 == 1),
        };
        self.0 = self.0.wrapping_add_signed(change);
        answers.push(answer.answer());
        next_call(program, answers)
            .is_none()
            .then(|| answers.answer())
    }

    fn inspection() -> Vec<Self::Op> {
        Vec::new()
    }
}

struct Counted {
    count: RefCount,
    /// By thread, whether it is using the value. Relaxed, so that only the count can order them.
    in_use: [AtomicBool; 2],
}

impl Subject for Counted {
    type Model = Number;

    fn new(second: &bool) -> Self {
        let (count, in_use) = (RefCount::new(), [true, *second].map(AtomicBool::new));
        if *second {
            count.retain();
        }
        Self { count, in_use }
    }

    fn apply(&self, &(thread, program): &(bool, Pick<6>)) -> Answer {
        let (mut answers, count) = (Vec::new(), &self.count);
        let [ours, theirs] = [thread, !thread].map(|thread| &self.in_use[usize::from(thread)]);
        ours.store(false, Ordering::Relaxed);
        while let Some(call) = next_call(program, &answers) {
            let answer = match call {
                Retain => (count.retain(), true).1,
                TryRetain => count.try_retain(),
                Release => count.release(),
                ReleaseIfLast => count.release_if_last(),
                IsUnique => count.is_unique(),
            };
            let is_last = answer && matches!(call, Release | ReleaseIfLast);
            assert!(
                !(is_last && theirs.load(Ordering::Relaxed)),
                "dropped while in use"
            );
            answers.push(answer.answer());
        }
        answers.answer()
    }
}

/// Gives whether the first thread failed to unwrap, and whether the second then saw what it had done.
fn failed_unwrap(threads: &Threads) -> (bool, bool) {
    let shared = Arc::new((RefCount::new(), AtomicBool::new(false)));
    shared.0.retain();
    let unwrap = |(count, done): &(RefCount, AtomicBool)| {
        done.store(true, Ordering::Relaxed);
        !count.release_if_last()
    };
    threads.race(&shared, unwrap, |(count, done)| {
        count.release();
        done.load(Ordering::Relaxed)
    })
}

pub fn models() -> Vec<Model> {
    // Every outcome must be seen, so neither count may order what the contract does not.
    let either = [(false, false), (false, true), (true, false), (true, true)];
    let failed_unwrap = Model::new(
        "ref_count::failed_unwrap_orders_nothing",
        2,
        either,
        failed_unwrap,
    )
    .of_two_writes()
    .always_unbounded();
    // `is_unique` is never first: loom would let its load hide the other thread's.
    let pairs = (0..OWNERS - 1).flat_map(|first| (first..6).map(move |second| (first, second)));
    let model = |(first, second): (u8, u8)| {
        let name = [first, second]
            .map(|program| PROGRAMS[usize::from(program)].0)
            .join("_against_");
        let scene = Scene::<Counted>::new("ref_count", second < OWNERS);
        scene
            .pair(&name, &(false, Pick(first)), &(true, Pick(second)))
            .always_unbounded()
    };
    pairs
        .map(model)
        .chain([failed_unwrap])
        .flat_map(|model| [model.on_stand_ins(), model])
        .collect()
}
