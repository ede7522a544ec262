//! Keeps a follower's tables in immutable local files, which all processes on a host map.
//!
//! | Module | Job |
//! |---|---|
//! | `layer` | one file: some rows and their index |
//! | `table` | a table's layers, as a reader searches them |
//! | `catalog` | the list of the layers that make up one save |
//! | `folder` | the cache's folder, its locks, and removing old files |
//! | `build` | writing the layers of a newer save |
//! | `shared` | one follower's use of the cache |
//!
//! # Protocol
//!
//! ```text
//!   id ──▶ part (by shard) ──▶ overlay: the rows changed since the base ──▶ base
//! ```
//!
//! A table is divided by shard into up to 64 *parts*. Each part has up to two files, called
//! *layers*: a *base*, and an *overlay* with whatever has changed since the base was written. A
//! save writes a new overlay for each part that it touches. Once a part's overlays have cost about
//! as much to write as a base, the part gets a new base instead. Parts reach that point at
//! different saves, so small deltas need little disk space beyond the table's own.
//!
//! An overlay that grows to over a sixth of its base forces a new base at once. So a poll that
//! changes more than a sixth of all rows, or rebuilds a damaged cache, needs space for a second
//! copy of the table until the old one is unmapped.
//!
//! **Processes** coordinate through one file lock. The holder reads the catalog, writes the layers
//! that the newest save needs, and replaces the catalog by a rename. It then removes the files that
//! the catalog no longer lists, and maps those that it does. So a process that is killed while
//! building leaves the old catalog, and some unlisted files that the next holder removes. A mapping
//! stays valid after its file has been removed.
//!
//! **Readers** take no part in that protocol. A snapshot owns the layers of one save, and the
//! follower moves to new layers by one swap of its published state. The follower keeps every layer
//! until no snapshot uses it, so no reader ever has to unmap one.

mod build;
mod catalog;
mod folder;
mod layer;
mod shared;
mod table;

pub(super) use shared::Shared;
