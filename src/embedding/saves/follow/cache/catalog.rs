//! The catalog, which lists the layers that make up one save. Its file has a checksum on the first
//! line, and then JSON.

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::layer::Shape;
use crate::embedding::versions::SHARDS;

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub(super) struct Catalog {
    /// The id of the save that the cache holds, or `None` if the cache is empty.
    pub(super) save: Option<u64>,
    /// The tables, in the same order as in the save.
    pub(super) tables: Vec<CachedTable>,
}

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub(super) struct CachedTable {
    pub(super) name: String,
    /// The table's width and precision as text, such as `64 of F32`.
    pub(super) format: String,
    pub(super) parts: Vec<CachedPart>,
}

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub(super) struct CachedPart {
    pub(super) base: Option<CachedLayer>,
    pub(super) overlay: Option<CachedLayer>,
    /// The number of ids in this part that have a row.
    pub(super) rows: u32,
    /// The total number of entries in all the overlays that have been written on this base.
    pub(super) spent: u64,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub(super) struct CachedLayer {
    pub(super) shape: Shape,
    pub(super) checksum: u64,
    /// The file's [`stamp`](super::folder::stamp) when it was last known to be undamaged.
    pub(super) stamp: Option<u64>,
}

impl Catalog {
    /// Parses a catalog, or returns `None` if the text is damaged.
    pub(super) fn parse(text: &[u8]) -> Option<Self> {
        let (checksum, json) = text.split_at_checked(17)?;
        let catalog: Self = serde_json::from_slice(json)
            .ok()
            .filter(|_| checksum == signature(json).as_bytes())?;
        let has_whole_shards = |table: &CachedTable| {
            table.parts.len().is_power_of_two() && table.parts.len() <= SHARDS
        };
        catalog
            .tables
            .iter()
            .all(has_whole_shards)
            .then_some(catalog)
    }

    pub(super) fn text(&self) -> Vec<u8> {
        let json = serde_json::to_vec(self).expect("keys are text");
        [signature(&json).as_bytes(), &json].concat()
    }

    pub(super) fn layers(&mut self) -> impl Iterator<Item = &mut CachedLayer> {
        let parts = self.tables.iter_mut().flat_map(|table| &mut table.parts);
        parts.flat_map(|part| part.base.iter_mut().chain(&mut part.overlay))
    }
}

/// The first line of a catalog's file, which is the checksum of its `json`.
fn signature(json: &[u8]) -> String {
    format!("{:016x}\n", XxHash3_64::oneshot(json))
}
