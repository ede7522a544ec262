//! The store's two loaders, on a saved folder that has been damaged, or changed and signed again.
//!
//! Neither may panic or allocate far past the files' size, and an error names the folder. Damage alone may not
//! change what is loaded. What restores must be what a follower serves, and must survive a step and a save.

#![no_main]

#[path = "../../tests/store_folder/forging.rs"]
mod forging;
#[path = "../../tests/store_folder/run.rs"]
mod run;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use arbitrary::{Arbitrary, Unstructured};
use serde_json::Value;
use tensorhold::embedding::{EmbeddingStore, StoreFolder, StoreFollower};
use tensorhold::ndarray::{Array1, Axis};
use tensorhold::{Error, Result, Tensor};
use tensorhold_fuzz::{operations, scratch_folder};

use crate::run::digest;

/// A folder's files, by name.
type Files = Vec<(PathBuf, Vec<u8>)>;

/// For each version of the format, the files of its fixture, and the digests of its saves.
static FIXTURES: LazyLock<[(Files, [u64; 3]); 2]> = LazyLock::new(|| {
    ["1", "2"].map(|version| {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../tests/store_folder/fixtures")
            .join(version);
        let files = fs::read_dir(&fixture).unwrap().map(Result::unwrap);
        let mut files = Vec::from_iter(
            files.map(|file| (file.file_name().into(), fs::read(file.path()).unwrap())),
        );
        files.sort();
        (
            files,
            [3, 6, 9].map(|step| {
                digest(
                    &EmbeddingStore::restore_step(&fixture, step)
                        .unwrap()
                        .snapshot(),
                )
            }),
        )
    })
});

const VECTORS: [&str; 5] = ["ids", "removed", "steps", "waiting.ids", "waiting.steps"];

#[derive(Arbitrary, Clone, Debug)]
enum Change {
    /// Gives one of a file's vectors fewer numbers, and other ones.
    Vector {
        file: u8,
        name: u8,
        dropped: u8,
        numbers: Vec<(u8, i8)>,
    },
    /// Replaces a value in a save's list of tables, which only version 2 has.
    TableValue(u8, u16, Replacement),
    /// Replaces a value in the manifest.
    Value(u16, Replacement),
    /// Replaces some of a file's bytes, and signs nothing.
    Damage {
        file: u8,
        at: u16,
        removed: u8,
        inserted: Vec<u8>,
    },
}

#[derive(Arbitrary, Clone, Debug)]
enum Replacement {
    Small(u8),
    Large(u64),
    Float(f64),
    Text(String),
    /// Another value of the manifest.
    Copy(u16),
    /// The array without its last element.
    Shorter,
}

/// The JSON pointer of everything in `value`.
fn pointers(value: &Value, at: String, all: &mut Vec<String>) {
    match value {
        Value::Array(items) => (items.iter().enumerate())
            .for_each(|(key, item)| pointers(item, format!("{at}/{key}"), all)),
        Value::Object(items) => {
            (items.iter()).for_each(|(key, item)| pointers(item, format!("{at}/{key}"), all))
        }
        _ => {}
    }
    all.push(at);
}

fn pick<T>(items: &[T], number: impl Into<usize>) -> &T {
    &items[number.into() % items.len()]
}

fn places(value: &Value) -> Vec<String> {
    let mut all = Vec::new();
    pointers(value, String::new(), &mut all);
    all
}

impl Replacement {
    fn apply(&self, whole: &mut Value, at: u16) {
        let (old, places) = (whole.clone(), places(whole));
        let value = whole.pointer_mut(pick(&places, at).as_str()).unwrap();
        match self {
            Self::Small(number) => *value = (*number).into(),
            Self::Large(number) => *value = (*number).into(),
            Self::Float(number) => *value = (*number).into(),
            Self::Text(text) => *value = text.clone().into(),
            Self::Copy(from) => {
                *value = old.pointer(pick(&places, *from).as_str()).unwrap().clone()
            }
            Self::Shorter => drop(value.as_array_mut().map(Vec::pop)),
        }
    }
}

impl Change {
    fn apply(&self, folder: &Path, files: &Files, is_version_2: bool) {
        match self {
            Self::Vector {
                file,
                name,
                dropped,
                numbers,
            } => {
                let is_of_rows =
                    |at: &String| at.ends_with(if is_version_2 { "/rows/0" } else { "/file" });
                let files = Vec::from_iter(
                    places(&forging::chains(folder))
                        .into_iter()
                        .filter(is_of_rows),
                );
                let prefix = if is_version_2 {
                    format!("{}.", name / 64)
                } else {
                    String::new()
                };
                let (file, name): (&String, _) =
                    (pick(&files, *file), prefix + *pick(&VECTORS, *name));
                forging::edit_tensor(folder, file, &name, |old| {
                    let old = old.view::<u64>().unwrap();
                    let mut new = Array1::from_iter(
                        old.axis_iter(Axis(0))
                            .skip(usize::from(dropped / 64))
                            .map(|number| number.sum()),
                    );
                    for &(at, number) in numbers {
                        new.get_mut(usize::from(at))
                            .into_iter()
                            .for_each(|old| *old = number as u64);
                    }
                    Some(Tensor::from(new))
                });
            }
            Self::TableValue(save, at, replacement) if is_version_2 => {
                forging::edit_contents(folder, &format!("/0/{}", save % 3), |contents| {
                    replacement.apply(contents, *at)
                });
            }
            Self::TableValue(_, at, replacement) | Self::Value(at, replacement) => {
                forging::edit_manifest(folder, |chains| replacement.apply(chains, *at));
            }
            Self::Damage {
                file,
                at,
                removed,
                inserted,
            } => {
                let path = folder.join(&pick(files, *file).0);
                let mut bytes = fs::read(&path).unwrap();
                let start = usize::from(*at) % (bytes.len() + 1);
                bytes.splice(
                    start..bytes.len().min(start + usize::from(*removed)),
                    inserted.iter().copied(),
                );
                fs::write(path, bytes).unwrap();
            }
        }
    }
}

fn named<T>(loaded: Result<T>) -> Option<T> {
    loaded
        .inspect_err(|error| {
            assert!(
                error.to_string().contains("tensorhold-fuzz-"),
                "no file is named: {error}"
            )
        })
        .ok()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let folder = &scratch_folder().join("store");
    let _ = fs::remove_dir_all(folder);
    fs::create_dir(folder).unwrap();
    let is_version_2 = bytes.len() % 2 == 1;
    let (files, digests) = &FIXTURES[usize::from(is_version_2)];
    files
        .iter()
        .for_each(|(name, bytes)| fs::write(folder.join(name), bytes).unwrap());
    // A manifest that damage has cut short is skipped for the one before.
    let is_whole = |found| found == digests[2] || is_version_2 && found == digests[1];

    // In this order, each change finds what it needs still readable.
    let mut changes: Vec<Change> = operations(&mut Unstructured::new(bytes));
    changes.truncate(3);
    changes.sort_by_key(|change| match change {
        Change::Vector { .. } => 0,
        Change::TableValue(..) => 1,
        Change::Value(..) => 2,
        Change::Damage { .. } => 3,
    });
    changes
        .iter()
        .for_each(|change| change.apply(folder, files, is_version_2));
    let is_forged = changes
        .iter()
        .any(|change| !matches!(change, Change::Damage { .. }));

    let followed = named(StoreFollower::open(folder)).map(|follower| digest(&follower.snapshot()));
    assert!(is_forged || followed.is_none_or(is_whole));
    let Some(store) = named(EmbeddingStore::restore(folder)) else {
        return;
    };
    let restored = digest(&store.snapshot());
    assert!(is_forged || is_whole(restored));
    // Only a follower checks the counts of the earlier saves.
    assert!(followed.is_none_or(|followed| followed == restored));

    let (mut writer, ids) = (store.writer(0), Vec::from_iter(0..20));
    for table in store.snapshot().tables().filter(|table| table.dim() <= 64) {
        writer
            .push(table, &ids, writer.lookup(table, &ids).unwrap().view())
            .unwrap();
    }
    let stepped = writer.commit().and_then(|()| store.step());
    assert!(
        matches!(stepped, Ok(_) | Err(Error::NotFiniteEmbedding { .. })),
        "{stepped:?}"
    );
    StoreFolder::open(folder).unwrap().verify().unwrap();
    StoreFolder::open(folder)
        .unwrap()
        .save(&store.snapshot())
        .unwrap();
    assert_eq!(
        digest(&EmbeddingStore::restore(folder).unwrap().snapshot()),
        digest(&store.snapshot())
    );
});
