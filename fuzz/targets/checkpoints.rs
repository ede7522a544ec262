//! The loaders, on any bytes as a file. The fixtures are the seeds, and lie beside the file so that
//! an index can find its shards.
//!
//! A load may not panic or allocate far past its limits. What loads must survive a save. What the
//! safetensors crate reads, we must read to the same bytes, unless we have a stated reason not to.

#![no_main]

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use safetensors::{Dtype, SafeTensors};
use tensorhold::checkpoint::Options;
use tensorhold::{DType, Error, Snapshot};

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = tensorhold_fuzz::scratch_folder();
    let fixtures = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../tests/checkpoint/fixtures/0.1"
    );
    for fixture in fs::read_dir(fixtures).unwrap().map(Result::unwrap) {
        fs::copy(fixture.path(), folder.join(fixture.file_name())).unwrap();
    }
    folder
});

fn options() -> Options {
    Options::new().max_bytes(1 << 20).max_header_bytes(1 << 20)
}

/// The bytes that `snapshot` is saved as.
fn saved(snapshot: &Snapshot, name: &str) -> Option<Vec<u8>> {
    match options().save(snapshot, FOLDER.join(name)) {
        Ok(()) => Some(fs::read(FOLDER.join(name)).unwrap()),
        Err(Error::Checkpoint { .. }) => None, // The format cannot hold it.
        Err(other) => panic!("{other}"),
    }
}

fn survives_a_save(snapshot: &Snapshot) {
    let has_text = snapshot
        .iter()
        .any(|(_, tensor)| tensor.dtype() == DType::String);
    let name = if has_text {
        "saved.npz"
    } else {
        "saved.safetensors"
    };
    // Comparing bytes lets a NaN equal itself.
    if let Some(bytes) = saved(snapshot, name) {
        let again = options().load(FOLDER.join(name)).unwrap();
        assert_eq!(saved(&again, name), Some(bytes));
    }
}

fn agrees(theirs: &SafeTensors<'_>, ours: &Snapshot) {
    let bytes = saved(ours, "saved.safetensors").expect("it came from that format");
    let ours = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(ours.len(), theirs.len());
    for (name, theirs) in theirs.iter() {
        let ours = ours.tensor(name).unwrap();
        assert_eq!(
            (ours.dtype(), ours.shape()),
            (theirs.dtype(), theirs.shape())
        );
        let flag = |&byte| {
            if ours.dtype() == Dtype::BOOL {
                u8::from(byte != 0)
            } else {
                byte
            }
        };
        assert!(
            theirs
                .data()
                .iter()
                .map(flag)
                .eq(ours.data().iter().copied())
        );
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = FOLDER.join("input");
    fs::write(&path, bytes).unwrap();
    match (options().load(&path), SafeTensors::deserialize(bytes)) {
        (Ok(ours), Ok(theirs)) => agrees(&theirs, &ours),
        (Ok(ours), Err(_)) => survives_a_save(&ours),
        (Err(error), theirs) => {
            let said = error.to_string();
            assert!(
                said.contains("tensorhold-fuzz-"),
                "no file is named: {said}"
            );
            let reasons = [
                "a tensor cannot have",
                "comes twice",
                "skip_checksums",
                "max_axes",
                "too large for any file",
            ];
            assert!(
                theirs.is_err() || reasons.iter().any(|reason| said.contains(reason)),
                "{said}"
            );
        }
    }
});
