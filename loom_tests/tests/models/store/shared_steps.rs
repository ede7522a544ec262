//! One step that two threads share.

use std::cell::RefCell;
use std::sync::Arc;

use tensorhold::embedding;
use tensorhold_loom_tests::Threads;
use tensorhold_reference::{Outcome, Reference, Subject, allowed_outcomes};

use super::*;

thread_local! {
    /// What starts the second thread of a step, while a model wants one. All of loom's threads share it.
    static HELPER: RefCell<Option<Threads>> = const { RefCell::new(None) };
}

struct LoomThreads;

impl embedding::Threads for LoomThreads {
    fn count(&self) -> usize {
        1 + usize::from(HELPER.with_borrow(Option::is_some))
    }

    fn run(&self, work: &(dyn Fn() + Sync)) {
        let threads = HELPER.with_borrow(Clone::clone);
        threads.expect("there are two threads").side_by_side(work);
    }
}

/// Two threads that fill the slots of one step, after its `history`, and against any `read`.
pub fn shared_step(name: &str, history: &[Op], read: Option<Op>) -> Model {
    let (history, afterwards) = (history.to_vec(), [Step, Read(None), Read(Some(Pick(0)))]);
    let mut start = store::Model::new(&Setup::default());
    history.iter().for_each(|op| drop(start.apply(op)));
    let programs = Vec::from_iter([Step].into_iter().chain(read.clone()).map(|op| vec![op]));
    let allowed = allowed_outcomes(&start, &programs, &afterwards);

    Model::new(
        &format!("store::{name}"),
        programs.len() + 1,
        allowed,
        move |threads| {
            HELPER.take();
            let real = Arc::new(Real::with_threads(&Setup::default(), LoomThreads));
            history.iter().for_each(|op| drop(real.apply(op)));
            let reader = read.clone().map(|read| {
                let real = real.clone();
                threads.spawn(move || vec![real.apply(&read)])
            });
            HELPER.set(Some(threads.clone()));
            let mut answers = vec![vec![real.apply(&Step)]];
            HELPER.take();
            answers.extend(reader.map(|reader| reader.join().unwrap()));
            let afterwards = Vec::from_iter(afterwards.iter().map(|op| real.apply(op)));
            Arc::into_inner(real)
                .expect("the threads have ended")
                .finish();
            Outcome {
                answers,
                afterwards,
            }
        },
    )
}

/// A step on two threads. It frees a version of `A` that hand 0 walks past, and one of the threads reuses that slot.
pub fn reusing() -> [Op; 8] {
    [
        first_rows(&[A, B]),
        Step,
        hold(0),
        push(0, &[A], 2),
        Step,
        push(0, &[A], 3),
        Step,
        push(0, &[A, B], 4),
    ]
}

pub fn side_by_side() -> Vec<Model> {
    let in_both = Op::Commit(Commit {
        key: Pick(0),
        calls: Vec::from_iter(
            Pick::all().map(|table| (table, Call::Push(vec![(Pick(A), Value(Pick(2)))]))),
        ),
    });
    vec![
        shared_step("side_by_side_in_one_table", &reusing(), None).of_two_writes(),
        shared_step("side_by_side_in_two_tables", &[AddTable, in_both], None).of_two_writes(),
    ]
}
