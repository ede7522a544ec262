//! Everything that a concurrent run is allowed to do.

use std::collections::{BTreeSet, HashSet};

use crate::{Answer, Reference};

/// What a concurrent run showed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Outcome {
    /// Each thread's answers.
    pub answers: Vec<Vec<Answer>>,
    /// The answers to the queries made once all threads had ended.
    pub afterwards: Vec<Answer>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Thread {
    answers: Vec<Answer>,
    progress: Vec<Answer>,
}

/// The outcomes of all ways to interleave the steps of `programs`, one for each thread, from
/// `start`, followed by the `afterwards` queries.
pub fn allowed_outcomes<R: Reference>(
    start: &R,
    programs: &[Vec<R::Op>],
    afterwards: &[R::Op],
) -> BTreeSet<Outcome> {
    let (mut outcomes, mut visited) = (BTreeSet::new(), HashSet::new());
    let mut frontier = vec![(start.clone(), vec![Thread::default(); programs.len()])];
    while let Some((mut model, threads)) = frontier.pop() {
        if !visited.insert((model.clone(), threads.clone())) {
            continue;
        }
        let waiting = frontier.len();
        for (number, program) in programs.iter().enumerate() {
            if let Some(op) = program.get(threads[number].answers.len()) {
                let (mut model, mut threads) = (model.clone(), threads.clone());
                let thread = &mut threads[number];
                if let Some(answer) = model.step(op, &mut thread.progress) {
                    thread.answers.push(answer);
                    thread.progress.clear();
                }
                frontier.push((model, threads));
            }
        }
        if frontier.len() == waiting {
            outcomes.insert(Outcome {
                answers: threads.into_iter().map(|thread| thread.answers).collect(),
                afterwards: afterwards.iter().map(|op| model.apply(op)).collect(),
            });
        }
    }
    outcomes
}
