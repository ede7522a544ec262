//! The command line.

use std::num::NonZero;
use std::path::PathBuf;

use clap::{Parser, value_parser};

/// Learns to predict clicks with a factorisation machine that has a table for each feature.
///
/// The same data and settings give the same model, bit for bit, on any number of threads.
#[derive(Debug, Parser)]
#[command(name = "clicks", allow_negative_numbers = true)]
pub struct Settings {
    /// Criteo's layout: a label, 13 integers and 26 hex categories between tabs [default: made-up data]
    #[arg(long, value_name = "FILE")]
    pub data: Option<PathBuf>,

    /// The most impressions to read or to make up [default: the whole file, or 100000]
    #[arg(long, value_name = "COUNT")]
    pub limit: Option<usize>,

    /// Logical workers that share each batch; changes only the last bits of the result
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u16).range(1..=1024))]
    pub workers: u16,

    /// Threads that run the workers; never changes the result [default: one per core]
    #[arg(long, value_parser = value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,

    /// Passes over the impressions
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u16).range(1..))]
    pub epochs: u16,

    /// Impressions in a step
    #[arg(long, default_value = "1024")]
    pub batch: NonZero<usize>,

    /// Numbers in a row: a weight, and the rest are factors
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u16).range(1..=4096))]
    pub dim: u16,

    /// Row-wise Adagrad's learning rate
    #[arg(long, default_value_t = 0.02)]
    pub lr: f32,

    /// The times that a value must be trained on before it gets a row
    #[arg(long, value_name = "COUNT", default_value_t = 10, value_parser = value_parser!(u32).range(1..))]
    pub admit_after: u32,

    /// Decides the first rows and the order of training
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
}
