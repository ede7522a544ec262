//! Which consumers still need which tensors.

mod found;
mod group;
mod triples;

pub use group::Group;
pub use triples::{DependencyMap, Removed};
