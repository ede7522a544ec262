//! Sets us beside peers, in turns, and prints the rows of a table.

use std::thread;
use std::time::Duration;

use clap::Parser;

use crate::race::Race;
use crate::timing::{Samples, in_turns};

/// A name, and a way to take one sample of a cost.
pub type Side<'a> = (&'static str, &'a dyn Fn(Race) -> f64);

/// Compares tensorhold with its peers, and prints a Markdown table.
#[derive(Debug, Parser)]
pub struct Report {
    /// Run only the work whose name contains this.
    filter: Option<String>,

    /// The numbers of threads. By default they are 1, 2, 16 and the number of cores.
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    threads: Vec<u16>,

    /// Only show that the benchmark works. The figures mean little.
    #[arg(long)]
    pub quick: bool,

    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Report {
    /// Reads the command line, and prints the table's heading.
    pub fn start() -> Self {
        let report = Self::parse();
        heading();
        report
    }

    /// Whether the command line asks for `work`.
    pub fn wants(&self, work: &str) -> bool {
        self.filter
            .as_ref()
            .is_none_or(|filter| work.contains(filter))
    }

    /// Prints rows for each number of threads. The first side is ours, and costs are nanoseconds.
    pub fn compare(&self, work: &str, sides: &[Side<'_>]) {
        let mut counts = Vec::from_iter(self.threads.iter().map(|&threads| usize::from(threads)));
        if counts.is_empty() {
            counts = vec![1, 2, 16, cores()];
        }
        counts.sort_unstable();
        counts.dedup();
        for threads in counts {
            self.compare_on(threads, work, sides);
        }
    }

    /// Like [`compare`](Self::compare), on one number of threads.
    pub fn compare_on(&self, threads: usize, work: &str, sides: &[Side<'_>]) {
        if !self.wants(work) {
            return;
        }
        // Threads that share a core need time for several slices each.
        let (repeats, millis) = match threads {
            _ if self.quick => (1, 1),
            1 => (61, 4),
            _ if threads <= cores() => (31, 10),
            _ => (11, 80),
        };
        let length = Duration::from_millis(millis);
        let samples = in_turns(sides.len(), repeats, |side| {
            sides[side].1(Race { threads, length })
        });
        for ((peer, _), theirs) in sides.iter().zip(&samples).skip(1) {
            row(work, threads, peer, [&samples[0], theirs], time);
        }
    }
}

/// Prints the heading for [`row`]s.
pub fn heading() {
    println!("| Work | Threads | Beside | Ours | Theirs | Times as good | Quartiles |");
    println!("|---|--:|---|--:|--:|--:|--:|");
}

/// Prints one row. `show` gives a cost its unit.
pub fn row(
    work: &str,
    threads: usize,
    peer: &str,
    [ours, theirs]: [&Samples; 2],
    show: fn(f64) -> String,
) {
    let crowded = if threads > cores() {
        ", oversubscribed"
    } else {
        ""
    };
    let [low, ratio, high] = theirs.over(ours).quartiles().map(digits);
    let [ours, theirs] = [ours, theirs].map(|samples| show(samples.median()));
    println!(
        "| {work} | {threads}{crowded} | {peer} | {ours} | {theirs} | {ratio} | {low} to {high} |"
    );
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Nanoseconds, in the unit that suits them.
pub fn time(nanos: f64) -> String {
    match nanos {
        _ if nanos < 1e3 => format!("{} ns", digits(nanos)),
        _ if nanos < 1e6 => format!("{} µs", digits(nanos / 1e3)),
        _ => format!("{} ms", digits(nanos / 1e6)),
    }
}

fn digits(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}
