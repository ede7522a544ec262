//! What the tests of this binary share.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use tensorhold::{Group, Tensor, TensorId};

use crate::common::scalar;

/// The ids of `N` new tensors, in ascending order.
pub fn ids<const N: usize>() -> [TensorId; N] {
    std::array::from_fn(|_| scalar(0).id())
}

/// `count` distinct groups with `tensor` as their one member.
pub fn groups_on(tensor: &Tensor, count: usize) -> Vec<Group> {
    (0..count).map(|_| Group::new([tensor])).collect()
}

/// A method that the map calls on an element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Hash,
    Eq,
    Clone,
    Drop,
}

pub type Hook = Arc<dyn Fn(Call) + Send + Sync>;

/// An element that is compared by its number, and tells a hook of every call.
pub struct Watched(pub usize, pub Hook);

impl Hash for Watched {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.1(Call::Hash);
        self.0.hash(state);
    }
}

impl PartialEq for Watched {
    fn eq(&self, other: &Self) -> bool {
        self.1(Call::Eq);
        self.0 == other.0
    }
}

impl Eq for Watched {}

impl Clone for Watched {
    fn clone(&self) -> Self {
        self.1(Call::Clone);
        Self(self.0, self.1.clone())
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.1(Call::Drop);
    }
}

pub fn numbers(elements: &[Watched]) -> Vec<usize> {
    elements.iter().map(|element| element.0).collect()
}
