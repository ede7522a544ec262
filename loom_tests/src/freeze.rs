//! The check of lock-freedom: one thread stops for good, and another must still finish.
//!
//! An operation is frozen just before one of its synchronisation steps. A rival then runs alone on
//! another thread, and must end within a budget of steps. Had the frozen thread held anything like
//! a lock, the rival would spin past the budget or deadlock. The frozen operation then resumes, and
//! both answers must be ones that the reference model allows. This is repeated for every step.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use tensorhold::model::{self, Loads};
use tensorhold_reference::{Answer, OpOf, Subject};

use crate::model::{Kind, Search};
use crate::{Model, Scene, Threads};

/// The steps that one operation may take while it runs alone.
const STEP_BUDGET: usize = 500;

impl<S: Subject> Scene<S> {
    /// For each of `ops`, a model that freezes it at each step, against each of `ops` in turn.
    pub fn freeze_each(&self, ops: &[(&str, OpOf<S>)]) -> Vec<Model> {
        let rivals: Vec<_> = ops.iter().map(|(_, op)| op.clone()).collect();
        let freeze = |(name, op): &(&str, _)| self.freeze(name, op, &rivals);
        ops.iter().map(freeze).collect()
    }

    /// A model that freezes `frozen` at each step, against each of `rivals` in turn.
    pub fn freeze(&self, name: &str, frozen: &OpOf<S>, rivals: &[OpOf<S>]) -> Model {
        let (scene, frozen, rivals) = (self.clone(), frozen.clone(), rivals.to_vec());
        let name = format!("freeze::{}::{name}", self.component);
        let mut model = Model::from_search(&name, 2, move |search| {
            // The threads take turns, so no load can be stale and the two kinds are the same.
            if search.mode.loads == Loads::Exchange {
                return Some(0);
            }
            let at_each_step = |rival| scene.freeze_at_each_step(search, &frozen, rival);
            rivals.iter().map(at_each_step).sum()
        });
        model.kind = Kind::Freeze;
        model.always_unbounded()
    }

    /// Counts the executions.
    fn freeze_at_each_step(
        &self,
        search: Search,
        frozen: &OpOf<S>,
        rival: &OpOf<S>,
    ) -> Option<usize> {
        let allowed = self.allowed(&[vec![frozen.clone()], vec![rival.clone()]]);
        let mut executions = 0;
        for step in 0.. {
            let (scene, ops) = (self.clone(), [frozen.clone(), rival.clone()]);
            let (outcomes, count) = search.explore(move |threads| {
                scene.play(|subject| run_frozen(threads, subject, &ops, step))
            })?;
            if outcomes.iter().all(|outcome| outcome.answers[1].is_empty()) {
                assert!(step > 0, "{frozen:?} has no step to be frozen at");
                break;
            }
            let forbidden: Vec<_> = outcomes.difference(&allowed).collect();
            assert!(
                forbidden.is_empty(),
                "{rival:?} before step {step} of {frozen:?} gave {forbidden:?}"
            );
            executions += count;
        }
        Some(executions)
    }
}

/// Runs `frozen`, and all of `rival` just before its step number `at`. If it has no such step, the
/// rival gives no answer.
fn run_frozen<S: Subject>(
    threads: &Threads,
    subject: &Arc<S>,
    [frozen, rival]: &[OpOf<S>; 2],
    at: usize,
) -> Vec<Vec<Answer>> {
    let (steps, rival_answers) = ([Cell::new(0), Cell::new(0)], Rc::new(RefCell::new(vec![])));
    let (threads, answers) = (threads.clone(), rival_answers.clone());
    let (shared, rival) = (Arc::downgrade(subject), rival.clone());
    model::set_step_hook(move |thread| {
        let step = steps[thread].replace(steps[thread].get() + 1);
        assert!(
            step < STEP_BUDGET,
            "thread {thread} is stuck, with {rival:?} run before step {at}"
        );
        if (thread, step) == (0, at) {
            let (subject, rival) = (shared.upgrade().expect("it is in use"), rival.clone());
            let answer = threads.spawn(move || subject.apply(&rival)).join();
            answers.borrow_mut().push(answer.unwrap());
        }
    });
    let answer = subject.apply(frozen);
    model::set_step_hook(|_| ());
    vec![vec![answer], rival_answers.take()]
}
