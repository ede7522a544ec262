//! Serves a small network while another thread keeps training it.
//!
//! Start with [`model`], which turns a snapshot into shared variables, and [`graph`], which runs one
//! request over them. The manual is `docs/serve/serve-example.md`.

#![forbid(unsafe_code)]

mod check;
mod graph;
mod model;
mod network;
mod server;
mod settings;
#[cfg(test)]
mod tests;
mod trainer;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use peak_alloc::PeakAlloc;

use crate::settings::Settings;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

fn main() -> ExitCode {
    match run(&Settings::parse(), &mut io::stdout()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(settings: &Settings, out: &mut impl Write) -> Result<()> {
    let served = server::serve(settings)?;
    check::recycling(served.recycled, served.pool)?;
    let versions = check::answers(settings.width, &served.answers)?;

    let (requests, pool) = (served.answers.len(), served.pool);
    let rate = requests as f64 / served.elapsed.as_secs_f64();
    let (first, last) = served.losses;
    writeln!(out, "versions published: {}", served.published)?;
    writeln!(out, "loss: {first:.4} to {last:.4}")?;
    writeln!(out, "answers checked: {requests}, from {versions} versions")?;
    writeln!(out, "tensors recycled: {}, once each", served.recycled)?;
    writeln!(out, "requests per second: {rate:.0}")?;
    writeln!(out, "peak bytes: {}", served.peak_bytes)?;
    let takes = pool.hits + pool.misses;
    writeln!(out, "pool hits: {} of {takes}", pool.hits)?;
    Ok(())
}
