//! The memory that versions are stored in: slots, the chunks that hold them, and links to them.

mod chunk;
mod link;
mod slot;
mod slots;

pub(super) use chunk::Array;
pub(super) use link::{AtomicLink, Link, LinkSet};
pub(crate) use slot::{Row, RowMut};
pub(super) use slot::{Slot, for_each_line};
pub(super) use slots::{Claims, Slots};
