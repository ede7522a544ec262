//! Splitting a tensor into slices and joining them, whatever the element type.

use ndarray::{ArrayD, Axis, ShapeError};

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

    /// A stack of no items of this tensor's type. `shape` is some or all of this tensor's axes.
    pub(crate) fn empty_stack(&self, shape: &[usize]) -> Self {
        fn empty<T: Element>(_: &ArrayD<T>, shape: &[usize]) -> Tensor {
            ArrayD::<T>::default([&[0], shape].concat()).into()
        }
        with_array!(self.storage(), |array| empty(array, shape))
    }

    /// This stack with `items` appended. Each is one item of its type and shape, or a stack.
    pub(crate) fn with_items(&self, items: &[&Self]) -> Result<Self> {
        fn append<T: Element>(stack: &ArrayD<T>, items: &[&Tensor]) -> Result<Tensor> {
            let mut stack = stack.clone();
            // Left to grow by doubling, the result could hold twice the memory that it reports.
            let elements = items
                .iter()
                .map(|item| item.shape().iter().product::<usize>());
            let per_item = stack.shape()[1..].iter().product::<usize>().max(1);
            let count = elements.sum::<usize>() / per_item;
            stack.reserve(Axis(0), count).map_err(refused)?;
            for item in items {
                let mut item = item.view::<T>()?;
                if item.ndim() < stack.ndim() {
                    item.insert_axis_inplace(Axis(0));
                }
                stack.append(Axis(0), item).map_err(refused)?;
            }
            Ok(stack.into())
        }
        with_array!(self.storage(), |array| append(array, items))
    }
}

fn refused(cause: ShapeError) -> Error {
    Error::invalid("items to stack", cause.to_string())
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use ndarray::Array1;

    use super::Tensor;

    #[test]
    fn a_stack_holds_no_spare_memory() {
        let item = Tensor::from(Array1::<f32>::zeros(100));
        let stack = item.empty_stack(&[100]).with_items(&[&item; 9]).unwrap();
        let array = stack.try_into_unique::<f32>().unwrap();
        assert_eq!(array.into_raw_vec_and_offset().0.capacity(), 900);
    }
}
