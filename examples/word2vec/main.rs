//! A skip-gram trainer whose result does not depend on the number of threads.
//!
//! Start with [`training`], which runs rounds over two shared tables, and [`worker`], which
//! changes their rows. The manual is `docs/word2vec.md`.

#![forbid(unsafe_code)]

mod corpus;
mod kernel;
mod neighbours;
mod output;
mod random;
mod sampler;
mod schedule;
mod settings;
#[cfg(test)]
mod tests;
mod tokeniser;
mod training;
mod vocabulary;
mod worker;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use tensorhold::ndarray::Axis;

use crate::corpus::Corpus;
use crate::settings::Settings;
use crate::training::Trainer;

fn main() -> ExitCode {
    let style = ProgressStyle::with_template("{bar:24} {percent:>3}% {eta:>4}  {wide_msg}")
        .expect("the template is well formed");
    let bar = ProgressBar::no_length().with_style(style);
    match run(&Settings::parse(), &bar, &mut io::stdout()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(settings: &Settings, bar: &ProgressBar, report: &mut impl Write) -> Result<()> {
    if let Some(path) = &settings.output {
        output::check_writable(path, settings.corpus.as_deref())?;
    }
    let corpus = Corpus::load(settings)?;
    if corpus.unreadable > 0 {
        eprintln!(
            "warning: {} characters of the corpus are not text and were read as spaces; \
             if it is in another encoding, convert it to UTF-8",
            corpus.unreadable
        );
    }
    let vocabulary = &corpus.vocabulary;
    let queries = neighbours::choose_queries(settings, vocabulary)?;
    let trainer = Trainer::new(settings, &corpus)?;
    writeln!(report, "corpus words: {}", corpus.words_read)?;
    writeln!(report, "vocabulary: {}", vocabulary.len())?;

    let describe =
        |query| neighbours::describe(trainer.vectors().snapshot().view(), vocabulary, query);
    let (timing, answers) = neighbours::while_answering(
        &queries,
        |query| bar.set_message(describe(query)),
        || train(&trainer, bar),
    );
    bar.finish_and_clear();
    let timing = timing?;

    let tables = trainer.snapshots();
    if let Some(path) = &settings.output {
        let (vectors, _padding) = tables[0].view().split_at(Axis(1), settings.dim);
        output::save(path, settings.binary, vocabulary.words(), vectors)?;
    }

    writeln!(report)?;
    for &query in &queries {
        writeln!(report, "  {}", describe(query))?;
    }
    let seconds = timing.total.as_secs_f64();
    let words = corpus.words_read as f64 * settings.epochs as f64;
    let combining = 100.0 * timing.combining.div_duration_f64(timing.total);
    writeln!(report)?;
    writeln!(
        report,
        "rounds: {} ({combining:.0}% of the time spent combining)",
        trainer.rounds()
    )?;
    writeln!(report, "queries answered while training: {answers}")?;
    writeln!(report, "training seconds: {seconds:.3}")?;
    writeln!(report, "words per second: {:.0}", words / seconds)?;
    writeln!(report, "digest: {:016x}", output::digest(&tables))?;
    Ok(())
}

struct Timing {
    total: Duration,
    combining: Duration,
}

fn train(trainer: &Trainer<'_>, bar: &ProgressBar) -> Result<Timing> {
    bar.set_length(trainer.rounds() as u64);
    let started = Instant::now();
    let mut combining = Duration::ZERO;
    for round in 0..trainer.rounds() {
        combining += trainer.run_round(round)?.collapse_time;
        bar.inc(1);
    }
    Ok(Timing {
        total: started.elapsed(),
        combining,
    })
}
