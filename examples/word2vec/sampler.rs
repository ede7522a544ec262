//! The two random choices that follow word frequency: which negatives to draw, and which
//! occurrences of common words to skip.
//!
//! Both use only operations that IEEE 754 rounds exactly, so every platform builds the same tables.

use crate::random::Random;

/// This many of the most frequent words are in every stratum.
const COMMON_WORDS: usize = 4096;

/// Draws words in proportion to `count^0.75`.
///
/// Rare words are dealt into strata, and each worker draws from one stratum in a round, where they
/// are as many times more likely as there are strata. One worker then copies a rare word's row as
/// a negative, where otherwise most would. The strata rotate among the workers, and together they
/// give the whole distribution.
#[derive(Debug)]
pub struct NegativeSampler {
    strata: Vec<Stratum>,
}

impl NegativeSampler {
    /// `counts` must be in descending order.
    pub fn new(counts: &[u64], strata: usize) -> Self {
        let common = counts.len().min(COMMON_WORDS);
        let weight = |word: usize| (counts[word] as f64 * (counts[word] as f64).sqrt()).sqrt();
        let stratum = |first: usize| {
            let rare = (common + first..counts.len()).step_by(strata);
            let rare = rare.map(|word| (word as u32, weight(word) * strata as f64));
            Stratum::new(
                (0..common)
                    .map(|word| (word as u32, weight(word)))
                    .chain(rare),
            )
        };
        Self {
            strata: (0..strata).map(stratum).collect(),
        }
    }

    pub fn stratum(&self, round: usize, worker: usize) -> &Stratum {
        &self.strata[(round + worker) % self.strata.len()]
    }
}

/// Weighted words to draw from in constant time, by the alias method.
#[derive(Debug)]
pub struct Stratum(Vec<Column>);

/// An equal share of the probability, split between two words.
#[derive(Clone, Copy, Debug)]
struct Column {
    word: u32,
    own_share: u32,
    alias: u32,
}

impl Stratum {
    fn new(weighted: impl Iterator<Item = (u32, f64)>) -> Self {
        let whole = |word| Column {
            word,
            own_share: u32::MAX,
            alias: word,
        };
        let (mut columns, mut heights): (Vec<Column>, Vec<f64>) =
            weighted.map(|(word, weight)| (whole(word), weight)).unzip();
        let scale = heights.len() as f64 / heights.iter().sum::<f64>();
        heights.iter_mut().for_each(|height| *height *= scale);

        let (mut short, mut tall): (Vec<usize>, Vec<usize>) =
            (0..columns.len()).partition(|&column| heights[column] < 1.0);
        while let (Some(column), Some(&donor)) = (short.pop(), tall.last()) {
            columns[column].own_share = threshold(heights[column]);
            columns[column].alias = columns[donor].word;
            heights[donor] -= 1.0 - heights[column];
            if heights[donor] < 1.0 {
                short.extend(tall.pop());
            }
        }
        Self(columns)
    }

    #[inline]
    pub fn draw(&self, random: &mut Random) -> usize {
        let (column, coin) = random.below_with_spare(self.0.len());
        let Column {
            word,
            own_share,
            alias,
        } = self.0[column];
        std::hint::select_unpredictable(coin < own_share, word, alias) as usize
    }
}

/// Thins out frequent words, by the formula of the original word2vec program and of gensim.
#[derive(Debug)]
pub struct Subsampler {
    keep_up_to: Vec<u32>,
}

impl Subsampler {
    /// A `sample` of 0 keeps everything.
    pub fn new(counts: &[u64], sample: f64) -> Self {
        let common = sample * counts.iter().sum::<u64>() as f64;
        let chance = |count: u64| {
            let rarity = common / count as f64;
            if sample == 0.0 {
                1.0
            } else {
                rarity.sqrt() + rarity
            }
        };
        let keep_up_to = counts
            .iter()
            .map(|&count| threshold(chance(count)))
            .collect();
        Self { keep_up_to }
    }

    #[inline]
    pub fn keeps(&self, word: usize, random: &mut Random) -> bool {
        random.bits() as u32 <= self.keep_up_to[word]
    }
}

/// A probability on the scale of a `u32`. The cast saturates above 1.
fn threshold(probability: f64) -> u32 {
    (probability * f64::from(u32::MAX)) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    const DRAWS: usize = 100_000;

    #[test]
    fn negatives_follow_the_three_quarter_power() {
        let sampler = NegativeSampler::new(&[625, 256, 81, 16, 1], 8);
        let mut random = Random::for_worker(1, 0, 0);
        let mut seen = [0.0_f64; 5];
        for _ in 0..DRAWS {
            seen[sampler.stratum(0, 0).draw(&mut random)] += 1.0 / DRAWS as f64;
        }
        for (seen, weight) in seen.into_iter().zip([125.0, 64.0, 27.0, 8.0, 1.0]) {
            assert!((seen - weight / 225.0).abs() < 0.005, "{seen} for {weight}");
        }
    }

    #[test]
    fn the_strata_together_give_the_whole_distribution() {
        let counts = vec![1; COMMON_WORDS + 1024];
        let sampler = NegativeSampler::new(&counts, 2);
        let mut random = Random::for_worker(1, 0, 0);
        let mut draws = |round, worker| {
            let mut seen = vec![0; counts.len()];
            for _ in 0..DRAWS {
                seen[sampler.stratum(round, worker).draw(&mut random)] += 1;
            }
            seen
        };
        let (first, other_worker, next_round) = (draws(0, 0), draws(0, 1), draws(1, 0));
        for other in [other_worker, next_round] {
            let rare = COMMON_WORDS..counts.len();
            let rare_draws: usize = rare.clone().map(|word| first[word] + other[word]).sum();
            assert!(
                (39_000..41_000).contains(&rare_draws),
                "a fifth of the draws"
            );
            assert!(
                rare.clone()
                    .all(|word| (first[word] > 0) != (other[word] > 0))
            );
        }
    }

    #[test]
    fn only_frequent_words_are_thinned() {
        let kept = |sample, word| {
            let subsampler = Subsampler::new(&[1000, 10], sample);
            let mut random = Random::for_worker(1, 0, 0);
            (0..DRAWS)
                .filter(|_| subsampler.keeps(word, &mut random))
                .count()
        };
        assert!((10_500..11_600).contains(&kept(0.01, 0)));
        assert_eq!(kept(0.01, 1), DRAWS);
        assert_eq!(kept(0.0, 0), DRAWS);
    }
}
