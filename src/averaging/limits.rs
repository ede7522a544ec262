//! What a table refuses to take in.

use pulp::Arch;

use crate::error::{Error, Result};
use crate::rows::kernel::{all_finite, dispatch, norm};
use crate::rows::{Copies, Float};

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) norm: Option<f64>,
    /// For all the memory that copies take.
    pub(crate) copy_memory: usize,
}

/// What a copy takes besides its elements: its share of a slab's index, and of a collapse's lists.
const COPY_OVERHEAD: usize = 128;

/// What a key with committed copies takes besides them: a slab's smallest parts, and a trie's nodes.
const KEY_OVERHEAD: usize = 512;

/// The bytes that one copy counts as. Slabs grow by doubling, and a collapse may hold a second copy
/// of a row.
fn copy_bytes<T>(width: usize) -> usize {
    let elements = width.saturating_mul(2 * size_of::<T>());
    elements.saturating_add(COPY_OVERHEAD)
}

impl Limits {
    pub(crate) const NONE: Self = Self {
        norm: None,
        copy_memory: usize::MAX,
    };

    /// The most copies that fit in one of `shares` parts of the limit.
    pub(crate) fn most_copies<T>(&self, width: usize, shares: usize) -> usize {
        self.copy_memory / shares / copy_bytes::<T>(width)
    }

    /// Whether the memory of `copies` would fit in one of `shares` parts of the limit.
    pub(crate) fn memory_fits<T: Float>(&self, copies: &Copies<T>, shares: usize) -> bool {
        copies.len() <= self.most_copies::<T>(copies.width(), shares)
    }

    /// Checks that so many `copies`, by `key` and by `other_keys` more, fit in one of `shares` parts
    /// of the limit.
    pub(crate) fn check_count<T>(
        &self,
        key: u64,
        other_keys: usize,
        copies: usize,
        width: usize,
        shares: usize,
    ) -> Result<()> {
        let needed = copies.saturating_mul(copy_bytes::<T>(width));
        let needed = needed.saturating_add(other_keys * KEY_OVERHEAD);
        let limit = self.copy_memory / shares;
        if needed > limit {
            return Err(Error::CopyLimit {
                key,
                table: None,
                needed,
                limit,
            });
        }
        Ok(())
    }

    /// Checks the `values` meant for `row`. `key` is the writer whose copy they are, if any.
    #[inline(always)]
    pub(crate) fn check_row<T: Float>(
        &self,
        row: usize,
        key: Option<u64>,
        values: &[T],
    ) -> Result<()> {
        let table = None;
        let Some(limit) = self.norm else {
            return all_finite(values)
                .then_some(())
                .ok_or(Error::NotFinite { row, key, table });
        };
        // A finite norm vouches for every element, which saves a pass over a good row.
        match norm(values) {
            norm if !norm.is_finite() && !all_finite(values) => {
                Err(Error::NotFinite { row, key, table })
            }
            norm if norm > limit => Err(Error::NormLimit {
                row,
                key,
                table,
                norm,
                limit,
            }),
            _ => Ok(()),
        }
    }

    /// Checks a writer's copies, and reports the lowest bad row.
    pub(crate) fn check_copies<T: Float>(&self, key: u64, copies: &Copies<T>) -> Result<()> {
        dispatch(
            Arch::new(),
            #[inline(always)]
            || {
                if self.norm.is_none() && all_finite(copies.elements()) {
                    return Ok(());
                }
                let mut lowest = (usize::MAX, Ok(()));
                for (row, copy) in copies.iter() {
                    if row < lowest.0
                        && let Err(error) = self.check_row(row, Some(key), copy)
                    {
                        lowest = (row, Err(error));
                    }
                }
                lowest.1
            },
        )
    }
}
