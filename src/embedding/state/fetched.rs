//! Copies of other ranks' rows, which are read beside a rank's own.

use foldhash::HashMap;

use crate::error::{Error, Result};
use crate::rows::room;

const WHAT: &str = "the rows that are fetched from other ranks";

/// One table's weights, as they are stored, so that they pool to the same bits here as there.
pub(crate) struct Fetched {
    /// For each id that was asked for, its position among the rows, or `NO_ROW`.
    positions: HashMap<u64, u32>,
    words: Vec<u32>,
    /// The words of one row.
    width: usize,
}

const NO_ROW: u32 = u32::MAX;

impl Fetched {
    /// It has room for the answers about so many `ids`, so [`answer`](Self::answer) allocates nothing.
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

    /// Adds a rank's answer: whether each of `ids` has a row, and the bytes of those rows. Nothing if they do not agree.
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

    /// Nothing if `id` was not asked for. Otherwise its weights, if it has a row.
    #[inline]
    pub(crate) fn get(&self, id: u64) -> Option<Option<&[u32]>> {
        let position = *self.positions.get(&id)?;
        Some(
            (position != NO_ROW)
                .then(|| &self.words[position as usize * self.width..][..self.width]),
        )
    }
}
