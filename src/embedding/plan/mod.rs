//! Plans, which let a lookup, a push and a step share their work on one batch of ids.
//!
//! A *plan* is a list of the batch's distinct ids, the position in that list (the *number*) of each
//! id as it was given, and where the index has each distinct id. A lookup makes the plan, and
//! searches only for the distinct ids. The push then groups the gradients by those numbers, and the
//! step writes to the index entries that the lookup found.

mod numbering;
mod push;
mod spares;

pub(super) use numbering::Numbering;
pub(super) use push::Push;
pub(super) use spares::{Spares, with_scratch};
