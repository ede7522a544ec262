//! The training loop. The workers share each batch, so their number does not change what a step learns.

use anyhow::Result;
use indicatif::ProgressBar;
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use crate::model::Model;
use crate::ratings::Rating;
use crate::settings::Settings;

pub fn train(
    model: &Model,
    mut ratings: Vec<Rating>,
    settings: &Settings,
    bar: &ProgressBar,
    mut after_epoch: impl FnMut(u16) -> Result<()>,
) -> Result<()> {
    let pool = ThreadPoolBuilder::new()
        .num_threads(settings.threads.map_or(0, usize::from))
        .build()?;
    let mut random = fastrand::Rng::with_seed(settings.seed);
    bar.set_length(u64::from(settings.epochs) * ratings.len() as u64);
    for epoch in 1..=settings.epochs {
        random.shuffle(&mut ratings);
        pool.install(|| {
            ratings.chunks(settings.batch.get()).try_for_each(|batch| {
                let shares = batch.par_chunks(batch.len().div_ceil(settings.workers.into()));
                shares
                    .enumerate()
                    .try_for_each(|(worker, share)| model.learn(worker, share))?;
                model.store.step()?;
                bar.inc(batch.len() as u64);
                anyhow::Ok(())
            })
        })?;
        after_epoch(epoch)?;
    }
    Ok(())
}
