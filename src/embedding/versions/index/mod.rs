//! A hash table from ids to links, with one writer and any number of readers.
//!
//! The table uses extendible hashing: a *directory* lists *segments*, each of which is a small
//! open-addressed table. There is one segment at first. A full segment is rebuilt at a larger size,
//! and a large one is split at the same time, so no step rehashes more than a few megabytes for one
//! new id.

mod directory;
mod growth;
mod segment;

pub(super) use directory::{Directory, Entry, Index};
pub(super) use growth::IndexWriter;
