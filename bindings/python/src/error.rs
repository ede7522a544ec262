//! The crate's errors, as Python's usual exceptions.

use std::io;

use pyo3::exceptions::{PyKeyError, PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use tensorhold::Error;

pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for tensorhold::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| {
            let message = error.to_string();
            match error {
                Error::Io { cause, .. } => io::Error::new(cause.kind(), message).into(),
                Error::NotFound { .. } => PyKeyError::new_err(message),
                Error::Busy { .. } | Error::Rank { .. } => PyRuntimeError::new_err(message),
                Error::Exhausted { .. } => PyMemoryError::new_err(message),
                Error::Other(cause) => cause
                    .downcast()
                    .map_or_else(|_| PyValueError::new_err(message), |ours| *ours),
                _ => PyValueError::new_err(message),
            }
        })
    }
}
