//! Puts a history to the Porcupine checker, with a reference model as the specification.
//!
//! Porcupine knows only atomic operations. A call of several steps is given to it as that many,
//! each spanning the whole call, and the specification accepts them only in order.

use std::marker::PhantomData;

use porcupine_rs::{Model, Operation, check_operations};
use tensorhold_reference::{Answer, Reference};

use crate::record::{Call, THREADS};

#[derive(Clone, Debug)]
enum Event<R: Reference> {
    /// Porcupine's initial state takes no argument, so every history begins with this.
    Create(R),
    Step {
        thread: usize,
        /// How many steps the call has left after this one, at most.
        left: usize,
        of: usize,
        op: R::Op,
        answer: Answer,
    },
}

/// How far a thread is through its call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Progress {
    taken: usize,
    notes: Vec<Answer>,
    answered: bool,
}

#[derive(Clone)]
struct Specification<R>(PhantomData<R>);

impl<R: Reference> Model for Specification<R> {
    type State = Option<(R, [Progress; THREADS])>;
    type Op = Event<R>;
    type Metadata = ();

    fn init() -> Self::State {
        None
    }

    fn step(state: &Self::State, event: &Event<R>) -> (bool, Self::State) {
        let (thread, left, of, op, answer) = match event {
            Event::Create(model) => return (true, Some((model.clone(), Default::default()))),
            Event::Step {
                thread,
                left,
                of,
                op,
                answer,
            } => (*thread, *left, *of, op, answer),
        };
        let (model, threads) = state.as_ref().expect("creation comes first");
        if threads[thread].taken + 1 + left != of {
            return (false, None);
        }
        let (mut model, mut threads) = (model.clone(), threads.clone());
        let progress = &mut threads[thread];
        progress.taken += 1;
        // A call may answer early, as a refused writer does. Its other steps then do nothing.
        if !progress.answered {
            match model.step(op, &mut progress.notes) {
                Some(expected) if expected != *answer => return (false, None),
                expected => progress.answered = expected.is_some(),
            }
        }
        if left == 0 {
            assert!(progress.answered, "{op:?} takes more than {of} steps");
            *progress = Progress::default();
        }
        (true, Some((model, threads)))
    }
}

/// Whether `start` could have given these answers, taking each step at an instant within its call.
/// `steps` says how many an operation takes at most.
pub fn linearizable<R: Reference>(
    start: R,
    history: &[Call<R::Op>],
    steps: impl Fn(&R::Op) -> usize,
) -> bool {
    let operation = |call_time, return_time, op| Operation::<Specification<R>> {
        client_id: None,
        call_time,
        return_time,
        op,
        metadata: None,
    };
    let mut operations = vec![operation(-2, -1, Event::Create(start))];
    for call in history {
        let of = steps(&call.op);
        operations.extend((0..of).rev().map(|left| {
            let (thread, op, answer) = (call.thread, call.op.clone(), call.answer.clone());
            operation(
                call.began,
                call.ended,
                Event::Step {
                    thread,
                    left,
                    of,
                    op,
                    answer,
                },
            )
        }));
    }
    check_operations(&operations)
}
