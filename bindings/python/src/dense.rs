//! Dense weights, which cross as NumPy's name for their type, their shape and their bytes.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use tensorhold::half::f16;
use tensorhold::ndarray::ArrayD;
use tensorhold::{Element, Error, Snapshot, Tensor};

use crate::error::OrRaise;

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

fn tensor<T: Element>(shape: Vec<usize>, elements: Vec<T>) -> PyResult<Tensor> {
    ArrayD::from_shape_vec(shape, elements)
        .map(Tensor::from)
        .map_err(Error::from)
        .or_raise()
}

fn bytes<'py, T: Element + bytemuck::NoUninit>(
    py: Python<'py>,
    tensor: &Tensor,
) -> Option<Bound<'py, PyBytes>> {
    let array = tensor.view::<T>().ok()?;
    Some(PyBytes::new(
        py,
        bytemuck::cast_slice(array.as_standard_layout().as_slice()?),
    ))
}

macro_rules! conversions {
    ($($name:literal: $number:ty),*) => {
        fn to_rust((name, dtype, shape, bytes): Incoming) -> PyResult<(String, Tensor)> {
            let tensor = match &*dtype {
                $($name => tensor::<$number>(shape, bytemuck::pod_collect_to_vec(&bytes)),)*
                "bool" => tensor(shape, bytes.iter().map(|&byte| byte != 0).collect()),
                _ => Err(unsupported(&name, &dtype)),
            };
            Ok((name, tensor?))
        }

        pub(crate) fn to_python<'py>(py: Python<'py>, name: &str, tensor: &Tensor) -> PyResult<Outgoing<'py>> {
            let found = bytes::<bool>(py, tensor).map(|bytes| ("bool", bytes))
                $(.or_else(|| Some(($name, bytes::<$number>(py, tensor)?))))*;
            let (dtype, bytes) = found.ok_or_else(|| unsupported(name, &tensor.dtype().to_string()))?;
            Ok((name.into(), dtype, tensor.shape().into(), bytes))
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
