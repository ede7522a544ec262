//! A recommender on the embedding store: it factorises a file of ratings, and serves recommendations
//! from snapshots while it trains. `docs/train/recommend.md` is its manual.

#![forbid(unsafe_code)]

#[cfg(test)]
#[path = "../../tests/common/channels.rs"]
mod channels;
mod checkpoint;
#[path = "../word2vec/digest.rs"]
#[allow(dead_code)]
mod digest;
mod following;
#[path = "../word2vec/launcher.rs"]
mod launcher;
mod layout;
mod model;
mod ranks;
mod ratings;
mod server;
mod settings;
mod synthetic;
#[cfg(test)]
mod tests;
mod training;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use rayon::ThreadPoolBuilder;
use tensorhold::checkpoint::Interrupt;
use tensorhold::embedding::{EmbeddingStore, Transport};

use crate::checkpoint::{Checkpoint, Identity};
use crate::launcher::Ranks;
use crate::model::Model;
use crate::ranks::Job;
use crate::ratings::Ratings;
use crate::server::Server;
use crate::settings::Settings;

fn main() -> ExitCode {
    let style = ProgressStyle::with_template("{bar:24} {percent:>3}% {eta:>4}  {wide_msg}");
    let bar = ProgressBar::no_length().with_style(style.expect("the template is well formed"));
    let outcome = launch(&Settings::parse(), &bar);
    bar.finish_and_clear();
    let is_unread = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match outcome {
        Ok(Some(signal)) => Interrupt::exit(signal),
        Err(error) if !error.downcast_ref().is_some_and(is_unread) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn launch(settings: &Settings, bar: &ProgressBar) -> Result<Option<i32>> {
    ThreadPoolBuilder::new()
        .num_threads(settings.threads.map_or(0, usize::from))
        .build_global()?;
    let mut ranks = Ranks::join()?;
    let mut report: Box<dyn Write> = Box::new(io::stdout());
    if !ranks.leads() {
        bar.set_draw_target(ProgressDrawTarget::hidden());
        report = Box::new(io::sink());
    }
    let world: Option<&mut dyn Transport> = match &mut ranks {
        Ranks::Alone => None,
        #[cfg(feature = "mpi")]
        Ranks::Launched(world) => Some(world),
    };
    let listen = || Interrupt::listen().map(|interrupt| move || interrupt.caught());
    run(settings, world, bar, &mut report, listen)
}

/// The whole program. Returns the signal that stopped it early, if one did.
fn run<Caught: Fn() -> Option<i32>>(
    settings: &Settings,
    world: Option<&mut dyn Transport>,
    bar: &ProgressBar,
    report: &mut impl Write,
    listen: impl FnOnce() -> io::Result<Caught>,
) -> Result<Option<i32>> {
    let ratings = match &settings.ratings {
        Some(path) => Ratings::read(path, settings.columns)
            .with_context(|| format!("cannot read {}", path.display()))?,
        None => synthetic::ratings(),
    };
    let server = Server::new(&ratings, settings.user.as_deref())?;
    writeln!(report, "{ratings}")?;
    let (training, held_out) = ratings.split(settings.seed)?;
    let identity = Identity::new(settings, &ratings, training::steps(settings, &training));

    if let Some(world) = world {
        ensure!(
            settings.follow.is_none(),
            "a follower is one process; start it without mpirun"
        );
        writeln!(report, "ranks: {}", world.size())?;
        let caught = settings.checkpoint.is_some().then(listen).transpose()?;
        let (identity, server) = (&identity, &server);
        let job = Job {
            world,
            settings,
            identity,
            server,
            bar,
        };
        return job.run(training, &held_out, report, || caught.as_ref()?());
    }
    let (model, snapshot) = if let Some(path) = &settings.follow {
        let follower = following::wait_for_a_save(path, &identity, report)?;
        let model = Model::new(settings, &training, |name| follower.table(name))?;
        let serve = |snapshot: &_| Ok(writeln!(report, "{}", server.recommend(&model, snapshot)?)?);
        let last = following::until_the_end(&follower, &identity, serve)?;
        (model, last)
    } else {
        let open = |path| Checkpoint::open(path, &identity, settings);
        let mut checkpoint = settings.checkpoint.as_deref().map(open).transpose()?;
        let restored = checkpoint
            .as_ref()
            .map(Checkpoint::restore)
            .transpose()?
            .flatten();
        if let Some(store) = &restored {
            writeln!(report, "resuming at step {}", store.snapshot().step())?;
        }
        let store = restored.map_or_else(
            || model::add_tables(EmbeddingStore::new(settings.seed), settings),
            Ok,
        )?;
        let model = Model::new(settings, &training, |name| store.table(name))?;
        let (signal, answers) = server.serve_during(&model, &store, bar, || {
            let train = |after_step: &mut dyn FnMut() -> Option<i32>| {
                training::for_each_batch(settings, training, &store, bar, |batch, ended| {
                    training::step(settings, &store, &model, batch)?;
                    if let Some(epoch) = ended {
                        let error = model.error(&store.snapshot(), &held_out)?;
                        bar.suspend(|| {
                            writeln!(report, "epoch {epoch}: held-out error {error:.4}")
                        })?;
                    }
                    Ok(after_step())
                })
            };
            match &mut checkpoint {
                Some(checkpoint) => checkpoint.save_during(&store, bar, listen()?, train),
                None => train(&mut || None),
            }
        })?;
        bar.finish_and_clear();
        if signal.is_some() {
            // Ctrl-C may also have closed the pipe.
            let _ = writeln!(
                report,
                "stopped and saved at step {}",
                store.snapshot().step()
            );
            return Ok(signal);
        }
        writeln!(report, "served while training: {answers} recommendations")?;
        writeln!(report, "{}", server.recommend(&model, &store.snapshot())?)?;
        (model, store.snapshot())
    };
    writeln!(report, "rmse: {:.4}", model.error(&snapshot, &held_out)?)?;
    writeln!(
        report,
        "digest: {}",
        model::digest(&snapshot, |table| snapshot.export(table))?
    )?;
    Ok(None)
}
