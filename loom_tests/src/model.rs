//! Explores a model in every mode, and judges its outcomes.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use tensorhold::model::{self, Loads, Mode, Reclaimer};

use crate::Threads;

/// Loom's limit on the steps of one execution. A model that reaches it is probably spinning.
const MAX_STEPS: usize = 10_000;

/// How far to explore a race.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    threads: usize,
    bound: Option<usize>,
}

impl Model {
    /// Every interleaving of `threads` threads, counting the one that runs the model's body.
    pub fn unbounded(threads: usize) -> Self {
        let bound = None;
        Self { threads, bound }
    }

    /// The interleavings that have at most `preemptions` preemptions.
    pub fn bounded(threads: usize, preemptions: usize) -> Self {
        let bound = Some(preemptions);
        Self { threads, bound }
    }

    /// Explores `body` in every mode, and prints a line under the name of the running test.
    ///
    /// # Panics
    ///
    /// If an execution fails or has an outcome that is not `allowed`, or if some mode never
    /// reaches one that is.
    pub fn check<O>(
        self,
        allowed: impl IntoIterator<Item = O>,
        body: impl Fn(&Threads) -> O + Send + Sync + 'static,
    ) where
        O: Ord + Debug + Send + 'static,
    {
        let allowed = BTreeSet::from_iter(allowed);
        let body = Arc::new(body);
        let mut counts = Vec::new();
        for reclaimer in [Reclaimer::Prompt, Reclaimer::Epoch] {
            for loads in [Loads::Exchange, Loads::Plain] {
                let (mode, body) = (Mode { reclaimer, loads }, body.clone());
                let (seen, executions) = self.explore(mode, move |threads| body(threads));
                let forbidden: Vec<_> = seen.difference(&allowed).collect();
                assert!(forbidden.is_empty(), "{mode:?} gave {forbidden:?}");
                let missed: Vec<_> = allowed.difference(&seen).collect();
                assert!(missed.is_empty(), "{mode:?} never gave {missed:?}");
                counts.push((mode, executions));
            }
        }
        self.report(allowed.len(), &counts);
    }

    /// The outcomes of `body` in one mode, and the number of its executions.
    pub(crate) fn explore<O: Ord + Send + 'static>(
        self,
        mode: Mode,
        body: impl Fn(&Threads) -> O + Send + Sync + 'static,
    ) -> (BTreeSet<O>, usize) {
        // Loom reads these from the environment, which must not cut a search short.
        let mut loom = loom::model::Builder::new();
        (loom.max_duration, loom.max_permutations) = (None, None);
        (loom.preemption_bound, loom.max_branches) = (self.bound, MAX_STEPS);

        let tally = Arc::new(Mutex::new((BTreeSet::new(), 0)));
        let shared = tally.clone();
        loom.check(move || {
            let outcome = model::execute(mode, self.threads, || {
                let threads = Threads::new();
                let outcome = body(&threads);
                assert_eq!(threads.count(), self.threads, "threads run and declared");
                outcome
            });
            let (seen, executions) = &mut *shared.lock().unwrap();
            seen.insert(outcome);
            *executions += 1;
        });
        std::mem::take(&mut *tally.lock().unwrap())
    }

    fn report(self, outcomes: usize, counts: &[(Mode, usize)]) {
        let test = std::thread::current();
        let (name, threads) = (test.name().unwrap_or("model"), self.threads);
        let bound = self.bound.map_or("none".into(), |bound| bound.to_string());
        let total: usize = counts.iter().map(|(_, executions)| executions).sum();
        let by_mode: Vec<_> = (counts.iter())
            .map(|(Mode { reclaimer, loads }, count)| format!("{reclaimer:?}/{loads:?} {count}"))
            .collect();
        println!(
            "{name}: threads {threads}, bound {bound}, outcomes {outcomes}, executions {total} ({})",
            by_mode.join(", ")
        );
    }
}
