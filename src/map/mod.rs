//! The lock-free map: a persistent hash trie under one epoch-protected root.
//!
//! From the bottom up:
//!
//! | Module | Job |
//! |---|---|
//! | [`key`] | what a key is, and how it is hashed |
//! | [`counted`] | counted memory that outlives its contents by an epoch |
//! | [`node`] | the three kinds of node behind one tagged pointer |
//! | [`trie`], [`merge`] | the immutable map, and how the next version is built |
//! | [`root`] | the atomic pointer that threads share, and its protocol |
//!
//! Only `counted`, `node` and `root` contain `unsafe`.

mod counted;
mod key;
mod merge;
mod node;
mod root;
#[cfg(all(test, not(loom)))]
mod tests;
mod trie;

pub(crate) use key::{EXPLORING, Name, Query, hash_of};
pub(crate) use merge::Edits;
pub(crate) use node::Entry;
pub(crate) use root::{Map, Version};
pub(crate) use trie::Trie;
