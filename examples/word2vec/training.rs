//! The two tables and the rounds that train them.
//!
//! A round is a function of the settings, the corpus, its number and the tables before it. No
//! other state passes from one round to the next.

use std::num::NonZero;
use std::thread;

use anyhow::{Context, Result, ensure};
use tensorhold::ndarray::{Array2, ArrayView2, Axis, Slice};
use tensorhold::{AveragingProxy, Error, Round, RoundStats, TableSnapshot};

use crate::corpus::Corpus;
use crate::digest::Digest;
use crate::kernel::padded_width;
use crate::random::Random;
use crate::ranks::Ranks;
use crate::sampler::{NegativeSampler, Subsampler};
use crate::schedule::Schedule;
use crate::settings::{Sampling, Settings};
use crate::worker::Worker;

/// Healthy vectors have norms of 10 or so. One past this is on its way to infinity.
const DIVERGED_NORM: f64 = 1e4;

/// All that passes from one round to the next.
pub struct State {
    pub rounds_done: usize,
    /// The input table and the output table.
    pub tables: [TableSnapshot<f32>; 2],
}

impl State {
    pub fn digest(&self) -> Digest {
        Digest::of_tables(self.tables.each_ref().map(TableSnapshot::view))
    }
}

pub struct Trainer<'a> {
    settings: &'a Settings,
    corpus: &'a Corpus,
    schedule: Schedule,
    negatives: NegativeSampler,
    subsampler: Subsampler,
    round: Round,
    /// The word vectors.
    input: AveragingProxy<f32>,
    /// The weights that score a word as the centre of a window.
    output: AveragingProxy<f32>,
}

impl<'a> Trainer<'a> {
    pub fn new(settings: &'a Settings, corpus: &'a Corpus, ranks: usize) -> Result<Self> {
        let counts = corpus.vocabulary.counts();
        let schedule = Schedule::new(settings, corpus.len());
        let needed = most_gibibytes(settings, counts.len(), schedule.share_len(), ranks);
        ensure!(
            needed <= settings.max_memory,
            "training {} words could take {needed:.3} GiB, and --max-memory is {}; raise it or \
             --min-count, or lower --dim, --workers or --round-words",
            counts.len(),
            settings.max_memory
        );

        let shape = (counts.len(), padded_width(settings.dim));
        let mut random = Random::for_initial_vectors(settings.seed);
        let mut vectors = Array2::zeros(shape);
        for value in vectors.slice_axis_mut(Axis(1), (..settings.dim).into()) {
            *value = random.signed_unit() / settings.dim as f32;
        }
        let cores = || thread::available_parallelism().map_or(1, NonZero::get);
        let threads = settings.threads.unwrap_or_else(cores);
        Ok(Self {
            settings,
            corpus,
            schedule,
            negatives: NegativeSampler::new(counts),
            subsampler: Subsampler::new(counts, settings.sample),
            round: Round::new(settings.workers)?.with_threads(threads)?,
            input: table(settings, vectors)?,
            output: table(settings, Array2::zeros(shape))?,
        })
    }

    /// Replaces both tables with saved ones, whose rows may be padded to any width.
    pub fn restore(&mut self, saved: [ArrayView2<'_, f32>; 2]) -> Result<()> {
        let (words, dim) = (self.input.nrows(), self.settings.dim);
        for (proxy, saved) in [&mut self.input, &mut self.output].into_iter().zip(saved) {
            ensure!(
                saved.nrows() == words && saved.ncols() >= dim,
                "expected {words} vectors of {dim} numbers, found a table of shape {:?}",
                saved.shape()
            );
            let mut rows = Array2::zeros((words, padded_width(dim)));
            let numbers = Slice::from(..dim);
            rows.slice_axis_mut(Axis(1), numbers)
                .assign(&saved.slice_axis(Axis(1), numbers));
            *proxy = table(self.settings, rows)?;
        }
        Ok(())
    }

    pub fn rounds(&self) -> usize {
        self.schedule.rounds()
    }

    /// The table of word vectors. Any thread may take snapshots of it at any time.
    pub fn vectors(&self) -> &AveragingProxy<f32> {
        &self.input
    }

    /// The state after `rounds_done` rounds. Its tables match only while no round is running.
    pub fn state(&self, rounds_done: usize) -> State {
        State {
            rounds_done,
            tables: [self.input.snapshot(), self.output.snapshot()],
        }
    }

    pub fn run_round(&self, number: usize, ranks: &mut Ranks) -> Result<(State, RoundStats)> {
        let outcome = ranks.run(
            &self.round,
            [&self.input, &self.output],
            |index, writers| {
                let worker = Worker {
                    settings: self.settings,
                    negatives: &self.negatives,
                    subsampler: &self.subsampler,
                    random: Random::for_worker(self.settings.seed, number, index),
                    rate: self.schedule.rate(number),
                };
                let lines = self.corpus.lines(self.schedule.share(number, index));
                worker.train(lines, writers)
            },
        );
        let place = || format!("round {} of {}", number + 1, self.rounds());
        match outcome {
            Ok(outcome) => {
                let state = State {
                    rounds_done: number + 1,
                    tables: outcome.snapshots,
                };
                Ok((state, outcome.stats))
            }
            Err(error) if is_divergence(&error) => Err(error).with_context(|| {
                format!(
                    "training diverged in {}; lower --lr, or use --rule adasum",
                    place()
                )
            }),
            Err(error) => Err(error).with_context(|| format!("{} failed", place())),
        }
    }
}

fn table(settings: &Settings, rows: Array2<f32>) -> tensorhold::Result<AveragingProxy<f32>> {
    AveragingProxy::new(rows)
        .with_rule(settings.rule.combine())
        .with_norm_limit(DIVERGED_NORM)
}

fn is_divergence(error: &Error) -> bool {
    matches!(error, Error::NotFinite { .. } | Error::NormLimit { .. })
}

/// An upper bound on the versions of each table plus the copies that one round makes on a rank.
fn most_gibibytes(settings: &Settings, words: usize, share_len: usize, ranks: usize) -> f64 {
    let draws_per_word = match settings.sampling {
        Sampling::Shared => settings.negative,
        Sampling::PerPair => settings.negative * 2 * settings.window,
    };
    let copies = words.min(share_len) + words.min(share_len.saturating_mul(1 + draws_per_word));
    // A round reads one version and writes another. A save may be holding a third.
    let versions = if settings.checkpoint.is_some() {
        3.0
    } else {
        2.0
    };
    let (table, copies) = (
        words as f64,
        settings.workers.div_ceil(ranks) as f64 * copies as f64,
    );
    // Between ranks, the copies are also in a message out and a message in, and so are new rows.
    let messages = if ranks > 1 {
        2.0 * copies + 2.0 * table
    } else {
        0.0
    };
    let rows = 2.0 * versions * table + copies + messages;
    rows * (padded_width(settings.dim) * size_of::<f32>()) as f64 / f64::from(1 << 30)
}
