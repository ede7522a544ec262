//! The words that get a vector, most frequent first. A word's position is its row in both tables.

use foldhash::HashMap;

/// Counts words as they are read, numbering them in order of first appearance.
#[derive(Debug, Default)]
pub struct Tally {
    numbers: HashMap<String, u32>,
    counts: Vec<u64>,
}

impl Tally {
    /// Counts one occurrence and returns the word's number.
    pub fn add(&mut self, word: &str) -> u32 {
        let number = self.numbers.get(word).copied().unwrap_or_else(|| {
            let number = self.counts.len() as u32;
            self.numbers.insert(word.to_owned(), number);
            self.counts.push(0);
            number
        });
        self.counts[number as usize] += 1;
        number
    }

    /// Keeps the words seen at least `min_count` times. Also returns the row for each number.
    pub fn into_vocabulary(self, min_count: u64) -> (Vocabulary, Vec<Option<u32>>) {
        let count = |number: u32| self.counts[number as usize];
        let mut kept: Vec<(String, u32)> = self.numbers.into_iter().collect();
        kept.retain(|&(_, number)| count(number) >= min_count);
        kept.sort_unstable_by_key(|&(_, number)| (std::cmp::Reverse(count(number)), number));

        let mut rows = vec![None; self.counts.len()];
        for (row, &(_, number)) in (0..).zip(&kept) {
            rows[number as usize] = Some(row);
        }
        let (words, counts) = kept
            .into_iter()
            .map(|(word, number)| (word, count(number)))
            .unzip();
        (Vocabulary { words, counts }, rows)
    }
}

#[derive(Debug)]
pub struct Vocabulary {
    words: Vec<String>,
    counts: Vec<u64>,
}

impl Vocabulary {
    pub fn len(&self) -> usize {
        self.words.len()
    }

    pub fn words(&self) -> &[String] {
        &self.words
    }

    pub fn counts(&self) -> &[u64] {
        &self.counts
    }

    /// Finds a word by a linear search, which suits a handful of queries.
    pub fn row_of(&self, word: &str) -> Option<usize> {
        self.words.iter().position(|known| known == word)
    }
}
