//! Digests by which to compare runs and corpora. Checkpoints store them, so they must not change.

use std::fmt;

use tensorhold::ndarray::ArrayView2;

/// A 64-bit FNV-1a hash.
#[derive(Debug)]
pub struct Digest(u64);

impl Digest {
    pub fn of_bytes(bytes: impl Iterator<Item = u8>) -> Self {
        Self(bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
        }))
    }

    /// The digest of the tables' little-endian bytes, row after row.
    pub fn of_tables(tables: [ArrayView2<'_, f32>; 2]) -> Self {
        let values = tables.into_iter().flatten();
        Self::of_bytes(values.flat_map(|value| value.to_le_bytes()))
    }
}

impl From<Digest> for u64 {
    fn from(digest: Digest) -> Self {
        digest.0
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
