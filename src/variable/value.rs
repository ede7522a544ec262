//! A variable: some content, and the keys that it was found under.

use std::sync::Arc;

use super::TensorList;
use super::key::Address;
use crate::tensor::Tensor;

/// A tensor, a list or nothing yet, with an address and perhaps a name.
///
/// A variable is a value: cloning it shares its content, and nothing done to it shows in a space
/// until it is [put](crate::Variables::put) there.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Variable {
    /// Always present once the variable is in a space.
    pub(super) address: Option<Address>,
    pub(super) name: Option<Arc<str>>,
    pub(super) placeholder: bool,
    content: Content,
}

#[derive(Clone, Debug, Default, PartialEq)]
enum Content {
    #[default]
    Nothing,
    Tensor(Tensor),
    /// Never lent, so it never changes.
    List(Arc<TensorList>),
}

impl Variable {
    /// A variable that holds `tensor`. [`Variable::default`] holds nothing, and `From` makes one
    /// that holds a list.
    pub fn new(tensor: Tensor) -> Self {
        Self::holding(Content::Tensor(tensor))
    }

    /// An input that is still to be filled. Its address stays a placeholder when it is.
    pub fn placeholder() -> Self {
        Self {
            placeholder: true,
            ..Self::default()
        }
    }

    fn holding(content: Content) -> Self {
        Self {
            content,
            ..Self::default()
        }
    }

    /// Gives the variable a name. An empty one means none.
    #[must_use]
    pub fn named(mut self, name: &str) -> Self {
        self.name = (!name.is_empty()).then(|| name.into());
        self
    }

    /// Gives the variable an address: output `index` of node `id`.
    #[must_use]
    pub fn at(mut self, id: i64, index: u32) -> Self {
        self.address = Some((id, index));
        self
    }

    /// The id and index. Every variable that comes from a space has them.
    pub fn address(&self) -> Option<(i64, u32)> {
        self.address
    }

    /// The name, if there is one.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// The tensor, if that is what the variable holds.
    pub fn tensor(&self) -> Option<&Tensor> {
        match &self.content {
            Content::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// The tensor without a second handle on it, as [`BufferPool::give`] needs it.
    ///
    /// [`BufferPool::give`]: crate::BufferPool::give
    pub fn into_tensor(self) -> Option<Tensor> {
        self.tensor().cloned()
    }

    /// An independent clone of the list, in O(1), if that is what the variable holds.
    pub fn list(&self) -> Option<TensorList> {
        match &self.content {
            Content::List(list) => Some(TensorList::clone(list)),
            _ => None,
        }
    }

    /// Whether the variable is, or has filled, a placeholder.
    pub fn is_placeholder(&self) -> bool {
        self.placeholder
    }

    /// Whether the id is negative, which marks inputs and weights as opposed to results.
    pub fn is_external(&self) -> bool {
        self.address.is_some_and(|(id, _)| id < 0)
    }

    /// The bytes of data in the content.
    pub fn nbytes(&self) -> usize {
        match &self.content {
            Content::Nothing => 0,
            Content::Tensor(tensor) => tensor.nbytes(),
            Content::List(list) => list.nbytes(),
        }
    }
}

impl From<Tensor> for Variable {
    fn from(tensor: Tensor) -> Self {
        Self::new(tensor)
    }
}

impl From<TensorList> for Variable {
    fn from(list: TensorList) -> Self {
        Self::holding(Content::List(Arc::new(list)))
    }
}
