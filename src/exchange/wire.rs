//! What an exchange needs from the network.

pub(crate) type Word = u64;

/// Carries words between ranks. Each method returns when its own data has gone and come.
pub(crate) trait Wire {
    /// This rank, and the number of ranks.
    fn place(&self) -> (usize, usize);

    /// Sends each rank its word, and returns the word from each.
    fn all_to_all(&self, words: &[Word]) -> Vec<Word>;

    /// Sends and receives one message for each rank. Receivers know the lengths.
    fn swap(&self, outgoing: &[&[Word]], incoming: &mut [&mut [Word]]);
}
