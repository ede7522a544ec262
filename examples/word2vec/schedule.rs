//! Which words each worker reads in each round, and at what learning rate.

use std::ops::Range;

use crate::settings::Settings;

/// Long rounds are faster, since a row is copied and combined once however often it is used.
/// Past this length, the vectors get worse and vary more from seed to seed.
const LONGEST_SHARE: usize = 20_000;
const SHORTEST_SHARE: usize = 500;
/// Workers learn from each other only between rounds, so a small corpus gets shorter ones.
const ROUNDS_WANTED_PER_EPOCH: usize = 16;

/// Cuts the corpus into one stretch per worker, and each stretch into one share per round.
#[derive(Debug)]
pub struct Schedule {
    tokens: usize,
    workers: usize,
    rounds_per_epoch: usize,
    epochs: usize,
    first_rate: f32,
}

impl Schedule {
    pub fn new(settings: &Settings, tokens: usize) -> Self {
        let stretch = tokens.div_ceil(settings.workers);
        let fitting = stretch
            .div_ceil(ROUNDS_WANTED_PER_EPOCH)
            .clamp(SHORTEST_SHARE, LONGEST_SHARE);
        Self {
            tokens,
            workers: settings.workers,
            rounds_per_epoch: stretch.div_ceil(settings.round_words.unwrap_or(fitting)),
            epochs: settings.epochs,
            first_rate: settings.lr,
        }
    }

    pub fn rounds(&self) -> usize {
        self.epochs * self.rounds_per_epoch
    }

    /// The most tokens in any share.
    pub fn share_len(&self) -> usize {
        self.tokens.div_ceil(self.workers * self.rounds_per_epoch)
    }

    /// The tokens that `worker` reads in `round`.
    pub fn share(&self, round: usize, worker: usize) -> Range<usize> {
        let share = worker * self.rounds_per_epoch + round % self.rounds_per_epoch;
        let start = |share: usize| (share * self.share_len()).min(self.tokens);
        start(share)..start(share + 1)
    }

    pub fn rate(&self, round: usize) -> f32 {
        self.first_rate * (1.0 - round as f64 / self.rounds() as f64) as f32
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::settings;

    #[test]
    fn an_epoch_reads_every_token_once() {
        for tokens in [3, 700, 4001, 100_003] {
            let schedule = Schedule::new(&settings("--workers 7 --epochs 2"), tokens);
            let mut reads = vec![0; tokens];
            for round in 0..schedule.rounds() {
                for token in (0..7).flat_map(|worker| schedule.share(round, worker)) {
                    reads[token] += 1;
                }
            }
            assert!(reads.iter().all(|&reads| reads == 2), "{tokens} tokens");
        }
    }
}
