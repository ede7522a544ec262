//! A recommender on the embedding store: it factorises a file of ratings, and serves recommendations
//! from snapshots while it trains. `docs/recommend.md` is its manual.

#![forbid(unsafe_code)]

#[path = "../word2vec/digest.rs"]
#[allow(dead_code)]
mod digest;
mod layout;
mod model;
mod ratings;
mod server;
mod settings;
mod synthetic;
#[cfg(test)]
mod tests;
mod training;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};

use crate::model::Model;
use crate::ratings::Ratings;
use crate::server::Server;
use crate::settings::Settings;

fn main() -> ExitCode {
    let style = ProgressStyle::with_template("{bar:24} {percent:>3}% {eta:>4}  {wide_msg}");
    let bar = ProgressBar::no_length().with_style(style.expect("the template is well formed"));
    let outcome = run(&Settings::parse(), &bar, &mut io::stdout());
    bar.finish_and_clear();
    let is_unread = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match outcome {
        Err(error) if !error.downcast_ref().is_some_and(is_unread) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn run(settings: &Settings, bar: &ProgressBar, report: &mut impl Write) -> Result<()> {
    let ratings = match &settings.ratings {
        Some(path) => Ratings::read(path, settings.columns)
            .with_context(|| format!("cannot read {}", path.display()))?,
        None => synthetic::ratings(),
    };
    let server = Server::new(&ratings, settings.user.as_deref())?;
    writeln!(report, "{ratings}")?;
    let (training, held_out) = ratings.split(settings.seed)?;
    let model = Model::new(settings, &training)?;

    let answers = server.serve_during(&model, bar, || {
        training::train(&model, training, settings, bar, |epoch| {
            let error = model.error(&model.store.snapshot(), &held_out)?;
            Ok(bar.suspend(|| writeln!(report, "epoch {epoch}: held-out error {error:.4}"))?)
        })
    })?;
    bar.finish_and_clear();

    let snapshot = model.store.snapshot();
    writeln!(report, "served while training: {answers} recommendations")?;
    writeln!(report, "{}", server.recommend(&model, &snapshot)?)?;
    writeln!(report, "rmse: {:.4}", model.error(&snapshot, &held_out)?)?;
    writeln!(report, "digest: {}", model::digest(&snapshot)?)?;
    Ok(())
}
