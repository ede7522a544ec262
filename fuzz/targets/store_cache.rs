//! Followers on one cache, while a trainer saves and the cache's files are damaged, removed or forged.
//!
//! No read may panic. Unless a file has been changed and signed again, every snapshot is the step that was saved.

#![no_main]

#[path = "../../tests/store_folder/run.rs"]
mod run;

use std::fs;
use std::path::{Path, PathBuf};

use arbitrary::{Arbitrary, Unstructured};
use serde_json::Value;
use tensorhold::Result;
use tensorhold::embedding::{EmbeddingStore, Metric, Precision, StoreFollower, StoreSnapshot};
use tensorhold::ndarray::Array2;
use tensorhold_fuzz::{operations, scratch_folder};
use twox_hash::XxHash3_64;

use crate::run::{Run, digest_of};

#[derive(Arbitrary, Clone, Debug)]
enum Op {
    Save {
        steps: bool,
        is_full: bool,
    },
    /// Saves a step that changes one row.
    Touch(u8),
    RollBack(u8),
    Poll(bool),
    Reopen(bool),
    Remove(u8),
    /// Puts another file in the place of one. If it is `signed`, the catalog gets its checksum.
    Change {
        file: u8,
        at: u16,
        bytes: [u8; 4],
        signed: bool,
    },
    Cut(u8, u16),
    /// Replaces one of the catalog's numbers, and signs that.
    Number(u8, u8),
}

fn files(cache: &Path) -> Vec<PathBuf> {
    let list = |folder: &Path| {
        fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
    };
    let mut files = Vec::from_iter(list(cache).flat_map(|folder| list(&folder)));
    // Their names are random.
    files.sort_by_cached_key(|path| {
        (
            path.extension().map(ToOwned::to_owned),
            path.metadata().unwrap().len(),
        )
    });
    files
}

/// Returns the checksums from before and after.
fn replace(cache: &Path, file: u8, change: impl FnOnce(&mut Vec<u8>)) -> Option<[u64; 2]> {
    let files = files(cache);
    let path = files.get(usize::from(file).checked_rem(files.len())?)?;
    let mut bytes = fs::read(path).unwrap();
    let before = XxHash3_64::oneshot(&bytes);
    change(&mut bytes);
    fs::remove_file(path)
        .and_then(|()| fs::write(path, &bytes))
        .unwrap();
    Some([before, XxHash3_64::oneshot(&bytes)])
}

fn edit_numbers(cache: &Path, mut edit: impl FnMut(&mut Value)) {
    fn visit(value: &mut Value, edit: &mut impl FnMut(&mut Value)) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| visit(item, edit)),
            Value::Object(items) => items.values_mut().for_each(|item| visit(item, edit)),
            Value::Number(_) => edit(value),
            _ => {}
        }
    }
    for path in files(cache).iter().filter(|path| path.ends_with("catalog")) {
        if let Ok(mut catalog) =
            serde_json::from_slice(fs::read(path).unwrap().get(17..).unwrap_or_default())
        {
            visit(&mut catalog, &mut edit);
            let json = catalog.to_string();
            fs::write(
                path,
                format!("{:016x}\n{json}", XxHash3_64::oneshot(json.as_bytes())),
            )
            .unwrap();
        }
    }
}

fn digest(snapshot: &StoreSnapshot) -> u64 {
    let mut tables = Vec::from_iter(snapshot.tables());
    tables.sort_by_key(|table| table.name());
    digest_of(snapshot, tables)
}

fn read_everything(snapshot: &StoreSnapshot, older: &StoreSnapshot) {
    for table in snapshot.tables() {
        let asked = [snapshot.ids(table).unwrap(), Vec::from_iter(0..40)].concat();
        snapshot.lookup(table, &asked).unwrap();
        let _ = snapshot.top_k(
            table,
            Array2::ones((1, table.dim())).view(),
            3,
            Metric::Dot,
            &[],
        );
        let _ = snapshot.changes(table, older);
    }
}

fn play(ops: &[Op], precision: Precision) -> Result<()> {
    let (path, cache, run) = (
        &scratch_folder().join("model"),
        &scratch_folder().join("cache"),
        Run(16),
    );
    let _ = [path, cache].map(fs::remove_dir_all);
    let (mut store, mut folder, _) = run.save_steps(path, [5])?;
    let options = StoreFollower::options().precision(precision);
    // SAFETY: a layer is changed only by putting another file in its place.
    let open = || unsafe { options.clone().cache(cache) }.open(path);
    let (mut followers, mut is_forged, mut held) = ([open()?, open()?], false, Vec::new());
    for op in ops {
        match *op {
            Op::Save { steps, is_full } => {
                run.go_changing_to(store.snapshot().step() + 1 + u64::from(steps), &store)?;
                folder = folder.max_deltas(if is_full { 0 } else { 100 });
                folder.save(&store.snapshot())?;
            }
            Op::Touch(id) => {
                let (mut writer, table) = (store.writer(0), store.table("late")?);
                match id % 2 {
                    0 => writer.remove(&table, &[u64::from(id / 4)])?,
                    _ => writer.assign(
                        &table,
                        &[u64::from(id / 4)],
                        Array2::from_elem((1, 8), id.into()).view(),
                    )?,
                }
                writer.commit().and_then(|()| store.step())?;
                folder = folder.max_deltas(100);
                folder.save(&store.snapshot())?;
            }
            Op::RollBack(choice) => {
                let steps = folder.steps()?;
                store =
                    EmbeddingStore::restore_step(path, steps[usize::from(choice) % steps.len()])?;
            }
            Op::Poll(second) | Op::Reopen(second) => {
                let follower = &mut followers[usize::from(second)];
                let older = follower.snapshot();
                let moved = match op {
                    Op::Poll(_) => follower.poll().map(drop),
                    _ => open().map(|new| *follower = new),
                };
                read_everything(&follower.snapshot(), &older);
                if !is_forged {
                    moved?;
                    let expected = digest(&options.open(path)?.snapshot());
                    held.push((follower.snapshot(), expected));
                }
            }
            Op::Remove(file) => {
                let files = files(cache);
                usize::from(file)
                    .checked_rem(files.len())
                    .inspect(|&file| fs::remove_file(&files[file]).unwrap());
            }
            Op::Change {
                file,
                at,
                bytes,
                signed,
            } => {
                let changed = replace(cache, file, |old| {
                    let start = usize::from(at) % (old.len() + 1);
                    old[start..]
                        .iter_mut()
                        .zip(bytes)
                        .for_each(|(old, new)| *old = new);
                });
                if let Some([before, after]) = changed.filter(|_| signed) {
                    is_forged = true;
                    edit_numbers(cache, |number| {
                        if *number == before {
                            *number = after.into();
                        }
                    });
                }
            }
            Op::Cut(file, len) => drop(replace(cache, file, |old| old.truncate(len.into()))),
            Op::Number(which, new) => {
                let mut positions = 0..;
                is_forged = true;
                edit_numbers(cache, |number| {
                    if positions.next() == Some(u32::from(which)) {
                        *number = (i64::from(new.cast_signed()) as u64 >> (32 * (new % 2))).into();
                    }
                });
            }
        }
    }
    assert!(
        held.iter()
            .all(|(snapshot, expected)| digest(snapshot) == *expected)
    );
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut ops = operations(&mut Unstructured::new(bytes));
    ops.truncate(12);
    ops.push(Op::Poll(false));
    play(
        &ops,
        [Precision::F32, Precision::Int8, Precision::Int4][bytes.len() % 3],
    )
    .unwrap();
});
