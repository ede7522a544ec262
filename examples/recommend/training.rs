//! The training loop. The workers share each batch, so their number does not change what a step learns.

use anyhow::Result;
use indicatif::ProgressBar;
use rayon::prelude::*;
use tensorhold::embedding::EmbeddingStore;

use crate::model::Model;
use crate::ratings::Rating;
use crate::settings::Settings;

/// The steps of a whole run.
pub fn steps(settings: &Settings, ratings: &[Rating]) -> u64 {
    u64::from(settings.epochs) * ratings.len().div_ceil(settings.batch.get()) as u64
}

/// Goes on from the store's step, to the end or until `step` returns a signal. It gives `step` each batch, and
/// the epoch that ends with it if one does.
pub fn for_each_batch(
    settings: &Settings,
    mut ratings: Vec<Rating>,
    store: &EmbeddingStore,
    bar: &ProgressBar,
    mut step: impl FnMut(&[Rating], Option<u16>) -> Result<Option<i32>>,
) -> Result<Option<i32>> {
    let mut random = fastrand::Rng::with_seed(settings.seed);
    let (first, mut numbers) = (store.snapshot().step(), 0..);
    bar.set_length(steps(settings, &ratings));
    bar.set_position(first);
    bar.reset_eta();
    for epoch in 1..=settings.epochs {
        random.shuffle(&mut ratings);
        let batches = ratings.chunks(settings.batch.get()).zip(&mut numbers);
        let mut batches = batches.filter(|&(_, number)| number >= first).peekable();
        while let Some((batch, _)) = batches.next() {
            if let Some(signal) = step(batch, batches.peek().is_none().then_some(epoch))? {
                return Ok(Some(signal));
            }
            bar.inc(1);
        }
    }
    Ok(None)
}

/// Each worker's key, and its ratings.
pub fn shares<'a>(
    settings: &Settings,
    batch: &'a [Rating],
) -> impl Iterator<Item = (u64, &'a [Rating])> + use<'a> {
    (0..).zip(batch.chunks(batch.len().div_ceil(settings.workers.into())))
}

/// A step in one process.
pub fn step(
    settings: &Settings,
    store: &EmbeddingStore,
    model: &Model,
    batch: &[Rating],
) -> Result<()> {
    let shares = Vec::from_iter(shares(settings, batch));
    shares
        .into_par_iter()
        .try_for_each(|(key, share)| model.learn(store.writer(key), share))?;
    store.step()?;
    Ok(())
}
