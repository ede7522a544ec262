//! The command line.

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, value_parser};

/// Learns to predict ratings by matrix factorisation, and recommends items while it trains.
///
/// The same ratings and settings give the same model, bit for bit, on any number of threads, and
/// under mpirun on any number of ranks.
#[derive(Debug, Parser)]
#[command(name = "recommend", allow_negative_numbers = true)]
pub struct Settings {
    /// A user, an item and a rating on each line, as in MovieLens's files [default: made-up ratings]
    #[arg(long, value_name = "FILE")]
    pub ratings: Option<PathBuf>,

    /// The numbers of those three columns, from 1 [default: by the header's names, or 1,2,3 in a file like MovieLens's]
    #[arg(long, value_name = "USER,ITEM,RATING", requires = "ratings", value_parser = columns)]
    pub columns: Option<[usize; 3]>,

    /// The user to recommend items to [default: the first]
    #[arg(long, value_name = "ID")]
    pub user: Option<String>,

    /// Logical workers that share each batch; changes only the last bits of the result
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u16).range(1..=1024))]
    pub workers: u16,

    /// Threads that run the workers; never changes the result [default: one per core]
    #[arg(long, value_parser = value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,

    /// Passes over the ratings
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u16).range(1..))]
    pub epochs: u16,

    /// Ratings in a step
    #[arg(long, default_value = "2048")]
    pub batch: NonZero<usize>,

    /// Numbers in a row: a bias, and the rest are factors
    #[arg(long, default_value_t = 32, value_parser = value_parser!(u16).range(1..=4096))]
    pub dim: u16,

    /// Adagrad's learning rate
    #[arg(long, default_value_t = 0.1, value_parser = not_negative)]
    pub lr: f32,

    /// How strongly each rating pulls its two rows towards zero
    #[arg(long, default_value_t = 0.1, value_parser = not_negative)]
    pub regularisation: f32,

    /// Decides the held-out ratings, their order and the initial rows
    #[arg(long, default_value_t = 1)]
    pub seed: u64,

    /// A folder to save to while training, and to resume from
    #[arg(long, value_name = "DIR")]
    pub checkpoint: Option<PathBuf>,

    /// The least time between two saves
    #[arg(long, value_name = "SECONDS", default_value = "1", requires = "checkpoint", value_parser = seconds)]
    pub checkpoint_every: Duration,

    /// Trains nothing, and recommends from the folder that another process saves to, until that run ends
    #[arg(long, value_name = "DIR", conflicts_with = "checkpoint")]
    pub follow: Option<PathBuf>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("expected a number from 0 up")
}

fn not_negative(text: &str) -> Result<f32, &'static str> {
    let number = text
        .parse()
        .ok()
        .filter(|number| (0.0..=1000.0).contains(number));
    number.ok_or("expected a number from 0 to 1000")
}

/// Counted from 0.
fn columns(text: &str) -> Result<[usize; 3], &'static str> {
    let numbers = text
        .split(',')
        .map(|number| number.trim().parse::<usize>().ok()?.checked_sub(1));
    match numbers.collect::<Option<Vec<_>>>().as_deref() {
        Some(&[a, b, c]) if a != b && b != c && a != c => Ok([a, b, c]),
        _ => Err("expected three different numbers from 1 up, such as 1,2,3"),
    }
}
