//! Checks that loading and saving change no tensor.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use safetensors::SafeTensors;
use tensorhold::checkpoint;

/// Copies `original` through tensorhold, has the safetensors crate compare the two files, and
/// returns the number of tensors.
pub fn check(original: &Path, copy: &Path) -> Result<usize> {
    checkpoint::save(&checkpoint::load(original)?, copy)?;

    let (before, after) = (fs::read(original)?, fs::read(copy)?);
    let before = SafeTensors::deserialize(&before)?;
    let after = SafeTensors::deserialize(&after)?;
    let (count, saved) = (before.len(), after.len());
    ensure!(count == saved, "{count} tensors were saved as {saved}");
    for (name, tensor) in before.iter() {
        // Views are equal if their types, shapes and bytes are.
        ensure!(tensor == after.tensor(name)?, "saving changed `{name}`");
    }
    Ok(count)
}
