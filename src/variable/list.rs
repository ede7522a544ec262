//! A list of tensors of one type and shape, such as a loop's output at each step.

use std::fmt;

use ndarray::Array1;

use crate::error::{Error, Result};
use crate::map::{Edits, Entry, Map, Trie};
use crate::tensor::Tensor;

/// Tensors by position, with gaps allowed. The first write fixes their element type and shape.
///
/// Every method is lock-free and linearizable. A clone is O(1) and independent. `==` compares
/// positions and values.
///
/// ```
/// use tensorhold::{Tensor, TensorList, ndarray::array};
///
/// let list = TensorList::new();
/// list.write(1, Tensor::from(array![3, 4]))?;
/// assert!(list.stack().is_err()); // Position 0 is a gap.
///
/// list.write(0, Tensor::from(array![1, 2]))?;
/// assert_eq!(list.stack()?, Tensor::from(array![[1, 2], [3, 4]]));
/// # Ok::<(), tensorhold::Error>(())
/// ```
#[derive(Clone, Default)]
#[doc(alias = "NDArrayList")]
pub struct TensorList(Map<u64, Tensor, Totals>);

#[derive(Clone, Default, PartialEq)]
struct Totals {
    /// A stack of no items, which has their type and shape. `None` before the first write.
    form: Option<Tensor>,
    bytes: usize,
    counter: u64,
}

impl Totals {
    /// Checks that items of `got_shape` and of `source`'s type fit. The first call fixes what does.
    fn admit(&mut self, source: &Tensor, got_shape: &[usize]) -> Result<()> {
        let form = self
            .form
            .get_or_insert_with(|| source.empty_stack(got_shape));
        let (dtype, shape, got_type) = (form.dtype(), &form.shape()[1..], source.dtype());
        let fits = got_shape == shape || got_shape.get(1..) == Some(shape);
        if got_type != dtype || !fits {
            let reason = format!("expected {dtype} {shape:?}, got {got_type} {got_shape:?}");
            return Err(Error::invalid("item for the list", reason));
        }
        Ok(())
    }

    fn join(&self, items: &[&Tensor]) -> Result<Tensor> {
        match &self.form {
            Some(form) => form.with_items(items),
            None => Ok(Array1::<f32>::zeros(0).into()),
        }
    }
}

/// The most items that one call of `unstack` makes.
const MAX_SLICES: usize = 1 << 24;

impl TensorList {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Stores `item` at `position`, and returns the item it displaced.
    ///
    /// An item with one extra leading axis is accepted too, and stacks as that many items.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if it has another type or shape than the first item ever written.
    pub fn write(&self, position: usize, item: Tensor) -> Result<Option<Tensor>> {
        let entry = Entry::new(position as u64, item);
        self.0.try_update(|items, totals| {
            let old = items.get(entry.key()).cloned();
            totals.admit(entry.value(), entry.value().shape())?;
            totals.bytes += entry.value().nbytes();
            totals.bytes -= old.as_ref().map_or(0, Tensor::nbytes);
            items.put(entry.clone());
            Ok(old)
        })
    }

    /// The item at `position`.
    ///
    /// # Errors
    ///
    /// [`Error::Unwritten`] if there is none.
    pub fn read(&self, position: usize) -> Result<Tensor> {
        let entry = self.0.get(&(position as u64));
        Ok(entry.ok_or(Error::Unwritten { position })?.value().clone())
    }

    /// Takes out the item at `position`, leaving a gap.
    ///
    /// # Errors
    ///
    /// [`Error::Unwritten`] if there is none.
    pub fn remove(&self, position: usize) -> Result<Tensor> {
        self.0.try_update(|items, totals| {
            let old = item_at(items, position)?.clone();
            items.remove(&(position as u64));
            totals.bytes -= old.nbytes();
            Ok(old)
        })
    }

    /// Whether there is an item at `position`.
    #[doc(alias = "isWritten")]
    pub fn contains(&self, position: usize) -> bool {
        self.0.get(&(position as u64)).is_some()
    }

    /// The number of written positions.
    #[doc(alias = "elements", alias = "height")]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether no position is written.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes of data in all items.
    pub fn nbytes(&self) -> usize {
        self.0.version().totals().bytes
    }

    /// Returns 0, 1, 2 and so on, each to one caller: positions for threads that append. It
    /// counts only its own calls, and does not skip a position that was written otherwise.
    #[must_use]
    #[doc(alias = "counter")]
    pub fn next_position(&self) -> usize {
        self.0.update(|_, totals| {
            totals.counter += 1;
            totals.counter as usize - 1
        })
    }

    /// Copies slice `j` along `axis` of `tensor` to position `j`, for all `j` at one instant.
    /// This counts as a write of the slices' type and shape, even if the axis is empty.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if there is no such axis, if it is longer than 2<sup>24</sup>, or if the
    /// slices do not fit the list.
    pub fn unstack(&self, tensor: &Tensor, axis: usize) -> Result<()> {
        let shape = tensor.shape();
        if shape.get(axis).is_none_or(|&len| len > MAX_SLICES) {
            let reason = format!("{shape:?} has no axis {axis} of at most {MAX_SLICES} slices");
            return Err(Error::invalid("axis to unstack", reason));
        }
        let slice_shape = [&shape[..axis], &shape[axis + 1..]].concat();
        let slices = (0..).zip(tensor.slices(axis));
        let edits = Edits::new(
            [],
            slices.map(|(position, slice)| Entry::new(position, slice)),
        );
        self.0.try_update(|items, totals| {
            totals.admit(tensor, &slice_shape)?;
            totals.bytes += tensor.nbytes();
            for entry in edits.entries() {
                totals.bytes -= items.get(entry.key()).map_or(0, Tensor::nbytes);
            }
            items.apply(&edits);
            Ok(())
        })
    }

    /// All items, joined along a new leading axis. A list that was never written gives `f32 [0]`.
    ///
    /// # Errors
    ///
    /// [`Error::Unwritten`] for the first gap.
    pub fn stack(&self) -> Result<Tensor> {
        let version = self.0.version();
        let items = (0..version.trie().len()).map(|position| item_at(version.trie(), position));
        version.totals().join(&items.collect::<Result<Vec<_>>>()?)
    }

    /// The items at `positions`, in that order, joined along a new leading axis.
    ///
    /// # Errors
    ///
    /// [`Error::Unwritten`] for the first position that has no item.
    pub fn pick(&self, positions: &[usize]) -> Result<Tensor> {
        let version = self.0.version();
        let items = positions
            .iter()
            .map(|&position| item_at(version.trie(), position));
        version.totals().join(&items.collect::<Result<Vec<_>>>()?)
    }
}

fn item_at(items: &Trie<u64, Tensor>, position: usize) -> Result<&Tensor> {
    items
        .get(&(position as u64))
        .ok_or(Error::Unwritten { position })
}

impl PartialEq for TensorList {
    fn eq(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.0.snapshot(), other.0.snapshot());
        let same =
            |(a, b): (&Entry<_, _>, &Entry<_, _>)| (a.key(), a.value()) == (b.key(), b.value());
        ours.len() == theirs.len() && ours.iter().zip(theirs.iter()).all(same)
    }
}

impl fmt::Debug for TensorList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TensorList")
            .field("len", &self.len())
            .finish()
    }
}
