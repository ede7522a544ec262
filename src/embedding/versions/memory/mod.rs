//! Where versions are kept.

mod chunk;
mod link;
mod slots;
mod version;

pub(super) use chunk::Array;
pub(super) use link::{AtomicLink, Link, LinkSet};
pub(super) use slots::{Claims, Slots};
pub(crate) use version::{Row, RowMut};
pub(super) use version::{Version, for_each_line};
