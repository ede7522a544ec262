//! Rows of floats, apart from any table: vector kernels, slabs of copied rows, and their order.

mod copies;
mod float;
mod index;
pub(crate) mod kernel;
mod order;
pub(crate) mod room;
mod slab;
pub(crate) mod vector;

pub(crate) use copies::Copies;
pub use float::Float;
pub(crate) use order::{Item, Order};
pub(crate) use slab::Slab;
