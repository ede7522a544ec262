//! The training loop. The workers share each batch, so their number does not change what a step learns.

use anyhow::Result;
use indicatif::ProgressBar;
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;
use tensorhold::embedding::EmbeddingStore;

use crate::model::Model;
use crate::ratings::Rating;
use crate::settings::Settings;

pub struct Trainer<'a> {
    pub store: &'a EmbeddingStore,
    pub model: &'a Model,
    pub settings: &'a Settings,
    pub bar: &'a ProgressBar,
}

/// The steps of a whole run.
pub fn steps(settings: &Settings, ratings: &[Rating]) -> u64 {
    u64::from(settings.epochs) * ratings.len().div_ceil(settings.batch.get()) as u64
}

impl Trainer<'_> {
    /// Goes on from the store's step, to the end or until `after_step` returns a signal.
    pub fn train(
        &self,
        mut ratings: Vec<Rating>,
        mut after_step: impl FnMut() -> Option<i32>,
        mut after_epoch: impl FnMut(u16) -> Result<()>,
    ) -> Result<Option<i32>> {
        let Self {
            store,
            settings,
            bar,
            ..
        } = *self;
        let pool = ThreadPoolBuilder::new()
            .num_threads(settings.threads.map_or(0, usize::from))
            .build()?;
        let mut random = fastrand::Rng::with_seed(settings.seed);
        let (first, mut steps) = (store.snapshot().step(), 0..);
        bar.set_length(self::steps(settings, &ratings));
        bar.set_position(first);
        bar.reset_eta();
        for epoch in 1..=settings.epochs {
            random.shuffle(&mut ratings);
            let batches = ratings.chunks(settings.batch.get()).zip(&mut steps);
            for (batch, _) in batches.filter(|&(_, step)| step >= first) {
                pool.install(|| self.step(batch))?;
                bar.inc(1);
                if let Some(signal) = after_step() {
                    return Ok(Some(signal));
                }
            }
            if steps.start > first {
                after_epoch(epoch)?;
            }
        }
        Ok(None)
    }

    fn step(&self, batch: &[Rating]) -> Result<()> {
        let shares = batch.par_chunks(batch.len().div_ceil(self.settings.workers.into()));
        let learn = |(worker, share)| self.model.learn(self.store.writer(worker as u64), share);
        shares.enumerate().try_for_each(learn)?;
        self.store.step()?;
        Ok(())
    }
}
