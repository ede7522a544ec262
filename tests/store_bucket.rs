//! A store's folder on a mounted bucket. The bucket's rules hold for the whole process, so these tests have a binary of
//! their own, and take turns.

#![cfg(all(target_os = "linux", target_env = "gnu"))]

#[path = "common/bucket.rs"]
mod bucket;
#[path = "common/mod.rs"]
mod common;
#[path = "store_folder/run.rs"]
mod run;

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use tempfile::TempDir;
use tensorhold::embedding::{EmbeddingStore, StoreFolder, StoreFollower, TableConfig};
use tensorhold::ndarray::Array2;
use tensorhold::{Error, Result, checkpoint};

use crate::run::{Run, digest};

fn mount() -> (MutexGuard<'static, ()>, TempDir, PathBuf) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = scratch.path().join("bucket");
    fs::create_dir(&path).unwrap();
    (turn, scratch, path)
}

fn on_another_mount<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

fn restored(path: &Path) -> u64 {
    on_another_mount(|| digest(&EmbeddingStore::restore(path).unwrap().snapshot()))
}

#[test]
fn the_stand_in_keeps_a_buckets_rules() {
    let (_turn, _scratch, path) = mount();
    let (name, later) = (path.join("a"), path.join("later"));
    let mut file = File::create(&name).unwrap();
    file.write_all(b"x").unwrap();
    assert!(file.rewind().is_err() && file.lock().is_err() && !name.exists());
    file.sync_data().unwrap();
    assert!(file.write_all(b"y").is_err());
    drop(file);
    assert!(name.exists() && File::create(&name).is_err() && fs::rename(&name, &later).is_err());

    assert!(!later.exists());
    on_another_mount(|| fs::write(&later, "x").unwrap());
    assert!(!later.exists() && fs::read_dir(&path).unwrap().count() == 2 && later.exists());
}

#[test]
fn a_run_is_saved_resumed_and_followed_from_other_mounts() -> Result<()> {
    let ((_turn, _scratch, path), run) = (mount(), Run(60));
    let follower = StoreFollower::open(&path)?;
    let mut store = run.start()?;
    run.go_to(5, &store)?;
    for leg in 0..4 {
        on_another_mount(|| {
            let mut folder = StoreFolder::open(&path)?.max_deltas(6);
            (0..5).try_for_each(|_| {
                run.step(&store)
                    .and_then(|()| folder.save(&store.snapshot()))
                    .map(drop)
            })
        })?;
        // Its mount remembers that the next manifest is missing, until a poll lists the folder.
        assert!((0..4).any(|_| follower.poll().unwrap()), "leg {leg}");
        assert_eq!(digest(&follower.snapshot()), digest(&store.snapshot()));
        assert!(!follower.poll()?);
        store = on_another_mount(|| EmbeddingStore::restore(&path))?;
    }
    let unbroken = run.start()?;
    run.go_to(25, &unbroken)?;
    assert_eq!(digest(&store.snapshot()), digest(&unbroken.snapshot()));
    let report = StoreFolder::open(&path)?.verify()?;
    assert!(report.damaged.is_empty() && report.sound_steps == Vec::from_iter(13..=25));
    Ok(())
}

#[test]
fn large_files_and_exports_are_written_from_front_to_back() -> Result<()> {
    let ((_turn, _scratch, path), store) = (mount(), EmbeddingStore::new(1));
    let (table, mut folder) = (
        store.add_table("items", TableConfig::new(1024))?,
        StoreFolder::open(&path)?,
    );
    folder.save(&store.snapshot())?;
    // The first export is of a new file, and the second replaces it.
    for rows in [3, 4500] {
        let (mut writer, ids) = (store.writer(0), Vec::from_iter(0..rows));
        writer.assign(&table, &ids, Array2::ones((ids.len(), 1024)).view())?;
        writer.commit().and_then(|()| store.step())?;
        let refusals = bucket::REFUSALS.load(SeqCst);
        folder.save(&store.snapshot())?;
        assert_eq!(bucket::REFUSALS.load(SeqCst), refusals);

        store
            .snapshot()
            .export_to(&table, path.join("items.safetensors"))?;
        let exported = checkpoint::load(path.join("items.safetensors"))?;
        assert_eq!(exported.get("weights")?.shape(), [ids.len(), 1024]);
    }
    assert!(
        fs::read_dir(&path).unwrap().all(|file| !file
            .unwrap()
            .file_name()
            .to_string_lossy()
            .starts_with('.'))
    );
    Ok(())
}

#[test]
fn a_folder_of_version_1_moves_on_under_a_follower() -> Result<()> {
    let ((_turn, _scratch, path), run) = (mount(), Run(16));
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/store_folder/fixtures/1");
    for file in fs::read_dir(fixture).unwrap().flatten() {
        fs::write(path.join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
    let (follower, store) = (StoreFollower::open(&path)?, EmbeddingStore::restore(&path)?);
    run.step(&store)?;
    on_another_mount(|| StoreFolder::open(&path)?.save(&store.snapshot()))?;
    assert!((0..4).any(|_| follower.poll().unwrap()));
    assert_eq!(
        [digest(&follower.snapshot()), restored(&path)],
        [digest(&store.snapshot()); 2]
    );
    Ok(())
}

#[test]
fn a_successor_takes_over_at_any_point_of_the_old_copys_save() -> Result<()> {
    let (run, points) = (Run(16), ["-rows-", "-tables", "manifest-"]);
    // Four saves remove every manifest that the old copy has seen.
    for (point, last_close_wins, saves) in points
        .into_iter()
        .flat_map(|point| [(point, false, 1), (point, true, 1), (point, false, 4)])
    {
        let (_turn, _scratch, path) = mount();
        let (old, folder, _) = run.save_steps(&path, [1, 2])?;
        let successor = on_another_mount(|| EmbeddingStore::restore(&path))?;
        run.go_to(5, &successor)?;
        run.go_to(3, &old)?;
        let (snapshot, there) = (successor.snapshot(), path.clone());
        let take_over = move || {
            on_another_mount(|| {
                let mut folder = StoreFolder::open(there).unwrap();
                (0..saves).for_each(|_| _ = folder.save(&snapshot).unwrap());
            })
        };
        bucket::BEFORE_CLOSING.set(Some((point, Box::new(take_over))));
        bucket::LAST_CLOSE_WINS.store(last_close_wins, SeqCst);
        let saved = folder.max_deltas(0).keep_older(0).save(&old.snapshot());
        bucket::LAST_CLOSE_WINS.store(false, SeqCst);

        assert!(
            matches!(saved, Err(Error::FolderInUse { .. })),
            "{point}: {saved:?}"
        );
        assert_eq!(restored(&path), digest(&successor.snapshot()), "{point}");
        assert!(
            on_another_mount(|| StoreFolder::open(&path)?.verify())?
                .damaged
                .is_empty()
        );
    }
    Ok(())
}

/// Makes this thread's next save, which is of `step`, fail once it has created its manifest. Then it calls `next`.
fn spoil_the_next_save(path: &Path, step: u64, next: impl FnOnce() + 'static) {
    let (path, start) = (path.to_owned(), format!("{step:012}"));
    let remove_its_rows = move || {
        for file in fs::read_dir(path).unwrap().flatten() {
            if file.file_name().to_string_lossy().starts_with(&start) {
                fs::remove_file(file.path()).unwrap();
            }
        }
        next();
    };
    bucket::BEFORE_CLOSING.set(Some(("-tables", Box::new(remove_its_rows))));
}

#[test]
fn a_save_that_fails_leaves_a_rivals_manifest_of_the_same_number() -> Result<()> {
    let ((_turn, _scratch, path), run) = (mount(), Run(16));
    let (store, mut folder, _) = run.save_steps(&path, [1, 2])?;
    run.step(&store)?;
    let earlier = store.snapshot();
    run.step(&store)?;
    let (later, mut rivals_folder) = (store.snapshot(), folder.clone());
    let rival = move || on_another_mount(|| _ = rivals_folder.save(&later).unwrap());
    spoil_the_next_save(&path, 3, || {
        bucket::BEFORE_CLOSING.set(Some(("manifest-", Box::new(rival))));
    });
    assert!(folder.save(&earlier).is_err());
    assert_eq!(restored(&path), digest(&store.snapshot()));
    Ok(())
}

#[test]
fn a_save_that_replaces_a_claim_does_not_take_effect_without_its_files() -> Result<()> {
    let ((_turn, _scratch, path), run) = (mount(), Run(16));
    let (old, folder, digests) = run.save_steps(&path, [1, 2])?;
    let successor = on_another_mount(|| EmbeddingStore::restore(&path))?;
    run.go_to(5, &successor)?;
    run.go_to(3, &old)?;
    let (snapshot, there) = (successor.snapshot(), path.clone());
    let only_claim = move || {
        on_another_mount(|| {
            spoil_the_next_save(&there, 5, || {});
            assert!(StoreFolder::open(&there).unwrap().save(&snapshot).is_err());
        });
    };
    bucket::BEFORE_CLOSING.set(Some(("manifest-", Box::new(only_claim))));
    bucket::LAST_CLOSE_WINS.store(true, SeqCst);
    let saved = folder.max_deltas(0).keep_older(0).save(&old.snapshot());
    bucket::LAST_CLOSE_WINS.store(false, SeqCst);

    assert!(matches!(saved, Err(Error::FolderInUse { .. })), "{saved:?}");
    assert_eq!(restored(&path), digests[1]);
    Ok(())
}

#[test]
fn an_export_that_loses_its_name_leaves_the_winners_file() -> Result<()> {
    let ((_turn, _scratch, path), store) = (mount(), EmbeddingStore::new(1));
    let table = store.add_table("items", TableConfig::new(1))?;
    let name = path.join("items.safetensors");
    let there = name.clone();
    let rival = move || on_another_mount(|| fs::write(there, "the rival's").unwrap());
    bucket::BEFORE_CLOSING.set(Some(("items", Box::new(rival))));
    assert!(store.snapshot().export_to(&table, &name).is_err());
    assert_eq!(fs::read(name).unwrap(), b"the rival's");
    Ok(())
}

#[test]
fn idle_polls_list_no_more_files_after_many_saves_than_after_a_few() -> Result<()> {
    let ((_turn, _scratch, path), store) = (mount(), EmbeddingStore::new(1));
    let tables = (0..20).map(|number| store.add_table(&format!("t{number}"), TableConfig::new(1)));
    let (tables, mut folder) = (
        tables.collect::<Result<Vec<_>>>()?,
        StoreFolder::open(&path)?,
    );
    for _ in 0..100 {
        let mut writer = store.writer(0);
        tables
            .iter()
            .try_for_each(|table| writer.push(table, &[7], Array2::ones((1, 1)).view()))?;
        writer.commit().and_then(|()| store.step())?;
        folder.save(&store.snapshot())?;
    }
    // Each save has a file of rows and a list of tables. Then there are two manifests and `store.json`.
    let (follower, files) = (
        StoreFollower::open(&path)?,
        fs::read_dir(&path).unwrap().count(),
    );
    assert_eq!(files, 2 * 100 + 3);

    let before = bucket::LISTINGS.load(SeqCst);
    assert!((0..1000).all(|_| !follower.poll().unwrap()));
    let listed = (bucket::LISTINGS.load(SeqCst) - before) * files;
    assert!((1..=16 * 1000).contains(&listed), "{listed}");
    Ok(())
}
