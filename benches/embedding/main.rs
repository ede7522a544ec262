//! The embedding store on two threads, beside Hogwild, beside its own readers, and as it grows and is saved.
//! `benches/embedding/run` installs PyTorch and runs this.

mod hogwild;
mod memory;
mod readers;
mod saves;
mod serving;
mod speed;
mod threads;
mod workload;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// A step on two threads against one, on the three large shapes.
    Threads,
    /// A step beside Hogwild's.
    Speed,
    /// Steps beside a held snapshot, and lookups beside steps.
    Readers,
    /// Resident memory, growth and eviction.
    Memory,
    /// Saves, deltas and restores.
    Saves,
    /// Lookups from a follower's cache, beside a private follower, LMDB and a builder.
    Serving,
}

/// Measures the embedding store, and prints Markdown tables.
#[derive(Parser)]
struct Options {
    /// The parts to run. By default all do.
    parts: Vec<Part>,

    /// A Python that has PyTorch. Without one, its saves are left out.
    #[arg(long)]
    python: Option<PathBuf>,

    /// The sizes of table to compare with Hogwild.
    #[arg(long, value_delimiter = ',', default_value = "1000000,10000000")]
    rows: Vec<usize>,

    /// The size of the table that is saved and served.
    #[arg(long, default_value_t = 5_000_000)]
    saved_rows: usize,

    /// Only show that the benchmark works. The figures mean little.
    #[arg(long)]
    quick: bool,

    /// Print the resident bytes for each of so many rows, and exit.
    #[arg(long, hide = true)]
    resident: Option<usize>,

    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    /// A number of rows, steps or repeats.
    fn scaled(&self, count: usize) -> usize {
        if self.quick {
            count.div_ceil(100)
        } else {
            count
        }
    }
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    if let Some(rows) = options.resident {
        return memory::print_resident_bytes(rows);
    }
    for part in Part::value_variants() {
        if options.parts.is_empty() || options.parts.contains(part) {
            match part {
                Part::Threads => threads::run(&options),
                Part::Speed => speed::beside_hogwild(&options),
                Part::Readers => readers::run(&options),
                Part::Saves => saves::run(&options)?,
                Part::Serving => serving::run(&options)?,
                Part::Memory => memory::run(&options)?,
            }
            println!();
        }
    }
    Ok(())
}
