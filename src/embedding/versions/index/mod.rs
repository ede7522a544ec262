//! A hash table from ids to links: one writer, any number of readers.
//!
//! It has one segment while it is small. A segment that is full is rebuilt, and a large one is split as it is, so
//! no step rehashes more than a few megabytes for one new id.

mod directory;
mod growth;
mod segment;

pub(super) use directory::{Directory, Entry, Index};
pub(super) use growth::IndexWriter;
