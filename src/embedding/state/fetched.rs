//! Copies of rows that were fetched from other ranks. A lookup reads them alongside this rank's own
//! rows.

use foldhash::HashMap;

use crate::error::{Error, Result};
use crate::rows::room;

const WHAT: &str = "the rows that are fetched from other ranks";

/// The fetched weights of one table. They are kept in their stored form, so that pooling gives the
/// same bits here as on the rank that owns them.
pub(crate) struct Fetched {
    /// For each id that was asked for, its position among the rows, or `NO_ROW`.
    positions: HashMap<u64, u32>,
    /// The rows, one after another.
    words: Vec<u32>,
    /// The number of words in one row.
    width: usize,
}

const NO_ROW: u32 = u32::MAX;

impl Fetched {
    /// An empty set with room for `ids` rows of `width` words, so that [`answer`](Self::answer)
    /// allocates nothing.
    pub(crate) fn new(ids: usize, width: usize) -> Result<Self> {
        let (mut positions, mut words) = (HashMap::default(), Vec::new());
        positions
            .try_reserve(ids)
            .map_err(|_| Error::out_of_memory(WHAT))?;
        room::reserve(&mut words, ids.saturating_mul(width), WHAT)?;
        Ok(Self {
            positions,
            words,
            width,
        })
    }

    /// Adds one rank's answer: a byte for each of `ids` that is 1 if the id has a row, and the
    /// bytes of those rows. Returns `None` if the three lengths do not agree.
    pub(crate) fn answer(&mut self, ids: &[u64], has_rows: &[u8], weights: &[u8]) -> Option<()> {
        let (start, mut next) = (self.words.len(), (self.words.len() / self.width) as u32);
        for (&id, &has_row) in ids.iter().zip(has_rows) {
            self.positions
                .insert(id, if has_row == 1 { next } else { NO_ROW });
            next += u32::from(has_row == 1);
        }
        self.words.resize(next as usize * self.width, 0);
        let rows: &mut [u8] = bytemuck::cast_slice_mut(&mut self.words[start..]);
        (rows.len() == weights.len() && ids.len() == has_rows.len())
            .then(|| rows.copy_from_slice(weights))
    }

    /// Returns `None` if `id` was not asked for, `Some(None)` if it has no row, and otherwise its
    /// weights.
    #[inline]
    pub(crate) fn get(&self, id: u64) -> Option<Option<&[u32]>> {
        let position = *self.positions.get(&id)?;
        Some(
            (position != NO_ROW)
                .then(|| &self.words[position as usize * self.width..][..self.width]),
        )
    }
}
