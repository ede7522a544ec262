//! Explores a model in every mode, and judges its outcomes.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use tensorhold::model::{self, Loads, Mode, Reclaimer};

use crate::Threads;

/// Loom's limit on the steps of one execution. A model that reaches it is probably spinning.
const MAX_STEPS: usize = 10_000;

/// The first hides the fewest faults of ordering, so a failing model usually fails early.
const MODES: [Mode; 4] = [
    mode(Reclaimer::Earliest, Loads::Plain),
    mode(Reclaimer::Epoch, Loads::Exchange),
    mode(Reclaimer::Earliest, Loads::Exchange),
    mode(Reclaimer::Epoch, Loads::Plain),
];

const WITHOUT_THE_EPOCH: [Mode; 2] = [MODES[0], MODES[2]];
const STAND_INS: [Mode; 2] = [
    mode(Reclaimer::Never, Loads::Plain),
    mode(Reclaimer::Never, Loads::OwnCopy),
];

/// What starts the name of a model's twin, which runs on the stand-ins.
pub(crate) const TWIN: &str = "stand_in::";

const fn mode(reclaimer: Reclaimer, loads: Loads) -> Mode {
    Mode { reclaimer, loads }
}

/// The most preemptions in one execution, or `None` for every interleaving.
pub(crate) type Bound = Option<usize>;

/// One search of a model's interleavings.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Search {
    pub(crate) mode: Mode,
    pub(crate) threads: usize,
    pub(crate) bound: Bound,
    /// The search is given up at this many executions.
    pub(crate) budget: usize,
}

impl Search {
    /// The outcomes of `body` and the number of its executions, unless the budget ran out.
    pub(crate) fn explore<O: Ord + Send + 'static>(
        self,
        body: impl Fn(&Threads) -> O + Send + Sync + 'static,
    ) -> Option<(BTreeSet<O>, usize)> {
        // Loom reads all of these from the environment, which must not cut a search short.
        let mut loom = loom::model::Builder::new();
        (loom.preemption_bound, loom.max_branches) = (self.bound, MAX_STEPS);
        (loom.max_duration, loom.max_permutations) = (None, Some(self.budget.saturating_add(1)));
        loom.checkpoint_interval = 1;

        let tally = Arc::new(Mutex::new((BTreeSet::new(), 0)));
        let shared = tally.clone();
        loom.check(move || {
            let outcome = model::execute(self.mode, self.threads, || body(&Threads::new()));
            let (seen, executions) = &mut *shared.lock().unwrap();
            seen.insert(outcome);
            *executions += 1;
        });
        let (seen, executions) = std::mem::take(&mut *tally.lock().unwrap());
        (executions < self.budget).then_some((seen, executions))
    }
}

/// What races in a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    UpdateAndRead,
    TwoWrites,
    ThreeThreads,
    /// Nothing does: one thread is frozen while another runs.
    Freeze,
}

/// A named check. Its name starts with its component, as in `holder::set_against_get`.
#[derive(Clone)]
pub struct Model {
    pub(crate) name: String,
    pub(crate) threads: usize,
    pub(crate) always_unbounded: bool,
    pub(crate) kind: Kind,
    modes: &'static [Mode],
    /// Part of the message with which it must fail, if it is a check of the harness.
    pub(crate) expected_failure: Option<&'static str>,
    /// Panics if the model fails. Counts the executions, unless the budget ran out.
    search: Arc<dyn Fn(Search) -> Option<usize> + Send + Sync>,
}

impl Model {
    /// A race of `threads` threads, counting the one that runs `body`. It fails if an execution
    /// fails or has an outcome that is not `allowed`, or if some mode never reaches one that is.
    pub fn new<O: Ord + Debug + Send + Sync + 'static>(
        name: &str,
        threads: usize,
        allowed: impl IntoIterator<Item = O>,
        body: impl Fn(&Threads) -> O + Send + Sync + 'static,
    ) -> Self {
        let shared = Arc::new((BTreeSet::from_iter(allowed), body));
        Self::from_search(name, threads, move |search| {
            let (mode, ours) = (search.mode, shared.clone());
            let (seen, executions) = search.explore(move |spawner| {
                let (allowed, body) = &*ours;
                let outcome = body(spawner);
                assert_eq!(spawner.count(), threads, "threads run and declared");
                assert!(allowed.contains(&outcome), "{mode:?} gave {outcome:?}");
                outcome
            })?;
            let missed: Vec<_> = shared.0.difference(&seen).collect();
            assert!(missed.is_empty(), "{mode:?} never gave {missed:?}");
            Some(executions)
        })
    }

    pub(crate) fn from_search(
        name: &str,
        threads: usize,
        search: impl Fn(Search) -> Option<usize> + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            threads,
            always_unbounded: false,
            kind: if threads > 2 {
                Kind::ThreeThreads
            } else {
                Kind::UpdateAndRead
            },
            modes: &MODES,
            expected_failure: None,
            search: Arc::new(search),
        }
    }

    /// Runs with no preemption bound in every tier, whatever that costs.
    pub fn always_unbounded(mut self) -> Self {
        self.always_unbounded = true;
        self
    }

    /// For code that never pins or retires, to which the two reclaimers are the same. Runs with one.
    pub fn without_the_epoch(mut self) -> Self {
        self.modes = &WITHOUT_THE_EPOCH;
        self
    }

    /// Says that neither of its two threads only reads. A scene works that out by itself.
    pub fn of_two_writes(mut self) -> Self {
        self.kind = Kind::TwoWrites;
        self
    }

    /// Its twin: the same race, with stand-ins for reference counts and for the epoch. That of an
    /// update against a read may not have a bound.
    pub fn on_stand_ins(&self) -> Self {
        assert_eq!(self.threads, 2, "the stand-ins are for two threads");
        Self {
            name: format!("{TWIN}{}", self.name),
            modes: &STAND_INS,
            always_unbounded: self.always_unbounded || self.kind == Kind::UpdateAndRead,
            ..self.clone()
        }
    }

    /// Passes only by failing with a message that contains `message`.
    pub fn must_fail(mut self, message: &'static str) -> Self {
        self.expected_failure = Some(message);
        self
    }

    /// Explores every mode. Counts the executions, unless they came to `budget`.
    pub(crate) fn check(&self, bound: Bound, budget: usize) -> Option<usize> {
        self.modes.iter().try_fold(0, |executions, &mode| {
            let search = Search {
                mode,
                threads: self.threads,
                bound,
                budget: budget - executions,
            };
            Some(executions + (self.search)(search)?)
        })
    }
}
