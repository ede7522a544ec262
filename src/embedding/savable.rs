//! Refuses whatever a save could not hold, at the call that would add it to a store.
//!
//! The limits are the same without the feature `checkpoint`, so that turning it on breaks no
//! program.

use super::state::{MAX_TABLES, State};
use crate::error::{Error, Result};
use crate::holder::Snapshot;
use crate::tensor::Tensor;

const MAX_NAME_BYTES: usize = 1024;

/// The most axes that a checkpoint takes by default.
const MAX_AXES: usize = 1024;

/// The limits on the number of dense tensors, and on the size of their names and shapes. With them,
/// a file's header stays within the 100 MB that safetensors readers accept, even if every character
/// of every name has to be escaped.
const MAX_TENSORS: usize = 100_000;
const MAX_DESCRIPTION_BYTES: usize = 8 << 20;

/// Refuses to add a table named `name` if the name is too long, or if `state` has the most tables
/// that a save can hold.
pub(super) fn check_table(state: &State, name: &str) -> Result<()> {
    if name.len() > MAX_NAME_BYTES {
        let (start, bytes) = (String::from_iter(name.chars().take(20)), name.len());
        let reason = format!(
            "a table's name has at most {MAX_NAME_BYTES} bytes, and `{start}...` has {bytes}"
        );
        return Err(Error::invalid("name", reason));
    }
    if state.tables.len() >= MAX_TABLES {
        let reason = format!(
            "`{name}` cannot be added, since the store has {MAX_TABLES} tables, which is the most that can be saved"
        );
        return Err(Error::invalid("table", reason));
    }
    Ok(())
}

/// Refuses dense weights that no safetensors file could hold.
pub(super) fn check_dense(dense: &Snapshot) -> Result<()> {
    let refuse = |reason| Err(Error::invalid("dense weights", reason));
    if dense.len() > MAX_TENSORS {
        return refuse(format!(
            "a save holds {MAX_TENSORS} tensors, and there are {}",
            dense.len()
        ));
    }
    let mut bytes = 0;
    for (name, tensor) in dense {
        bytes += name.len() + size_of::<u64>() * tensor.shape().len();
        if bytes > MAX_DESCRIPTION_BYTES {
            return refuse(format!(
                "their names and shapes take more than the {MAX_DESCRIPTION_BYTES} bytes that a save holds"
            ));
        }
        if let Some(fault) = fault_of(name, tensor) {
            return refuse(format!("`{name}` could not be saved, since {fault}"));
        }
    }
    Ok(())
}

/// The reason why a tensor could not be saved, if there is one.
fn fault_of(name: &str, tensor: &Tensor) -> Option<String> {
    let shape = tensor.shape();
    let Some(width) = tensor.dtype().size() else {
        return Some("it is text; put that in the save's metadata".into());
    };
    // An empty tensor takes no memory, so its other axes can be of any length.
    let bytes = (shape.iter()).try_fold(width, |bytes, &axis| bytes.checked_mul(axis.max(1)));
    if name == "__metadata__" {
        Some("safetensors reserves that name".into())
    } else if shape.len() > MAX_AXES {
        Some(format!(
            "it has {} axes, and the most is {MAX_AXES}",
            shape.len()
        ))
    } else if bytes.is_none_or(|bytes| isize::try_from(bytes).is_err()) {
        Some(format!("its shape {shape:?} is too large for any file"))
    } else {
        None
    }
}
