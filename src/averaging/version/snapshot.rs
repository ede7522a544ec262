//! The handle on a version.

use std::convert::Infallible;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Weak;

use ndarray::ArrayView2;

use super::draft::Draft;
use super::log::Log;
use super::published::TableVersion;
use crate::error::{Error, Result};
use crate::rows::Float;
use crate::sync;
use crate::tensor::Tensor;

/// One version of an [`AveragingProxy`](crate::AveragingProxy)'s table, which never changes.
///
/// Cloning it and reading its [rows](Self::row) copy nothing, and holding it does not stall training.
///
/// # Folding
///
/// A version that was made by growth, or while all the table's buffers were held, keeps its newest
/// rows in an overlay. [`view`](Self::view), [`as_slice`](Self::as_slice) and the conversion into a
/// [`Tensor`] need one buffer, so the first of them *folds* such a version. That copies the rows in
/// which a free buffer is behind, or **the whole table** if none is free, and panics if there is no
/// memory for it. Threads that race to fold one version each do the work, and none waits.
#[derive(Clone)]
pub struct TableSnapshot<T = f32> {
    pub(super) version: sync::Arc<TableVersion>,
    element: PhantomData<T>,
}

impl<T: Float> TableSnapshot<T> {
    /// The number of rows.
    pub fn nrows(&self) -> usize {
        self.version.rows
    }

    /// The number of elements in a row.
    pub fn ncols(&self) -> usize {
        self.version.width
    }

    /// The table as a matrix. This may [fold](Self#folding) the version.
    pub fn view(&self) -> ArrayView2<'_, T> {
        ArrayView2::from_shape((self.nrows(), self.ncols()), self.as_slice())
            .expect("a version has the elements of its shape")
    }

    /// All elements, row after row. This may [fold](Self#folding) the version.
    #[inline]
    pub fn as_slice(&self) -> &[T] {
        self.version.as_flat().unwrap_or_else(|| {
            let elements = self.tensor().array().and_then(|array| array.as_slice());
            elements.expect("a version holds `T`s in row-major order")
        })
    }

    /// One row. This never folds the version.
    ///
    /// # Errors
    ///
    /// [`Error::NoSuchRow`] if `row` is out of range.
    #[inline]
    pub fn row(&self, row: usize) -> Result<&[T]> {
        let rows = self.nrows();
        if row >= rows {
            return Err(Error::no_such_row(row, rows));
        }
        Ok(self.existing_row(row))
    }

    /// A row that some earlier version had: tables never shrink.
    #[inline]
    pub(crate) fn existing_row(&self, row: usize) -> &[T] {
        self.version.row(row)
    }

    /// All elements, if that takes no folding.
    #[inline]
    pub(crate) fn as_flat(&self) -> Option<&[T]> {
        self.version.as_flat()
    }

    pub(crate) fn id(&self) -> crate::tensor::TensorId {
        self.version.id
    }

    pub(crate) fn is_foreign(&self) -> bool {
        self.version.is_foreign()
    }

    fn tensor(&self) -> &Tensor {
        let Some((lineage, folded)) = &self.version.fold else {
            return self.version.tensor().expect("the version is flat");
        };
        let fold =
            || Draft::<T>::fold(&self.version, lineage).unwrap_or_else(|error| panic!("{error}"));
        let Ok(tensor) = folded.get_or_try_fill(|| Ok::<_, Infallible>(fold()));
        tensor
    }

    pub(super) fn of(version: TableVersion) -> Self {
        let (version, element) = (sync::Arc::new(version), PhantomData);
        Self { version, element }
    }
}

/// This may [fold](TableSnapshot#folding) the version, and otherwise copies nothing.
impl<T: Float> From<TableSnapshot<T>> for Tensor {
    fn from(snapshot: TableSnapshot<T>) -> Self {
        snapshot.tensor().clone()
    }
}

/// Reads a matrix by rows: one from a holder or a checkpoint, say. It is copied only if it is not in
/// row-major order.
impl<T: Float> TryFrom<Tensor> for TableSnapshot<T> {
    type Error = Error;

    /// # Errors
    ///
    /// [`Error::WrongType`], or [`Error::Invalid`] unless the tensor has two axes.
    fn try_from(tensor: Tensor) -> Result<Self> {
        let view = tensor.view::<T>()?;
        if view.ndim() != 2 {
            let reason = format!("expected two axes, got the shape {:?}", view.shape());
            return Err(Error::invalid("table", reason));
        }
        let tensor = if view.is_standard_layout() {
            tensor
        } else {
            tensor.duplicate()
        };
        Ok(Self::of(TableVersion::flat(
            tensor,
            Log::default(),
            Weak::new(),
        )))
    }
}

impl<T> fmt::Debug for TableSnapshot<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let TableVersion {
            id, rows, width, ..
        } = &*self.version;
        write!(f, "TableSnapshot(#{}, {:?})", id.0, [rows, width])
    }
}
