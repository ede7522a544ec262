//! Generates scripts, records and checks their histories, and reports how much they overlapped.

use std::iter::repeat_with;
use std::time::Instant;

use arbitrary::Unstructured;
use fastrand::Rng;
use tensorhold_reference::{Input, OpOf, Reference, SetupOf, Subject};

use crate::check::linearizable;
use crate::record::{Recorder, Script, overlapping};

/// How many tests share the total.
const CAMPAIGNS: u64 = 14;
const DEFAULT_TOTAL: u64 = 100 * CAMPAIGNS;
const PROLOGUE_CALLS: usize = 4;
const CALLS_PER_THREAD: usize = 4;

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(
        text.parse()
            .unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")),
    )
}

/// Draws values from a few distinct bytes. One script then has few names and few kinds of
/// operation, so its calls conflict, and the next script has others.
struct Generator {
    random: Rng,
    alphabet: Vec<u8>,
}

impl Generator {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let alphabet = (0..random.usize(3..=10)).map(|_| random.u8(..)).collect();
        Self { random, alphabet }
    }

    fn draw<T: Input>(&mut self) -> T {
        let bytes = [(); 48].map(|()| *self.random.choice(&self.alphabet).unwrap());
        Unstructured::new(&bytes).arbitrary().unwrap()
    }

    /// Fewer than `count` if this alphabet seldom spells an operation that is admitted.
    fn program<Op: Input>(&mut self, count: usize, admit: impl FnMut(Op) -> Option<Op>) -> Vec<Op> {
        repeat_with(|| self.draw())
            .take(8 * count)
            .filter_map(admit)
            .take(count)
            .collect()
    }
}

/// Which scripts to run on a subject. By default: any, and every call is one step.
pub struct Campaign<S: Subject> {
    /// Adjusts a generated setup.
    pub setup: fn(SetupOf<S>) -> SetupOf<S>,
    /// Adjusts or rejects an operation of the prologue.
    pub before: fn(OpOf<S>) -> Option<OpOf<S>>,
    /// Adjusts or rejects an operation of the thread with this number.
    pub racing: fn(usize, OpOf<S>) -> Option<OpOf<S>>,
    /// The most atomic steps that an operation takes.
    pub steps: fn(&SetupOf<S>, &OpOf<S>) -> usize,
}

impl<S: Subject> Campaign<S> {
    pub fn any() -> Self {
        Self {
            setup: |setup| setup,
            before: Some,
            racing: |_, op| Some(op),
            steps: |_, _| 1,
        }
    }

    fn script(&self, seed: u64) -> Script<S> {
        let mut generator = Generator::new(seed);
        Script {
            setup: (self.setup)(generator.draw()),
            prologue: generator.program(PROLOGUE_CALLS, self.before),
            programs: std::array::from_fn(|thread| {
                generator.program(CALLS_PER_THREAD, |op| (self.racing)(thread, op))
            }),
            odds: generator.random.choice([4, 8, 16]),
        }
    }

    pub fn run(self) {
        self.run_against::<S::Model>();
    }

    pub fn run_against<R: Reference<Setup = SetupOf<S>, Op = OpOf<S>>>(self) {
        let histories = setting("HISTORIES")
            .unwrap_or(DEFAULT_TOTAL)
            .div_ceil(CAMPAIGNS);
        let first_seed = setting("HISTORIES_SEED").unwrap_or(0) << 32;
        let (recorder, started) = (Recorder::new(), Instant::now());
        let (mut concurrent, mut racing_calls, mut overlapping_calls) = (0, 0, 0);
        for seed in first_seed..first_seed + histories {
            let script = self.script(seed);
            let (setup, history) = (&script.setup, recorder.record(&script));
            assert!(
                linearizable(R::new(setup), &history, |op| (self.steps)(setup, op)),
                "not linearizable, from {setup:?}:\n{}",
                String::from_iter(history.iter().map(|call| format!("{call:?}\n")))
            );
            let overlapping = overlapping(&history);
            concurrent += u64::from(overlapping > 0);
            overlapping_calls += overlapping;
            racing_calls += script.programs.iter().map(Vec::len).sum::<usize>();
        }
        println!(
            "{}: {histories} histories, {concurrent} with overlap; \
             {racing_calls} racing calls, {overlapping_calls} overlapping; {:.1?}",
            std::thread::current().name().unwrap_or_default(),
            started.elapsed()
        );
        assert!(concurrent > 0, "no calls overlapped, so nothing was shown");
    }
}
