//! When a save is a delta, what it has, and what is kept.

use std::fs;
use std::ops::Range;

use tensorhold::embedding::{EmbeddingStore, SaveReport, StoreFolder, TableConfig};
use tensorhold::ndarray::{Array2, arr0};
use tensorhold::{Error, Result, Snapshot};

use crate::common::message;
use crate::run::{Run, digest};
use crate::support::Folder;

fn store(dim: usize) -> EmbeddingStore {
    let store = EmbeddingStore::new(1);
    store.add_table("items", TableConfig::new(dim)).unwrap();
    store
}

fn change(store: &EmbeddingStore, assigned: Range<u64>, removed: Range<u64>) -> Result<()> {
    let (table, ids, mut writer) = (
        store.table("items")?,
        Vec::from_iter(assigned),
        store.writer(0),
    );
    writer.assign(&table, &ids, Array2::ones((ids.len(), table.dim())).view())?;
    writer.remove(&table, &Vec::from_iter(removed))?;
    writer.commit().and_then(|()| store.step()).map(drop)
}

fn save(folder: &mut StoreFolder, store: &EmbeddingStore) -> Result<(bool, usize, usize)> {
    let SaveReport {
        is_full,
        rows,
        removed,
        ..
    } = folder.save(&store.snapshot())?;
    Ok((is_full, rows, removed))
}

#[test]
fn a_delta_has_only_what_changed() -> Result<()> {
    let (path, store) = (Folder::new(), store(2));
    let mut folder = StoreFolder::open(path.join("new/folder"))?;
    change(&store, 0..100, 0..0)?;
    store.step_with(Snapshot::from_iter([("w", arr0(1.0_f32).into())]))?;
    assert_eq!(save(&mut folder, &store)?, (true, 100, 0));

    // Of the ids that go, 0 and 1 come back, and 2 goes twice.
    change(&store, 98..103, 0..5)?;
    change(&store, 0..3, 0..0)?;
    change(&store, 0..0, 2..3)?;
    assert_eq!(save(&mut folder, &store)?, (false, 7, 3));
    store.step()?;
    assert_eq!(folder.save(&store.snapshot())?.bytes, 0);
    assert_eq!(
        digest(&EmbeddingStore::restore(path.join("new/folder"))?.snapshot()),
        digest(&store.snapshot())
    );
    Ok(())
}

#[test]
fn retention_keeps_whole_chains_and_only_their_files() -> Result<()> {
    for (keep_older, kept) in [(0, 7..9), (1, 4..9), (5, 1..9)] {
        let (path, store) = (Folder::new(), store(1));
        path.write("notes-0123456789abcdef-dense.safetensors", "someone else's");
        let mut folder = StoreFolder::open(path.path())?
            .max_deltas(2)
            .keep_older(keep_older);
        for step in 1..9 {
            change(&store, step..step + 1, 0..0)?;
            assert_eq!(save(&mut folder, &store)?.0, step % 3 == 1);
        }
        assert_eq!(folder.steps()?, Vec::from_iter(kept.clone()));
        assert_eq!(
            path.names().len(),
            2 * kept.clone().count() + 4,
            "{:?}",
            path.names()
        );
        for step in kept {
            let restored = EmbeddingStore::restore_step(path.path(), step)?;
            assert_eq!(
                restored.snapshot().ids(&restored.table("items")?)?,
                Vec::from_iter(1..=step)
            );
        }
        assert!(
            message(EmbeddingStore::restore_step(path.path(), 9))
                .contains("no save of step 9, only of [")
        );
        let (refusal, steps) = (
            EmbeddingStore::restore_step(path.path(), 9),
            folder.steps()?,
        );
        assert!(
            matches!(refusal, Err(Error::NoSuchSave { step: Some(9), kept, .. }) if kept == steps)
        );
    }
    Ok(())
}

#[test]
fn deltas_that_add_up_to_the_table_call_for_a_full_save() -> Result<()> {
    let (path, store) = (Folder::new(), store(1000));
    let mut folder = StoreFolder::open(path.path())?;
    change(&store, 0..500, 0..0)?;
    for is_full in [true, false, false, false, true] {
        change(&store, 0..200, 0..0)?;
        assert_eq!(save(&mut folder, &store)?.0, is_full);
    }
    Ok(())
}

#[test]
fn dense_weights_count_towards_a_full_save() -> Result<()> {
    let (path, store) = (Folder::new(), store(1));
    let mut folder = StoreFolder::open(path.path())?;
    for is_full in [true, false, true] {
        store.step_with(Snapshot::from_iter([(
            "w",
            Array2::<f32>::zeros((600, 600)).into(),
        )]))?;
        assert_eq!(save(&mut folder, &store)?.0, is_full);
    }
    Ok(())
}

#[test]
fn a_broken_chain_displaces_no_whole_one_and_a_deleted_folder_is_made_again() -> Result<()> {
    let (path, store) = (Folder::new(), store(1));
    let mut folder = StoreFolder::open(path.path())?.max_deltas(0);
    for step in 1..=3 {
        change(&store, step..step + 1, 0..0)?;
        save(&mut folder, &store)?;
        if step == 2 {
            path.write(&path.names()[2], "cut short");
        }
    }
    assert_eq!(folder.steps()?, [1, 2, 3]);
    fs::remove_dir_all(path.path()).unwrap();
    save(&mut folder, &store)?;
    assert_eq!(folder.steps()?, [3]);
    Ok(())
}

#[test]
fn the_log_of_removals_is_bounded_and_its_overflow_calls_for_a_full_save() -> Result<()> {
    let (path, store) = (Folder::new(), store(1));
    let (mut folder, size) = (StoreFolder::open(path.path())?, 17_000);
    change(&store, 0..4 * size, 0..0)?;
    save(&mut folder, &store)?;
    let remove = |part: u64| change(&store, 0..0, part * size..(part + 1) * size);
    remove(0)?;
    let mut other = StoreFolder::open(path.join("other"))?;
    save(&mut other, &store)?;
    (1..3).try_for_each(remove)?;

    assert_eq!(save(&mut other, &store)?, (false, 0, 2 * size as usize));
    assert_eq!(save(&mut folder, &store)?, (true, size as usize, 0));
    Ok(())
}

#[test]
fn a_delta_needs_a_base_that_the_store_went_on_from() -> Result<()> {
    let (path, run) = (Folder::new(), Run(16));
    let (first, mut folder, _) = run.save_steps(path.path(), [1, 2])?;
    let mut is_full = |snapshot| {
        folder = folder.clone().overwrite(true);
        let is_full = folder.save(&snapshot).unwrap().is_full;
        assert_eq!(
            digest(&EmbeddingStore::restore(path.path()).unwrap().snapshot()),
            digest(&snapshot)
        );
        is_full
    };
    let [resumed, twin] = [(); 2].map(|()| EmbeddingStore::restore(path.path()).unwrap());
    let (old, earlier) = (
        resumed.snapshot(),
        EmbeddingStore::restore_step(path.path(), 1)?,
    );
    run.step(&resumed)?;
    assert!(!is_full(resumed.snapshot()));
    assert!(is_full(old), "an older step");
    for store in [&twin, &earlier, &first, &resumed] {
        (0..2).try_for_each(|_| store.step().map(drop))?;
        assert!(is_full(store.snapshot()));
    }

    let fewer_tables = resumed.snapshot();
    resumed.add_table("more", TableConfig::new(1))?;
    assert!(!is_full(resumed.snapshot()));
    assert!(is_full(fewer_tables));
    path.names()
        .iter()
        .filter(|name| name.contains("-rows-"))
        .for_each(|name| fs::remove_file(path.join(name)).unwrap());
    assert!(is_full(resumed.snapshot()), "the base has lost a file");
    Ok(())
}

#[test]
fn the_defaults_never_take_more_disk_than_seven_full_saves() -> Result<()> {
    let (path, store) = (Folder::new(), store(1000));
    let mut folder = StoreFolder::open(path.path())?;
    change(&store, 0..300, 0..0)?;
    let (full, mut most) = (folder.save(&store.snapshot())?.bytes, 0);
    // Deltas of nearly the whole table are the worst case.
    for _ in 0..9 {
        change(&store, 0..298, 0..0)?;
        let before: usize = path.contents().values().map(Vec::len).sum();
        most = most.max(before as u64 + folder.save(&store.snapshot())?.bytes);
    }
    assert!((6 * full..=7 * full).contains(&most), "{most} of {full}");
    Ok(())
}
