//! Dense weights. Each tensor passes between Python and Rust as its name, the name of its NumPy
//! dtype, its shape and its bytes.

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use tensorhold::half::f16;
use tensorhold::ndarray::ArrayD;
use tensorhold::{Element, Error, Snapshot, Tensor};

use crate::error::OrRaise;
use crate::memory;

type Incoming<'py> = (String, String, Vec<usize>, PyReadonlyArray1<'py, u8>);
pub(crate) type Outgoing<'py> = (String, &'static str, Vec<usize>, Bound<'py, PyArray1<u8>>);

const WHAT: &str = "dense weights";

/// A copy of a model's dense weights, ready for a step to publish.
#[pyclass(frozen, module = "tensorhold._native")]
pub(crate) struct Dense(pub(crate) Snapshot);

#[pymethods]
impl Dense {
    #[new]
    fn new(tensors: Vec<Incoming<'_>>) -> PyResult<Self> {
        tensors
            .into_iter()
            .map(to_rust)
            .collect::<PyResult<_>>()
            .map(Self)
    }
}

/// Copies `bytes` into a tensor of `T`. The Python package has aligned them, unless they are empty.
fn tensor<T: Element + bytemuck::Pod>(shape: &[usize], bytes: &[u8]) -> PyResult<Tensor> {
    let elements: &[T] = if bytes.is_empty() {
        &[]
    } else {
        bytemuck::cast_slice(bytes)
    };
    Tensor::from_slice(shape, elements).or_raise()
}

/// Copies `bytes` into a tensor of `bool`, in which any byte but zero is true.
fn flags(shape: Vec<usize>, bytes: &[u8]) -> PyResult<Tensor> {
    let flags = memory::collect(WHAT, bytes.iter().map(|&byte| byte != 0))?;
    let array = ArrayD::from_shape_vec(shape, flags).map_err(Error::from);
    array.map(Tensor::from).or_raise()
}

/// Returns the tensor's bytes, or `None` if its elements are not of type `T`. A store's tensors are
/// always row-major, whether they came from NumPy or from a save.
fn bytes<T: Element + bytemuck::NoUninit>(tensor: &Tensor) -> Option<&[u8]> {
    Some(bytemuck::cast_slice(tensor.view::<T>().ok()?.to_slice()?))
}

macro_rules! conversions {
    ($($name:literal: $number:ty),*) => {
        fn to_rust((name, dtype, shape, bytes): Incoming<'_>) -> PyResult<(String, Tensor)> {
            let bytes = bytes.as_slice()?;
            let tensor = match &*dtype {
                $($name => tensor::<$number>(&shape, bytes),)*
                "bool" => flags(shape, bytes),
                _ => Err(unsupported(&name, &dtype)),
            };
            Ok((name, tensor?))
        }

        pub(crate) fn to_python<'py>(py: Python<'py>, name: &str, tensor: &Tensor) -> PyResult<Outgoing<'py>> {
            let found = bytes::<bool>(tensor).map(|bytes| ("bool", bytes))
                $(.or_else(|| Some(($name, bytes::<$number>(tensor)?))))*;
            let (dtype, bytes) = found.ok_or_else(|| unsupported(name, &tensor.dtype().to_string()))?;
            let copy = PyArray1::from_vec(py, memory::copy(WHAT, bytes)?);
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
