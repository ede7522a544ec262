//! A click model with a table for each of 39 features, which reads and trains all of them in one call
//! each way. `docs/train/clicks.md` is its manual.

#![forbid(unsafe_code)]

#[path = "../word2vec/digest.rs"]
#[allow(dead_code)]
mod digest;
mod impressions;
mod metrics;
mod model;
mod settings;
mod synthetic;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use rayon::ThreadPoolBuilder;

use crate::impressions::Impression;
use crate::metrics::Metrics;
use crate::model::Model;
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

/// The whole program.
fn run(settings: &Settings, bar: &ProgressBar, report: &mut (impl Write + Send)) -> Result<()> {
    let mut all = load(settings, bar)?;
    let count = all.len();
    ensure!(
        count >= 5,
        "at least 5 impressions are needed to hold out a fifth, and there are {count}"
    );
    let clicks = all.iter().filter(|each| each.clicked).count();
    writeln!(report, "{count} impressions, {clicks} clicked")?;
    // Logs are in order of time, so the model is judged on what came after all that it has seen.
    let (training, held_out) = all.split_at_mut(count - count / 5);
    let pool = ThreadPoolBuilder::new()
        .num_threads(settings.threads.map_or(0, usize::from))
        .build()?;
    pool.install(|| train(settings, training, held_out, bar, report))
}

fn load(settings: &Settings, bar: &ProgressBar) -> Result<Vec<Impression>> {
    let Some(path) = &settings.data else {
        return Ok(synthetic::impressions(settings.limit.unwrap_or(100_000)));
    };
    let read = || {
        let file = File::open(path)?;
        bar.set_length(file.metadata()?.len());
        bar.set_message("reading");
        impressions::read(bar.wrap_read(file), settings.limit.unwrap_or(usize::MAX))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn train(
    settings: &Settings,
    training: &mut [Impression],
    held_out: &[Impression],
    bar: &ProgressBar,
    report: &mut impl Write,
) -> Result<()> {
    let model = Model::new(settings, training)?;
    let judge = || anyhow::Ok(Metrics::new(&model.predict(held_out)?, held_out));
    // No id has a row yet, so this is the loss of predicting the training set's rate of clicks.
    let mut metrics = judge()?;
    bar.suspend(|| {
        writeln!(
            report,
            "before training: held-out log loss {:.4}",
            metrics.log_loss
        )
    })?;
    bar.reset();
    bar.set_length(u64::from(settings.epochs) * training.len() as u64);
    let mut random = fastrand::Rng::with_seed(settings.seed);
    for epoch in 1..=settings.epochs {
        bar.set_message(format!("epoch {epoch}"));
        random.shuffle(training);
        for batch in training.chunks(settings.batch.get()) {
            model
                .step(batch)
                .context("training failed; if it diverged, lower --lr")?;
            bar.inc(batch.len() as u64);
        }
        metrics = judge()?;
        bar.suspend(|| {
            writeln!(
                report,
                "epoch {epoch}: held-out log loss {:.4}",
                metrics.log_loss
            )
        })?;
    }
    bar.finish_and_clear();
    writeln!(report, "rows: {}", model.rows())?;
    writeln!(report, "log loss: {:.4}", metrics.log_loss)?;
    match metrics.auc {
        Some(auc) => writeln!(report, "auc: {auc:.4}")?,
        None => writeln!(report, "auc: none, since all held-out labels are the same")?,
    }
    Ok(writeln!(report, "digest: {}", model.digest()?)?)
}
