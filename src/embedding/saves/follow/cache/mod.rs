//! A follower's tables as local files that never change, which all processes on a host map.
//!
//! | Module | Job |
//! |---|---|
//! | `layer` | one file: some rows and their index |
//! | `table` | a table's layers, as a reader searches them |
//! | `catalog` | the list of the layers that make up one save |
//! | `folder` | the cache's folder, its locks, and removing old files |
//! | `build` | writing the layers of a newer save |
//! | `shared` | one follower's use of all that |
//!
//! # Protocol
//!
//! ```text
//!   id ──▶ part (by shard) ──▶ overlay: the rows changed since the base ──▶ base
//! ```
//!
//! A table has up to 64 *parts*. Each has a *base*, and an *overlay* with whatever has changed since. A save gives the parts that
//! it touches new overlays. Once a part's overlays have cost as much as a base, it gets a new base instead. Parts reach that point
//! at different saves, so small deltas need little room beyond the table's. But an overlay of over a sixth of its base forces a new base.
//! So a poll that changes that share of all rows, or rebuilds a damaged cache, needs room for a second copy until the old one is unmapped.
//!
//! Between **processes** there is one lock. Whoever holds it reads the catalog, writes the layers that the newest save lacks,
//! replaces the catalog by a rename, removes the files that it no longer lists, and maps those that it does. So a builder that is killed leaves
//! the old catalog, and files that the next one removes. A mapping outlives the removal of its file.
//!
//! **Readers** take no part in that. A snapshot owns the layers of one save, and the follower moves to new ones by one swap of
//! its published state. The follower keeps every layer until no snapshot has it, so no reader has to unmap one.

mod build;
mod catalog;
mod folder;
mod layer;
mod shared;
mod table;

pub(super) use shared::Shared;
