//! A map from ids to rows of words that keeps old versions for its readers. All of the store's
//! `unsafe` code is here, behind a safe interface.
//!
//! | Module | Job |
//! |---|---|
//! | `timeline` | which steps can still be read |
//! | `slots` | a version's header and words, and the numbering of slots |
//! | `chunk` | the memory under the slots |
//! | `hash` | an id's shard, and its place in an index |
//! | `index` | from an id to its newest version |
//! | `read` | the readers' side |
//! | `shard` | the writer's side: a shard's chains of versions, and changes to them |
//! | `reclaim` | which replaced versions are kept, and which are reused |
//! | `recency` | the order of eviction |
//! | `edit` | one step's access to a shard |
//! | `load` | filling a map that has no reader yet |
//!
//! # Protocol
//!
//! ```text
//!   index entry ──▶ version made by step 9 ──▶ made by step 7 ──▶ made by step 2
//!                   (not published yet)        (leases on 7, 8)   (leases on 2 to 6)
//! ```
//!
//! Each id has a chain of versions, newest first. A removal is a version too, a *tombstone*. A reader
//! has a [`Lease`] on a published step, and sees the first version that is not newer than that.
//!
//! A **step** has one writer for each shard. It takes a free slot, writes its header, and points the
//! index at it. No lease is on that step yet, so readers walk past the version and never look at its
//! words. Handing out the step's lease publishes all its versions, in all maps, at once. If the step
//! fails, the next attempt first points the index back.
//!
//! A replaced version's slot is **reused** once no lease is left on any step that sees it. The
//! [`Timeline`] learns that from a reference count, which also orders those readers' loads before
//! the reuse. So a version that a reader sees is stable, and its words are plain memory.
//!
//! The versions that a **reader** walks past have no such protection, and may be reused under it.
//! Two facts make the walk safe:
//!
//! 1. *A reused slot is newer than the lease.* The reader took its lease before it loaded any link,
//!    so every link that it follows was in a chain after that step was published. Whatever reuses
//!    the slot is a later step. A header whose step is not newer than the lease is therefore the one
//!    that was linked, and needs no other check. Nearly every read ends here, on its first header.
//! 2. *A newer header says whose it is.* The reader takes the id and the link to the previous version
//!    under the header's sequence lock. If they are torn, or the id is another, the slot has left
//!    the chain, and the reader starts again from the current index. If the id is the same, the link
//!    is one that this id's chain had after the lease was taken, and that is all that (1) needs.
//!
//! A writer that stalls inside a sequence lock holds up nobody: it only writes slots that are in no
//! chain, so the reader's next walk does not meet that one. The counter is not the step's number,
//! because a failed step's number recurs.
//!
//! A link is kept right only while a lease could follow it. Once every lease is at least as new as a
//! version, its link to the previous one may dangle, which saves a store for nearly every update.
//!
//! An **index** that is full is rebuilt aside, and published before any further change. A reader may
//! go on with the old one: its links were all current at some time after the lease was taken.

mod chunk;
mod edit;
mod hash;
mod index;
#[cfg(feature = "checkpoint")]
mod load;
mod read;
mod recency;
mod reclaim;
mod shard;
mod slots;
mod timeline;

pub(super) use edit::{Cursor, Editor, Limits, Map, Versioned};
pub use hash::SHARDS;
pub(super) use hash::{Hasher, mix, shard_of};
pub(super) use read::{Rings, Versions, View};
pub(super) use slots::HEADER_WORDS;
pub(super) use timeline::{Attempt, Lease, Timeline};
#[cfg(feature = "checkpoint")]
pub(super) use {
    load::{Loading, LoadingShard},
    read::{KeptView, Row},
};
