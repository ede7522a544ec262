//! The two random choices that follow word frequency: which negatives to draw, and which
//! occurrences of common words to skip.
//!
//! Both use only operations that IEEE 754 rounds exactly, so every platform builds the same tables.

use crate::random::Random;

/// Draws words in proportion to `count^0.75`, in constant time, by the alias method.
#[derive(Debug)]
pub struct NegativeSampler(Vec<Column>);

/// An equal share of the probability, split between the word with this number and another.
#[derive(Clone, Copy, Debug)]
struct Column {
    own_share: u32,
    alias: u32,
}

impl NegativeSampler {
    pub fn new(counts: &[u64]) -> Self {
        let weight = |&count: &u64| (count as f64 * (count as f64).sqrt()).sqrt();
        let mut heights: Vec<f64> = counts.iter().map(weight).collect();
        let scale = heights.len() as f64 / heights.iter().sum::<f64>();
        heights.iter_mut().for_each(|height| *height *= scale);

        let whole = |alias| Column {
            own_share: u32::MAX,
            alias,
        };
        let mut columns: Vec<Column> = (0..counts.len() as u32).map(whole).collect();
        let (mut short, mut tall): (Vec<usize>, Vec<usize>) =
            (0..columns.len()).partition(|&column| heights[column] < 1.0);
        while let (Some(column), Some(&donor)) = (short.pop(), tall.last()) {
            columns[column].own_share = threshold(heights[column]);
            columns[column].alias = donor as u32;
            heights[donor] -= 1.0 - heights[column];
            if heights[donor] < 1.0 {
                short.extend(tall.pop());
            }
        }
        Self(columns)
    }

    #[inline]
    pub fn draw(&self, random: &mut Random) -> usize {
        let (word, coin) = random.below_with_spare(self.0.len());
        let Column { own_share, alias } = self.0[word];
        std::hint::select_unpredictable(coin < own_share, word, alias as usize)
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
        let sampler = NegativeSampler::new(&[625, 256, 81, 16, 1]);
        let mut random = Random::for_worker(1, 0, 0);
        let mut seen = [0.0_f64; 5];
        for _ in 0..DRAWS {
            seen[sampler.draw(&mut random)] += 1.0 / DRAWS as f64;
        }
        for (seen, weight) in seen.into_iter().zip([125.0, 64.0, 27.0, 8.0, 1.0]) {
            assert!((seen - weight / 225.0).abs() < 0.005, "{seen} for {weight}");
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
