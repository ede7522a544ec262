//! A map from ids to rows of 32-bit words, with multi-version concurrency control: one writer adds
//! new versions of rows, while readers go on reading the snapshot that they started with. Readers
//! use a [`RowMap`], and the writer uses its [`RowMapWriter`]. That writer is the running step, and
//! never a user's `StoreWriter`, which only reads the maps. All of the store's `unsafe` code is
//! here, behind a safe interface.
//!
//! # Terms
//!
//! - A *step* is one atomic batch of writes to a store's maps. Steps are numbered in order.
//! - An *attempt* is one try at the next step. It either *publishes* the step, which makes it
//!   readable, or fails. After a failure, the next attempt has the same step number.
//! - A *lease* is a reference-counted right to read one published step. Every snapshot holds one.
//! - A *version* is the value that one step gave one id. It is a row, or a *tombstone* if the step
//!   removed the id.
//! - A *slot* is the memory for one version: a header and, except for a tombstone, a row. To *claim*
//!   a slot is to take it from its chunk of memory for the first time.
//! - A *link* is a 32-bit reference to a slot.
//! - An id's *chain* is the linked list of its versions, newest first. The first is the *head*, and
//!   the *index* is the hash table that maps each id to its head.
//!
//! # Modules
//!
//! | Module | Job |
//! |---|---|
//! | `step`, `timeline` | the number of a step, and which steps can still be read |
//! | `hash` | an id's shard, and its place in a hash table |
//! | `memory` | numbered slots, each with a header and a row |
//! | `index` | from an id to its newest version |
//! | `heads` | what a lookup found in the index, which a later step may reuse |
//! | `read`, `found` | the readers' side, and the rows that they get |
//! | `write` | the writer's side: new versions, reclaiming old ones, and the order of eviction |
//!
//! # Protocol
//!
//! ```text
//!   index entry ──▶ version made by step 9 ──▶ made by step 7 ──▶ made by step 2
//!                   (not published yet)        (leases on 7, 8)   (leases on 2 to 6)
//! ```
//!
//! A reader has a [`Lease`] on a published step. It *sees* the first version in an id's chain that
//! is not newer than that step.
//!
//! A **step** has one writer for each map. The writer takes slots from the free list, has their
//! headers and rows filled on any number of threads, and then points the index at them. No lease is
//! on that step yet, so readers walk past those versions and never look at their rows. Handing out
//! the step's lease publishes all its versions, in all maps, at once. If the step fails, the next
//! attempt first points the index back.
//!
//! A replaced version's slot is **reused** by a later step, once no lease is left on any step that
//! sees the version. Without steps nothing is freed. The [`Timeline`] learns that a lease has ended
//! from a reference count, which also orders those readers' loads before the reuse. So a version
//! that a reader sees is stable, and its row is plain memory. `write/reclaim.rs` follows a slot
//! through its whole life.
//!
//! A **reader** usually needs no header. The writer stores its step's number in the map before it
//! changes which row any id has, and a reader loads that number after it has loaded its links. If
//! the number is not newer than the lease, no later step had stored any of those links, so each
//! leads to the version that the lease sees. Garbage collection is exempt from that store: it
//! changes a head only from a tombstone to no link, and both mean that the id has no row.
//!
//! Otherwise the reader *walks* the chain, checking the step in each header. The versions that it
//! passes are not protected by its lease, and may be reused under it. Slots live as long as their
//! map, so even a stale link leads to a header, and freeing a slot leaves its header as it was. The
//! version that the lease sees is never unlinked, so no link skips it. Two more facts make the walk
//! safe:
//!
//! 1. *A reused slot is newer than the lease.* The reader took its lease before it loaded any link,
//!    so every link that it follows was in a chain after that step was published. Whatever reuses
//!    the slot is a later step. A header whose step is not newer than the lease is therefore the
//!    one that was linked, and needs no other check.
//! 2. *A newer header says which id it belongs to.* The reader takes the id and the link to the
//!    previous version under the header's sequence lock. If they are torn, or the id is a different
//!    one, the slot has left the chain, and the reader starts again from the current index. If the
//!    id is the same, the link is one that this id's chain had after the lease was taken, and that
//!    is all that (1) needs.
//!
//! A writer that stalls inside a sequence lock holds up nobody: it only writes slots that are in no
//! chain, so the reader's next walk does not meet that slot. The lock has a counter of its own,
//! because a retry can rewrite a slot under the same step number, which would hide a torn read.
//!
//! A link is kept up to date only while a lease could follow it. Once every lease is at least as new
//! as a version, no reader walks past that version. Its link to the previous one may then point at a
//! slot that has been freed or reused, which saves a store for nearly every update.
//!
//! A segment of an **index** that is full is rebuilt aside, and published before any further
//! change. A reader may go on with the old one: its links were all current at some time after the
//! lease was taken.
//!
//! A lease that outlives many newer ones would have long walks. So it gets **shortcuts**: an index
//! of its own, from an id to the version that it sees. That lease and any older one may continue a
//! walk from that version, by fact (1).

mod found;
mod hash;
mod heads;
mod index;
mod memory;
mod read;
mod step;
mod timeline;
pub(super) mod work;
mod write;

pub(super) use found::{Addresses, Found};
pub use hash::SHARDS;
pub(super) use hash::{Hasher, mix, shard_of};
pub(super) use heads::Heads;
pub(super) use memory::{Row, RowMut};
pub(super) use read::{DroppedMaps, RowMap, View};
pub(super) use step::Step;
pub(super) use timeline::{Attempt, Lease, Timeline};
pub(super) use write::{CLASS_SHIFT, Candidate, Editor, Replacing, RowMapWriter, Window};
#[cfg(feature = "checkpoint")]
pub(super) use {
    read::{Listed, Listing},
    write::Loading,
};
