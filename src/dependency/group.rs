//! A fixed set of tensors with an identity of its own.

use std::sync::Arc;

use crate::sync;
use crate::tensor::{Tensor, TensorId};

/// A fixed set of tensors, such as one operation's inputs, for a
/// [`DependencyMap`](crate::DependencyMap).
///
/// Every new group is distinct, even from one with the same members, and a clone is the same
/// group. It keeps ids only, so it keeps no tensor alive.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "IDependeeGroup", alias = "SDValue")]
pub struct Group {
    pub(super) id: u64,
    members: Arc<[TensorId]>,
}

impl Group {
    /// A new group of these tensors. Repeats count once.
    pub fn new<'a>(members: impl IntoIterator<Item = &'a Tensor>) -> Self {
        Self::from_ids(members.into_iter().map(Tensor::id))
    }

    /// A new group of the tensors with these ids, which need not be alive. Repeats count once.
    pub fn from_ids(members: impl IntoIterator<Item = TensorId>) -> Self {
        let mut members: Vec<_> = members.into_iter().collect();
        members.sort_unstable();
        members.dedup();
        Self {
            id: sync::unique_id(),
            members: members.into(),
        }
    }

    /// The members, in ascending order.
    pub fn members(&self) -> &[TensorId] {
        &self.members
    }
}
