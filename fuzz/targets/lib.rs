//! What the fuzz targets share: decoding bytes into a run of operations.
//!
//! A fuzz build has 4-bit hashes and two-way nodes, so a few keys are enough to collide, split and
//! shrink. Deferred frees look like leaks to LeakSanitizer, so subjects count their values instead.

use std::path::PathBuf;
use std::{env, fs, process};

use arbitrary::Unstructured;
use tensorhold_reference::{Input, Subject, compare};

/// A folder of this process's own, whose name has `tensorhold-fuzz-`.
pub fn scratch_folder() -> PathBuf {
    let parent = env::var_os("SCRATCH").map_or_else(env::temp_dir, PathBuf::from);
    let folder = parent.join(format!("tensorhold-fuzz-{}", process::id()));
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// Decodes operations until the bytes run out.
pub fn operations<Op: Input>(bytes: &mut Unstructured<'_>) -> Vec<Op> {
    std::iter::from_fn(|| (!bytes.is_empty()).then(|| bytes.arbitrary().ok())?).collect()
}

/// Decodes a setup and operations, and compares every answer with the reference model's.
pub fn run<S: Subject>(bytes: &[u8]) {
    let mut bytes = Unstructured::new(bytes);
    if let Ok(setup) = bytes.arbitrary() {
        compare::<S>(&setup, &operations(&mut bytes));
    }
}
