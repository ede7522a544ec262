//! A skip-gram trainer whose result does not depend on the number of threads.
//!
//! Start with [`training`], which runs rounds over two shared tables, and [`worker`], which
//! changes their rows. The manual is `docs/concurrent-types/word2vec.md`.

#![forbid(unsafe_code)]

mod checkpoint;
mod corpus;
mod digest;
mod format;
mod kernel;
mod launcher;
mod leg;
mod neighbours;
mod output;
mod random;
mod ranks;
mod replace;
mod sampler;
mod schedule;
mod settings;
mod shape;
#[cfg(test)]
mod tests;
mod tokeniser;
mod training;
mod vocabulary;
mod worker;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use tensorhold::checkpoint::Interrupt;
use tensorhold::ndarray::Axis;

use crate::checkpoint::CheckpointFile;
use crate::corpus::Corpus;
use crate::leg::{Saving, tell, train};
use crate::ranks::{Ranks, Signal};
use crate::settings::Settings;
use crate::tokeniser::Spelling;
use crate::training::Trainer;

fn main() -> ExitCode {
    let style = ProgressStyle::with_template("{bar:24} {percent:>3}% {eta:>4}  {wide_msg}")
        .expect("the template is well formed");
    let bar = ProgressBar::no_length().with_style(style);
    let settings = Settings::parse();
    let complain = |error| tell(&bar, format_args!("error: {error:#}"));
    // An error is printed before the other ranks hear of it, since the first to exit ends them all.
    let ended = Ranks::join().map_err(complain).and_then(|mut ranks| {
        let mut report: Box<dyn Write> = match ranks.leads() {
            true => Box::new(io::stdout()),
            false => Box::new(io::sink()),
        };
        let listen = || Interrupt::listen().map(|interrupt| move || interrupt.caught());
        run(&settings, &mut ranks, &bar, &mut report, listen).map_err(complain)
    });
    match ended {
        Ok(None) => ExitCode::SUCCESS,
        Ok(Some(signal)) => Interrupt::exit(signal),
        Err(()) => ExitCode::FAILURE,
    }
}

/// The whole program. Returns the signal that stopped it early, if one did.
fn run<Caught: Fn() -> Option<Signal>>(
    settings: &Settings,
    ranks: &mut Ranks,
    bar: &ProgressBar,
    report: &mut impl Write,
    listen: impl FnOnce() -> io::Result<Caught>,
) -> Result<Option<Signal>> {
    let leads = ranks.leads();
    let warn = |warning: Option<&str>| {
        if let Some(warning) = warning.filter(|_| leads) {
            tell(bar, format_args!("warning: {warning}"));
        }
    };
    if let Some(path) = settings.output.as_ref().filter(|_| leads) {
        output::check_writable(path, settings.corpus.as_deref())?;
        warn(format::note_on_output(path, settings.binary).as_deref());
    }
    let checkpoint_at = |path| CheckpointFile::new(path, settings);
    let mut file = settings
        .checkpoint
        .as_deref()
        .map(checkpoint_at)
        .transpose()?;
    let spelling = file.as_ref().map_or(Spelling::NEWEST, |file| file.spelling);
    let corpus = Corpus::load(settings, spelling)?;
    warn(corpus.advice.as_deref());
    if leads && corpus.unreadable > 0 {
        eprintln!(
            "warning: {} characters of the corpus are not text and were read as spaces; \
             if it is in another encoding, convert it to UTF-8",
            corpus.unreadable
        );
    }
    let vocabulary = &corpus.vocabulary;
    let queries = neighbours::choose_queries(settings, &corpus)?;
    let mut trainer = Trainer::new(settings, &corpus, ranks.size())?;
    let first = match &mut file {
        Some(file) => file.resume(&corpus, &mut trainer)?,
        None => 0,
    };
    let rounds = trainer.rounds();
    ranks.check_same_run(settings, &corpus, first)?;
    let saving = match file.filter(|_| first < rounds) {
        Some(file) => Some(Saving {
            file,
            interval: Duration::from_secs(settings.checkpoint_every),
            caught: listen()?,
        }),
        None => None,
    };
    let save = |rounds_done| match &saving {
        Some(saving) if leads => saving.file.save(trainer.state(rounds_done)),
        _ => Ok(()),
    };
    // Only a real save shows that the folder is writable and the disk has room.
    save(first)?;
    if let Some(path) = &settings.checkpoint {
        warn(format::note_on_checkpoint(path).as_deref());
    }
    writeln!(report, "corpus words: {}", corpus.words_read)?;
    writeln!(report, "vocabulary: {}", vocabulary.len())?;
    if first > 0 {
        writeln!(report, "resumed after round: {first} of {rounds}")?;
    }

    let describe =
        |query| neighbours::describe(trainer.vectors().snapshot().view(), vocabulary, query);
    let (leg, answers) = neighbours::while_answering(
        if leads { &queries } else { &[] },
        |query| bar.set_message(describe(query)),
        || match &saving {
            Some(saving) => saving.train(&trainer, first, ranks, bar),
            None => train(&trainer, first, ranks, bar, |_, _| Ok(None)),
        },
    );
    bar.finish_and_clear();
    let leg = leg?;
    if !leads {
        return Ok(leg.stopped_by);
    }
    let done = first + leg.rounds;
    let saved = save(done);
    if leg.stopped_by.is_some() {
        saved?;
        let advice = "the same command resumes";
        tell(
            bar,
            format_args!("saved after round {done} of {rounds}; {advice}"),
        );
        return Ok(leg.stopped_by);
    }

    // The vectors are worth having even if the last save failed.
    let state = trainer.state(done);
    if let Some(path) = &settings.output {
        let (vectors, _padding) = state.tables[0].view().split_at(Axis(1), settings.dim);
        let written = output::save(path, settings.binary, vocabulary.words(), vectors);
        if let (Err(error), Err(_)) = (&saved, &written) {
            tell(bar, format_args!("error: {error:#}"));
        }
        written?;
    }

    writeln!(report)?;
    for &query in &queries {
        writeln!(report, "  {}", describe(query))?;
    }
    writeln!(report)?;
    if leg.rounds > 0 {
        let share = leg.rounds as f64 / rounds as f64;
        let words = corpus.words_read as f64 * settings.epochs as f64 * share;
        leg.report(words, answers, report)?;
    }
    writeln!(report, "digest: {}", state.digest())?;
    saved.map(|()| None)
}
