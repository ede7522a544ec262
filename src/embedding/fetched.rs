//! Copies of other ranks' rows, which are read beside a rank's own.

use std::collections::TryReserveError;

use foldhash::HashMap;

use super::row::Format;

/// One table's, as they are stored, so that they pool to the same bits here as there.
pub(super) struct Fetched {
    /// Each id that was asked for, numbered in that order.
    numbers: HashMap<u64, usize>,
    /// By number, where the id's row starts in `words`, if it has one.
    starts: Vec<Option<usize>>,
    /// Only weights. Each row borrows the words before it for the part of a slot that comes first.
    words: Vec<u32>,
    format: Format,
}

impl Fetched {
    pub(super) fn new(format: &Format) -> Self {
        Self {
            numbers: HashMap::default(),
            starts: Vec::new(),
            words: vec![0; format.weights.start],
            format: format.clone(),
        }
    }

    /// The number of `id`, unless it has been asked for already.
    pub(super) fn ask(&mut self, id: u64) -> Result<Option<usize>, TryReserveError> {
        self.numbers.try_reserve(1)?;
        self.starts.try_reserve(1)?;
        let next = self.starts.len();
        Ok((*self.numbers.entry(id).or_insert(next) == next).then(|| {
            self.starts.push(None);
            next
        }))
    }

    /// Makes room for a row for every id that was asked for, so that [`answer`](Self::answer) allocates nothing.
    pub(super) fn reserve_answers(&mut self) -> Result<(), TryReserveError> {
        self.words
            .try_reserve_exact(self.starts.len().saturating_mul(self.format.weights.len()))
    }

    /// Adds the bytes of the `weights` of the ids with these `numbers`.
    pub(super) fn answer(&mut self, numbers: impl Iterator<Item = usize>, weights: &[u8]) {
        let (end, range) = (self.words.len(), &self.format.weights);
        self.words.resize(end + weights.len() / size_of::<u32>(), 0);
        bytemuck::cast_slice_mut(&mut self.words[end..]).copy_from_slice(weights);
        for (number, start) in numbers.zip((end..self.words.len()).step_by(range.len())) {
            self.starts[number] = Some(start - range.start);
        }
    }

    /// Nothing if `id` was not asked for. Otherwise its row, if it has one, up to the end of the weights.
    pub(super) fn get(&self, id: u64) -> Option<Option<&[u32]>> {
        let start = self.starts[*self.numbers.get(&id)?];
        Some(start.map(|start| &self.words[start..][..self.format.weights.end]))
    }
}
