//! Sample tensors, scratch folders, and files built by hand.

#![allow(dead_code)] // Each binary uses some of them.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tensorhold::checkpoint::{self, Options};
use tensorhold::half::{bf16, f16};
use tensorhold::ndarray::{Array1, Array2, arr0, array};
use tensorhold::{DType, Element, Result, Snapshot, Tensor};
use zip::write::SimpleFileOptions;

pub const INDEX: &str = "model.safetensors.index.json";

/// A file's name and the options for each way to save several tensors.
pub fn kinds() -> [(&'static str, Options); 4] {
    [
        ("model.safetensors", Options::new()),
        (INDEX, Options::new().shard_bytes(40)),
        ("stored.npz", Options::new()),
        ("deflated.npz", Options::new().compress(true)),
    ]
}

/// The extremes of every element type, a scalar and an empty tensor. The fixtures hold these, so
/// they never change.
pub fn samples() -> Vec<(&'static str, Tensor)> {
    fn corners<T: Element>(min: T, max: T) -> Tensor {
        array![[min.clone(), max], [T::default(), min]].into()
    }
    macro_rules! extremes {
        ($($type:ident)*) => {
            vec![$((stringify!($type), corners($type::MIN, $type::MAX)),)*]
        };
    }
    let mut samples = extremes!(f16 bf16 f32 f64 i8 i16 i32 i64 u8 u16 u32 u64);
    samples.extend([
        ("bool", array![true, false, true].into()),
        (
            "text",
            array!["", "a\0b", "né 🦀"].mapv(String::from).into(),
        ),
        ("scalar", arr0(0.25_f32).into()),
        ("empty", Array2::<f64>::zeros((0, 3)).into()),
        ("层/名.weight", array![7_u8].into()),
    ]);
    samples
}

/// The samples that a file called `name` can hold.
pub fn samples_for(name: &str) -> Snapshot {
    let numpy = name.ends_with(".npz") || name.ends_with(".npy");
    let lacking = if numpy { DType::BF16 } else { DType::String };
    let samples = samples().into_iter();
    samples
        .filter(|(_, tensor)| tensor.dtype() != lacking)
        .collect()
}

/// Four tensors of 32 bytes that all hold `step`.
pub fn model(step: i64) -> Snapshot {
    let tensors = ["a", "b", "c", "d"].map(|name| (name, Array1::from_elem(4, step).into()));
    Snapshot::from_iter(tensors)
}

pub fn one(name: &str, tensor: impl Into<Tensor>) -> Snapshot {
    Snapshot::from_iter([(name, tensor.into())])
}

#[track_caller]
pub fn assert_same(actual: &Snapshot, expected: &Snapshot) {
    assert_eq!(
        Vec::from_iter(actual.iter()),
        Vec::from_iter(expected.iter())
    );
}

pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.join(name), bytes).unwrap();
        self.join(name)
    }

    /// Every file's name and bytes, hidden ones too.
    pub fn contents(&self) -> BTreeMap<String, Vec<u8>> {
        let entries = fs::read_dir(self.path())
            .unwrap()
            .map(|entry| entry.unwrap());
        let file = |entry: fs::DirEntry| {
            (
                entry.file_name().into_string().unwrap(),
                fs::read(entry.path()).unwrap(),
            )
        };
        // Only Unix can remove a lock file safely.
        let kept = |(name, _): &(String, _)| cfg!(unix) || !name.ends_with(".lock");
        entries.map(file).filter(kept).collect()
    }

    pub fn names(&self) -> Vec<String> {
        let entries = self.path().read_dir().unwrap().map(Result::unwrap);
        let mut names =
            Vec::from_iter(entries.map(|entry| entry.file_name().to_string_lossy().into_owned()));
        names.sort();
        names
    }
}

/// Loads `bytes` from a file called `w.bin`.
pub fn load_bytes(bytes: impl AsRef<[u8]>) -> Result<Snapshot> {
    checkpoint::load(Folder::new().write("w.bin", bytes))
}

pub fn safetensors_file(header: &str, data: &[u8]) -> Vec<u8> {
    [
        &(header.len() as u64).to_le_bytes(),
        header.as_bytes(),
        data,
    ]
    .concat()
}

/// A safetensors header with one tensor, `w`.
pub fn entry(dtype: &str, shape: &str, offsets: &str) -> String {
    format!(r#"{{"w":{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}}}}}"#)
}

pub fn npy_file(version: u8, header: &str, data: &[u8]) -> Vec<u8> {
    let length = (header.len() as u32).to_le_bytes();
    let length = &length[..if version == 1 { 2 } else { 4 }];
    [
        b"\x93NUMPY",
        &[version, 0][..],
        length,
        header.as_bytes(),
        data,
    ]
    .concat()
}

/// An npy file in version 1 and row-major order.
pub fn npy(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}\n");
    npy_file(1, &header, data)
}

pub fn zip_file(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let stored = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for (name, bytes) in members {
        archive.start_file(name, stored).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}
