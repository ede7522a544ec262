//! The command line.

use clap::Parser;
use clap::builder::RangedU64ValueParser;

use crate::network::{BATCH, MAX_WIDTH};

/// A pool with less could not take the largest tensor back.
const MIN_POOL_KIB: usize = (BATCH * MAX_WIDTH * size_of::<f32>()).div_ceil(1024);

/// Serves a small network while another thread keeps training it, then checks every answer.
#[derive(Debug, Parser)]
#[command(name = "serve")]
pub struct Settings {
    /// Request threads, up to 256.
    #[arg(long, default_value_t = 4, value_parser = between(1, 256))]
    pub threads: usize,

    /// Requests over all threads, up to 10,000,000.
    #[arg(long, default_value_t = 10_000, value_parser = between(1, 10_000_000))]
    pub requests: usize,

    /// Units in the hidden layer, up to 512.
    #[arg(long, default_value_t = 64, value_parser = between(1, MAX_WIDTH))]
    pub width: usize,

    /// The buffer pool's budget in KiB, from 16 to 1,048,576.
    #[arg(long, default_value_t = 1024, value_parser = between(MIN_POOL_KIB, 1 << 20))]
    pub pool_kib: usize,
}

fn between(least: usize, most: usize) -> RangedU64ValueParser<usize> {
    (least as u64..=most as u64).into()
}
