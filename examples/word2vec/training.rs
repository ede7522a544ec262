//! The two tables and the rounds that train them.
//!
//! A round is a function of the settings, the corpus, its number and the tables before it. No
//! other state passes from one round to the next.

use std::num::NonZero;
use std::thread;

use anyhow::{Context, Result, ensure};
use tensorhold::ndarray::{Array2, Axis};
use tensorhold::{AveragingProxy, Error, Round, RoundStats, TableSnapshot};

use crate::corpus::Corpus;
use crate::kernel::padded_width;
use crate::random::Random;
use crate::sampler::{NegativeSampler, Subsampler};
use crate::schedule::Schedule;
use crate::settings::{Sampling, Settings};
use crate::worker::Worker;

/// Healthy vectors have norms of 10 or so. One past this is on its way to infinity.
const DIVERGED_NORM: f64 = 1e4;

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
    pub fn new(settings: &'a Settings, corpus: &'a Corpus) -> Result<Self> {
        let counts = corpus.vocabulary.counts();
        let schedule = Schedule::new(settings, corpus.len());
        let needed = most_gibibytes(settings, counts.len(), schedule.share_len());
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
        let table = |rows| {
            AveragingProxy::new(rows)
                .with_rule(settings.rule.combine())
                .with_norm_limit(DIVERGED_NORM)
        };
        let cores = || thread::available_parallelism().map_or(1, NonZero::get);
        let threads = settings.threads.unwrap_or_else(cores);
        Ok(Self {
            settings,
            corpus,
            schedule,
            negatives: NegativeSampler::new(counts, settings.strata.min(settings.workers)),
            subsampler: Subsampler::new(counts, settings.sample),
            round: Round::new(settings.workers)?.with_threads(threads)?,
            input: table(vectors)?,
            output: table(Array2::zeros(shape))?,
        })
    }

    pub fn rounds(&self) -> usize {
        self.schedule.rounds()
    }

    /// The table of word vectors. Any thread may take snapshots of it at any time.
    pub fn vectors(&self) -> &AveragingProxy<f32> {
        &self.input
    }

    /// Both tables. They match only while no round is running.
    pub fn snapshots(&self) -> [TableSnapshot<f32>; 2] {
        [self.input.snapshot(), self.output.snapshot()]
    }

    pub fn run_round(&self, number: usize) -> Result<RoundStats> {
        let outcome = self
            .round
            .run([&self.input, &self.output], |index, writers| {
                let worker = Worker {
                    settings: self.settings,
                    negatives: self.negatives.stratum(number, index),
                    subsampler: &self.subsampler,
                    random: Random::for_worker(self.settings.seed, number, index),
                    rate: self.schedule.rate(number),
                };
                worker.train(
                    self.corpus.lines(self.schedule.share(number, index)),
                    writers,
                )
            });
        let place = || format!("round {} of {}", number + 1, self.rounds());
        match outcome {
            Ok(outcome) => Ok(outcome.stats),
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

fn is_divergence(error: &Error) -> bool {
    matches!(error, Error::NotFinite { .. } | Error::NormLimit { .. })
}

/// An upper bound on two versions of each table plus the copies that one round can make.
fn most_gibibytes(settings: &Settings, words: usize, share_len: usize) -> f64 {
    let draws_per_word = match settings.sampling {
        Sampling::Shared => settings.negative,
        Sampling::PerPair => settings.negative * 2 * settings.window,
    };
    let copies = words.min(share_len) + words.min(share_len.saturating_mul(1 + draws_per_word));
    let rows = 4.0 * words as f64 + settings.workers as f64 * copies as f64;
    rows * (padded_width(settings.dim) * size_of::<f32>()) as f64 / f64::from(1 << 30)
}
