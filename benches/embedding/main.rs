//! The embedding store beside FBGEMM, PyTorch and Hogwild, beside its own readers, and as it grows.
//! `benches/embedding/run` installs the peers and runs this.

mod hogwild;
mod memory;
mod peer;
mod readers;
mod saves;
mod speed;
mod workload;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// A step beside the peers'.
    Speed,
    /// A step with each setting of a table.
    Settings,
    /// Steps beside a held snapshot, and lookups beside steps.
    Readers,
    /// Resident memory, growth and eviction.
    Memory,
    /// Saves, deltas and restores.
    Saves,
}

/// Measures the embedding store, and prints Markdown tables.
#[derive(Parser)]
struct Options {
    /// The parts to run. By default all do.
    parts: Vec<Part>,

    /// A Python that has PyTorch and FBGEMM. Without one, those peers are left out.
    #[arg(long)]
    python: Option<PathBuf>,

    /// The sizes of table to compare with the peers.
    #[arg(long, value_delimiter = ',', default_value = "1000000,10000000")]
    rows: Vec<usize>,

    /// The size of the table that is saved.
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
                Part::Speed => speed::beside_peers(&options)?,
                Part::Settings => speed::settings(&options),
                Part::Readers => readers::run(&options),
                Part::Saves => saves::run(&options)?,
                Part::Memory => memory::run(&options)?,
            }
            println!();
        }
    }
    Ok(())
}
