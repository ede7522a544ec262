//! Times several cases in turns.
//!
//! A shared machine changes speed from one second to the next. So each *repeat* samples every case,
//! starting with a different one, and ratios are taken within a repeat.

use std::hint::black_box;
use std::time::{Duration, Instant};

use clap::Parser;

/// Does some work, and records the part that counts on the stopwatch.
pub type Case<'a> = &'a mut dyn FnMut(&mut Stopwatch);

/// Adds up timed operations.
#[derive(Debug, Default)]
pub struct Stopwatch {
    elapsed: Duration,
    operations: usize,
}

impl Stopwatch {
    /// Times `operation` on each input, with the drop of its result. The clock is read twice in
    /// all, so give enough inputs to hide that.
    pub fn time<I, R>(
        &mut self,
        inputs: impl IntoIterator<Item = I>,
        mut operation: impl FnMut(I) -> R,
    ) {
        let start = Instant::now();
        for input in inputs {
            black_box(operation(black_box(input)));
            self.operations += 1;
        }
        self.elapsed += start.elapsed();
    }
}

/// Times cases in turns, and prints medians with their spread.
#[derive(Debug, Parser)]
pub struct Harness {
    /// Only show that the benchmark works. The figures mean little.
    #[arg(long)]
    quick: bool,

    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Harness {
    /// Reads the command line, and exits if it is wrong.
    pub fn from_args() -> Self {
        Self::parse()
    }

    /// Samples each case once in every repeat, after one repeat that warms up.
    pub fn interleave<const N: usize>(&self, cases: [Case<'_>; N]) -> [Samples; N] {
        // Samples are shorter than a time slice, so that most of them run undisturbed.
        let length = Duration::from_micros(300);
        let repeats = if self.quick { 5 } else { 1001 };
        let samples = in_turns(N, repeats, |turn| sample(cases[turn], length));
        samples.try_into().expect("each case has its samples")
    }
}

/// Takes a `sample` of each of `cases` in every repeat, after one repeat that warms up.
pub fn in_turns(
    cases: usize,
    repeats: usize,
    mut sample: impl FnMut(usize) -> f64,
) -> Vec<Samples> {
    let mut samples = vec![Vec::new(); cases];
    for repeat in 0..=repeats {
        for turn in (0..cases).map(|turn| (turn + repeat) % cases) {
            let value = sample(turn);
            samples[turn].extend((repeat > 0).then_some(value));
        }
    }
    samples.into_iter().map(Samples).collect()
}

/// Runs `case` for `length`, and returns its nanoseconds per timed operation.
fn sample(case: Case<'_>, length: Duration) -> f64 {
    let (mut watch, start) = (Stopwatch::default(), Instant::now());
    loop {
        case(&mut watch);
        assert!(watch.operations > 0, "the case timed nothing");
        if start.elapsed() >= length {
            return watch.elapsed.as_secs_f64() * 1e9 / watch.operations as f64;
        }
    }
}

/// One value for each repeat: nanoseconds per operation, or a ratio of those.
#[derive(Debug)]
pub struct Samples(Vec<f64>);

impl Samples {
    /// These samples divided by those of `base`, repeat by repeat.
    pub fn over(&self, base: &Self) -> Self {
        Self(self.0.iter().zip(&base.0).map(|(a, b)| a / b).collect())
    }

    /// The mean, for costs that are not the same in each repeat.
    pub fn mean(&self) -> f64 {
        self.0.iter().sum::<f64>() / self.0.len() as f64
    }

    /// The middle value.
    pub fn median(&self) -> f64 {
        self.quartiles()[1]
    }

    /// The values a quarter, a half and three quarters of the way up, by nearest rank.
    pub fn quartiles(&self) -> [f64; 3] {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        [1, 2, 3].map(|quarters| sorted[(sorted.len() * quarters).div_ceil(4) - 1])
    }
}

#[cfg(test)]
mod tests {
    use super::Samples;

    #[test]
    fn ratios_are_taken_within_a_repeat() {
        let base = Samples(vec![1.0, 10.0, 100.0, 2.0, 4.0]);
        let other = Samples(vec![5.0, 10.0, 300.0, 8.0, 8.0]);
        assert_eq!(other.over(&base).quartiles(), [2.0, 3.0, 4.0]);
    }
}
