//! The lock-free map: a persistent hash trie under one epoch-protected root.
//!
//! From the bottom up:
//!
//! | Module | Job |
//! |---|---|
//! | [`key`] | what a key is, and how it is hashed |
//! | [`init`] | the one-time setup that all maps share |
//! | [`counted`] | reference-counted blocks, whose memory the epoch reclaims |
//! | [`node`] | the three kinds of node behind one tagged pointer |
//! | [`trie`], [`merge`] | the immutable map, and how the next version is built |
//! | [`root`] | the atomic pointer that threads share, and its protocol |
//! | [`splice`] | the fast path for writing one key |
//! | [`part`] | the fast path for reading one key |
//! | [`memo`] | a per-reader cache of look-ups |
//! | [`cell`] | a pointer to a flat list of a few entries, and its protocol |
//!
//! `key`, `trie` and `merge` contain no `unsafe`.

pub(crate) mod cell;
mod counted;
mod init;
mod key;
mod memo;
mod merge;
mod node;
mod part;
mod root;
mod splice;
#[cfg(all(test, not(tensorhold_model)))]
mod tests;
mod trie;

pub(crate) use counted::Counted;
pub(crate) use init::initialize;
pub use key::hash_of;
pub(crate) use key::{MODEL_OR_FUZZING, Name, Query};
pub(crate) use memo::Memo;
pub(crate) use merge::Edits;
pub(crate) use node::Entry;
pub(crate) use part::{Acquired, HasPart};
pub(crate) use root::{Map, MapVersion};
pub(crate) use trie::Trie;
