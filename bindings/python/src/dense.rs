//! Dense weights, which cross as NumPy's name for their type, their shape and their bytes.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use tensorhold::half::f16;
use tensorhold::ndarray::ArrayD;
use tensorhold::{Element, Error, Snapshot, Tensor};

use crate::error::OrRaise;
use crate::memory;

type Incoming = (String, String, Vec<usize>, PyBackedBytes);
pub(crate) type Outgoing<'py> = (String, &'static str, Vec<usize>, Bound<'py, PyBytes>);

#[pyclass(frozen, module = "tensorhold._native")]
pub(crate) struct Dense(pub(crate) Snapshot);

#[pymethods]
impl Dense {
    #[new]
    fn new(tensors: Vec<Incoming>) -> PyResult<Self> {
        tensors
            .into_iter()
            .map(to_rust)
            .collect::<PyResult<_>>()
            .map(Self)
    }
}

fn tensor<T: Element>(
    shape: Vec<usize>,
    elements: impl ExactSizeIterator<Item = T>,
) -> PyResult<Tensor> {
    ArrayD::from_shape_vec(shape, memory::collect("dense weights", elements)?)
        .map(Tensor::from)
        .map_err(Error::from)
        .or_raise()
}

fn numbers<T: bytemuck::Pod>(bytes: &[u8]) -> impl ExactSizeIterator<Item = T> {
    bytes
        .chunks_exact(size_of::<T>())
        .map(bytemuck::pod_read_unaligned)
}

/// Nothing if the elements are not of type `T`. A store's tensors are row-major, whether they came from
/// NumPy or from a save.
fn bytes<T: Element + bytemuck::NoUninit>(tensor: &Tensor) -> Option<&[u8]> {
    Some(bytemuck::cast_slice(tensor.view::<T>().ok()?.to_slice()?))
}

macro_rules! conversions {
    ($($name:literal: $number:ty),*) => {
        fn to_rust((name, dtype, shape, bytes): Incoming) -> PyResult<(String, Tensor)> {
            let tensor = match &*dtype {
                $($name => tensor(shape, numbers::<$number>(&bytes)),)*
                "bool" => tensor(shape, bytes.iter().map(|&byte| byte != 0)),
                _ => Err(unsupported(&name, &dtype)),
            };
            Ok((name, tensor?))
        }

        pub(crate) fn to_python<'py>(py: Python<'py>, name: &str, tensor: &Tensor) -> PyResult<Outgoing<'py>> {
            let found = bytes::<bool>(tensor).map(|bytes| ("bool", bytes))
                $(.or_else(|| Some(($name, bytes::<$number>(tensor)?))))*;
            let (dtype, bytes) = found.ok_or_else(|| unsupported(name, &tensor.dtype().to_string()))?;
            // `PyBytes::new` would panic where this raises a `MemoryError`.
            let copy = PyBytes::new_with(py, bytes.len(), |copy| {
                copy.copy_from_slice(bytes);
                Ok(())
            })?;
            Ok((name.into(), dtype, tensor.shape().into(), copy))
        }
    };
}

conversions!(
    "float16": f16, "float32": f32, "float64": f64, "int8": i8, "int16": i16, "int32": i32, "int64": i64,
    "uint8": u8, "uint16": u16, "uint32": u32, "uint64": u64
);

fn unsupported(name: &str, dtype: &str) -> PyErr {
    PyTypeError::new_err(format!(
        "dense weights `{name}` are of {dtype}, which cannot pass between NumPy and a store"
    ))
}
