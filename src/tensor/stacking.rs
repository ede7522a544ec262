//! Splitting a tensor into slices and joining them, whatever the element type.

use ndarray::{ArrayD, Axis};

use super::element::{Storage, with_array};
use super::{Element, Tensor};
use crate::error::{Error, Result};

impl Tensor {
    /// A copy of each slice along `axis`, which must exist.
    pub(crate) fn slices(&self, axis: usize) -> Vec<Self> {
        with_array!(self.storage(), |array| {
            array.axis_iter(Axis(axis)).map(Self::from).collect()
        })
    }

    /// A stack of no items of this tensor's type and shape.
    pub(crate) fn empty_stack(&self) -> Self {
        fn empty<T: Element>(item: &ArrayD<T>) -> Tensor {
            ArrayD::<T>::default([&[0], item.shape()].concat()).into()
        }
        with_array!(self.storage(), |array| empty(array))
    }

    /// This stack with `items` appended. Each is one item of its type and shape, or a stack.
    pub(crate) fn with_items(&self, items: &[&Self]) -> Result<Self> {
        fn append<T: Element>(stack: &ArrayD<T>, items: &[&Tensor]) -> Result<Tensor> {
            let mut stack = stack.clone();
            for item in items {
                let mut item = item.view::<T>()?;
                if item.ndim() < stack.ndim() {
                    item.insert_axis_inplace(Axis(0));
                }
                let appended = stack.append(Axis(0), item);
                appended.map_err(|cause| Error::invalid("items to stack", cause.to_string()))?;
            }
            Ok(stack.into())
        }
        with_array!(self.storage(), |array| append(array, items))
    }
}
