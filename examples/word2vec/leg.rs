//! The loop over rounds, from where a run resumes to where it ends or is stopped.

use std::fmt;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use tensorhold::checkpoint::Saver;

use crate::checkpoint::CheckpointFile;
use crate::ranks::{Ranks, Signal};
use crate::training::{State, Trainer};

/// What training needs in order to save as it goes, and to stop when asked.
pub struct Saving<'a, Caught> {
    pub file: CheckpointFile<'a>,
    pub interval: Duration,
    pub caught: Caught,
}

impl<Caught: Fn() -> Option<Signal>> Saving<'_, Caught> {
    pub fn train(
        &self,
        trainer: &Trainer<'_>,
        first: usize,
        ranks: &mut Ranks,
        bar: &ProgressBar,
    ) -> Result<Leg> {
        let file = &self.file;
        let save = |state| {
            if let Err(error) = file.save(state) {
                let outlook = "training goes on, and the next save will try again";
                tell(bar, format_args!("warning: {error:#}; {outlook}"));
            }
        };
        Saver::scope(self.interval, save, |saver| {
            train(trainer, first, ranks, bar, |state, ranks| {
                let signal = ranks.first_signal((self.caught)())?;
                match signal {
                    _ if !ranks.leads() => {}
                    Some(_) => tell(bar, "saving; a second Ctrl-C quits at once"),
                    None => saver.offer(state),
                }
                Ok(signal)
            })
        })
    }
}

/// The part of a run that one process trains.
#[derive(Default)]
pub struct Leg {
    pub rounds: usize,
    pub stopped_by: Option<Signal>,
    time: Duration,
    combining: Duration,
    bytes_sent: u64,
}

impl Leg {
    pub fn report(&self, words: f64, answers: usize, report: &mut impl Write) -> io::Result<()> {
        let seconds = self.time.as_secs_f64();
        let combining = 100.0 * self.combining.div_duration_f64(self.time);
        writeln!(
            report,
            "rounds: {} ({combining:.0}% of the time spent combining)",
            self.rounds
        )?;
        if self.bytes_sent > 0 {
            let bytes = self.bytes_sent / self.rounds as u64;
            writeln!(report, "bytes sent by rank 0 in a round: {bytes}")?;
        }
        writeln!(report, "queries answered while training: {answers}")?;
        writeln!(report, "training seconds: {seconds:.3}")?;
        writeln!(report, "words per second: {:.0}", words / seconds)
    }
}

/// Runs the rounds from `first` on, until they end or `between_rounds` returns a signal.
pub fn train(
    trainer: &Trainer<'_>,
    first: usize,
    ranks: &mut Ranks,
    bar: &ProgressBar,
    mut between_rounds: impl FnMut(State, &mut Ranks) -> Result<Option<Signal>>,
) -> Result<Leg> {
    bar.set_length(trainer.rounds() as u64);
    bar.set_position(first as u64);
    bar.reset_eta();
    let started = Instant::now();
    let mut leg = Leg::default();
    for round in first..trainer.rounds() {
        let (state, stats) = trainer.run_round(round, ranks)?;
        leg.rounds += 1;
        leg.combining += stats.collapse_time;
        leg.bytes_sent += stats.bytes_sent;
        bar.inc(1);
        if state.rounds_done < trainer.rounds() {
            leg.stopped_by = between_rounds(state, ranks)?;
            if leg.stopped_by.is_some() {
                break;
            }
        }
    }
    leg.time = started.elapsed();
    Ok(leg)
}

/// Writes a line to standard error. Unlike `eprintln!` it survives a closed pipe, as when Ctrl-C
/// has also reached `tee`.
pub fn tell(bar: &ProgressBar, message: impl fmt::Display) {
    let line = format!("{message}\n"); // One write, so that the lines of ranks do not mix.
    let _ = bar.suspend(|| io::stderr().write_all(line.as_bytes()));
}
