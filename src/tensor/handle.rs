//! The tensor itself: an id and an array behind one reference count.

use std::fmt;

use ndarray::{ArcArray, Array, ArrayD, ArrayView, ArrayViewD, Dimension};

use super::element::{DType, Element, Storage, Stored, with_array};
use super::{Lineage, TensorId};
use crate::error::{Error, Result};
use crate::map::{self, Counted};

/// An immutable array of any [`Element`] type and any rank.
///
/// Clones share the memory and the [id](Tensor::id), and the memory is freed with the last of
/// them. To change a tensor, make a new one. `==` compares type, shape and values, not ids.
///
/// ```
/// use tensorhold::{DType, Tensor, ndarray::array};
///
/// let w = Tensor::from(array![[1.0_f32, 2.0], [3.0, 4.0]]);
/// assert_eq!((w.dtype(), w.shape(), w.nbytes()), (DType::F32, &[2, 2][..], 16));
///
/// let doubled = Tensor::from(&w.view::<f32>()? * 2.0);
/// assert_eq!(doubled.view::<f32>()?[[1, 0]], 6.0);
/// assert!(w.view::<f64>().is_err());
/// # Ok::<(), tensorhold::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "INDArray", alias = "NDArray")]
pub struct Tensor(pub(crate) Counted<TensorData>);

pub(crate) struct TensorData {
    id: TensorId,
    storage: Storage,
    lineage: Option<Lineage>,
}

impl Tensor {
    pub(crate) fn new<T: Element>(array: ArrayD<T>, lineage: Option<Lineage>) -> Self {
        Self::with_id(TensorId::new(), array, lineage)
    }

    /// `id` was set aside for these values, and no other tensor with it is ever handed out.
    pub(crate) fn with_id<T: Element>(
        id: TensorId,
        array: ArrayD<T>,
        lineage: Option<Lineage>,
    ) -> Self {
        map::initialize();
        Self(Counted::new(TensorData {
            id,
            storage: Stored::wrap(array),
            lineage,
        }))
    }

    /// A tensor of this `shape`, with a copy of `elements` in row-major order. It is the quickest way to copy a large array,
    /// since on Linux it asks for huge pages.
    ///
    /// # Errors
    ///
    /// [`Error::Exhausted`] if memory runs out, and the error of ndarray's `from_shape_vec` for another number of elements.
    pub fn from_slice<T: Element>(shape: &[usize], elements: &[T]) -> Result<Self> {
        let mut copy = Vec::new();
        copy.try_reserve_exact(elements.len())
            .map_err(|_| Error::out_of_memory("a copy of an array"))?;
        crate::sync::ask_for_huge_pages(&mut copy);
        copy.extend_from_slice(elements);
        Ok(ArrayD::from_shape_vec(shape, copy)?.into())
    }

    /// The tensor's identity.
    pub fn id(&self) -> TensorId {
        self.0.id
    }

    /// The length of each axis. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        with_array!(&self.0.storage, |array| array.shape())
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.0.storage.dtype()
    }

    /// The bytes of data, without headers. Text counts its length in UTF-8.
    pub fn nbytes(&self) -> usize {
        match self.dtype().size() {
            Some(size) => size * self.shape().iter().product::<usize>(),
            None => self.array().into_iter().flatten().map(String::len).sum(),
        }
    }

    /// Borrows the elements.
    ///
    /// # Errors
    ///
    /// [`Error::WrongType`] if they are not of type `T`.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        let array = self.array().ok_or_else(|| Error::WrongType {
            requested: T::DTYPE.name(),
            actual: self.dtype().name(),
        })?;
        Ok(array.view())
    }

    /// An equal tensor with its own memory, in row-major order, and its own id.
    pub(crate) fn duplicate(&self) -> Self {
        with_array!(&self.0.storage, |array| array.view().into())
    }

    #[inline]
    pub(crate) fn array<T: Element>(&self) -> Option<&ArrayD<T>> {
        T::peek(&self.0.storage)
    }

    /// How the tensor follows from another, if it is a version of a table.
    #[inline]
    pub(crate) fn lineage(&self) -> Option<&Lineage> {
        self.0.lineage.as_ref()
    }

    /// The array, which must hold `T`s, if this is the only handle on it.
    pub(crate) fn try_into_unique<T: Element>(self) -> Result<ArrayD<T>, Self> {
        let data = self.0.try_unwrap().map_err(Self)?;
        Ok(T::unwrap(data.storage).expect("the caller knows the type"))
    }

    /// A hint of whether this is the only handle.
    pub(crate) fn is_unique(&self) -> bool {
        self.0.is_unique()
    }

    pub(super) fn storage(&self) -> &Storage {
        &self.0.storage
    }

    /// The storage, if this is the only handle on it.
    pub(super) fn into_storage(self) -> Option<Storage> {
        Some(self.0.try_unwrap().ok()?.storage)
    }
}

/// Takes the array as it is, without copying.
impl<T: Element, D: Dimension> From<Array<T, D>> for Tensor {
    fn from(array: Array<T, D>) -> Self {
        Self::new(array.into_dyn(), None)
    }
}

/// Takes the array without copying if nothing else shares it, and copies it otherwise.
impl<T: Element, D: Dimension> From<ArcArray<T, D>> for Tensor {
    fn from(array: ArcArray<T, D>) -> Self {
        (array.try_into_owned_nocopy()).map_or_else(|shared| shared.view().into(), Self::from)
    }
}

/// Copies the view's elements, in row-major order.
impl<T: Element, D: Dimension> From<ArrayView<'_, T, D>> for Tensor {
    fn from(view: ArrayView<'_, T, D>) -> Self {
        view.as_standard_layout().into_owned().into()
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.0.storage == other.0.storage
    }
}

/// Shows the id, type and shape, and no elements.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (id, dtype, shape) = (self.id().0, self.dtype(), self.shape());
        write!(f, "Tensor(#{id}, {dtype}, {shape:?})")
    }
}
