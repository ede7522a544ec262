//! A batch is planned once, at its lookup. Its distinct ids are numbered, and only those are searched for in the index.
//! The push then groups the gradients by those numbers, and the step writes to the entries that the lookup found.

mod numbering;
mod push;
mod spares;

pub(super) use numbering::Numbering;
pub(super) use push::Push;
pub(super) use spares::{Spares, with_scratch};
