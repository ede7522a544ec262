//! Followers that share a cache serve the trainer's rows, whatever happens to the cache.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use tensorhold::Result;
use tensorhold::embedding::{
    EmbeddingStore, FollowerOptions, Metric, Precision, StoreFolder, StoreFollower, StoreSnapshot,
    TableConfig,
};
use tensorhold::ndarray::Array2;

use crate::common::while_repeating;
use crate::run::{Run, digest, digest_of};
use crate::support::Folder;

#[allow(unsafe_code)]
pub fn cached(cache: &Folder) -> FollowerOptions {
    // SAFETY: the tests damage a file only by putting another in its place.
    unsafe { StoreFollower::options().cache(cache.path()) }
}

fn layers(cache: &Folder) -> BTreeSet<PathBuf> {
    let files = cache
        .names()
        .into_iter()
        .flat_map(|name| cache.join(&name).read_dir().unwrap());
    let paths = files.map(|file| file.unwrap().path());
    paths
        .filter(|path| path.extension().is_some_and(|end| end == "rows"))
        .collect()
}

fn replace(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::remove_file(path)
        .and_then(|()| fs::write(path, bytes))
        .unwrap();
}

/// A digest that does not depend on the order in which a follower met the tables.
fn by_name(snapshot: &StoreSnapshot) -> u64 {
    let mut tables = Vec::from_iter(snapshot.tables());
    tables.sort_by_key(|table| table.name());
    digest_of(snapshot, tables)
}

#[test]
fn followers_at_any_pace_serve_saved_steps_through_changes_full_saves_and_a_rollback() -> Result<()>
{
    let (path, cache, run) = (Folder::new(), Folder::new(), Run(60));
    let (mut store, folder, _) = run.save_steps(path.path(), [0])?;
    let (mut folder, mut held) = (folder.max_deltas(7), Vec::new());
    let followers = [1, 2, 5].map(|pace| (pace, cached(&cache).open(path.path()).unwrap()));
    for turn in 1..=60 {
        if turn % 25 == 0 {
            store = EmbeddingStore::restore_step(path.path(), folder.steps()?[1])?;
        }
        run.go_changing_to(store.snapshot().step() + 1, &store)?;
        folder.save(&store.snapshot())?;
        for (_, follower) in followers.iter().filter(|(pace, _)| turn % pace == 0) {
            assert!(follower.poll()? && !follower.poll()?);
            held.push((follower.snapshot(), by_name(&store.snapshot())));
        }
        assert!(layers(&cache).len() <= 2 * store.snapshot().tables().len());
    }
    assert!(
        held.iter()
            .all(|(snapshot, expected)| by_name(snapshot) == *expected)
    );
    Ok(())
}

#[test]
fn readers_see_only_saved_steps_while_two_followers_take_turns_to_build() -> Result<()> {
    let (path, cache, run) = (Folder::new(), Folder::new(), Run(60));
    let (_, _, digests) = run.save_steps(Folder::new().path(), 0..30)?;
    let (store, folder, _) = run.save_steps(path.path(), [0])?;
    let (mut folder, followers) = (
        folder.max_deltas(2).keep_older(0),
        [
            cached(&cache).open(path.path())?,
            cached(&cache).open(path.path())?,
        ],
    );
    let work = |thread: usize| {
        let (follower, digests, mut last) = (&followers[thread % 2], &digests, 0);
        move || {
            if thread < 2 {
                follower.poll()?;
            }
            let snapshot = follower.snapshot();
            assert!(snapshot.step() >= std::mem::replace(&mut last, snapshot.step()));
            assert_eq!(digest(&snapshot), digests[snapshot.step() as usize]);
            Ok(())
        }
    };
    while_repeating(3, work, || {
        (1..30).try_for_each(|_| {
            run.step(&store)
                .and_then(|()| folder.save(&store.snapshot()))
                .map(drop)
        })
    })?;
    followers[1].poll()?;
    assert_eq!(digest(&followers[1].snapshot()), digests[29]);
    Ok(())
}

#[test]
fn a_large_table_gets_overlays_and_then_new_bases_a_part_at_a_time() -> Result<()> {
    let (path, cache, store, mut random) = (
        Folder::new(),
        Folder::new(),
        EmbeddingStore::new(1),
        fastrand::Rng::with_seed(1),
    );
    let (table, mut folder) = (
        store.add_table("items", TableConfig::new(1024))?,
        StoreFolder::open(path.path())?,
    );
    let (follower, query) = (
        cached(&cache).open(path.path())?,
        Array2::from_elem((1, 1024), 1.0),
    );
    let (mut before, mut sizes) = (None, BTreeSet::new());
    for turn in 0..14 {
        let mut ids = |count| Vec::from_iter((0..count).map(|_| random.u64(..3500)));
        let (assigned, removed) = (
            if turn == 0 {
                Vec::from_iter(0..3200)
            } else {
                ids(60)
            },
            ids(20),
        );
        let mut writer = store.writer(0);
        writer.assign(
            &table,
            &assigned,
            Array2::from_shape_fn((assigned.len(), 1024), |(row, _)| (row * turn) as f32).view(),
        )?;
        writer.remove(&table, &removed)?;
        writer.commit().and_then(|()| store.step())?;
        folder
            .save(&store.snapshot())
            .and_then(|_| follower.poll())?;

        let (ours, theirs, served) = (
            follower.snapshot(),
            store.snapshot(),
            follower.table("items")?,
        );
        let asked = [assigned, removed, ids(100)].concat();
        assert_eq!(
            (ours.ids(&served)?, ours.lookup(&served, &asked)?),
            (theirs.ids(&table)?, theirs.lookup(&table, &asked)?)
        );
        if let Some((our_last, their_last)) = before
            .replace((ours.clone(), theirs.clone()))
            .filter(|_| turn % 6 == 1)
        {
            assert_eq!(
                ours.changes(&served, &our_last)?,
                theirs.changes(&table, &their_last)?
            );
            assert_eq!(
                ours.top_k(&served, query.view(), 300, Metric::Dot, &[])?,
                theirs.top_k(&table, query.view(), 300, Metric::Dot, &[])?
            );
        }
        sizes.insert(layers(&cache).len());
        assert!(ours.stats(&served).bytes < 3200 * 4096 * 5 / 4);
    }
    assert!(
        sizes.first() == Some(&4) && sizes.last() == Some(&8),
        "{sizes:?}"
    );
    Ok(())
}

#[test]
fn a_second_follower_reads_no_rows_of_the_saves_and_writes_none() -> Result<()> {
    let (path, cache) = (Folder::new(), Folder::new());
    let (_, _, digests) = Run(60).save_steps(path.path(), [3, 5, 7])?;
    drop(cached(&cache).open(path.path())?);
    let before = layers(&cache);
    path.names()
        .iter()
        .filter(|name| name.contains("-rows-"))
        .for_each(|name| drop(path.write(name, "")));
    assert_eq!(
        digest(&cached(&cache).open(path.path())?.snapshot()),
        digests[2]
    );
    assert_eq!(layers(&cache), before);
    Ok(())
}

#[test]
fn any_file_that_is_damaged_cut_or_missing_is_rebuilt() -> Result<()> {
    let (path, cache, run) = (Folder::new(), Folder::new(), Run(60));
    let (store, mut folder, _) = run.save_steps(path.path(), [7])?;
    let running = cached(&cache).open(path.path())?;
    let catalog = cache.join(&cache.names()[0]).join("catalog");
    for turn in 0..40 {
        let files = Vec::from_iter(layers(&cache).into_iter().chain([catalog.clone()]));
        let (file, held) = (
            &files[turn % files.len()],
            (running.snapshot(), digest(&store.snapshot())),
        );
        match turn % 5 {
            0 | 1 => replace(file, |bytes| {
                let place = turn * 37 % bytes.len();
                bytes[place] ^= 4;
            }),
            2 => replace(file, |bytes| bytes.truncate(bytes.len() / 2)),
            3 => fs::remove_file(file).unwrap(),
            _ => fs::remove_dir_all(cache.path()).unwrap(),
        }
        if turn % 2 == 0 {
            assert_eq!(
                digest(&cached(&cache).open(path.path())?.snapshot()),
                held.1
            );
        }
        run.step(&store)?;
        folder
            .save(&store.snapshot())
            .and_then(|_| running.poll())?;
        assert_eq!(
            (digest(&running.snapshot()), digest(&held.0)),
            (digest(&store.snapshot()), held.1)
        );
    }
    Ok(())
}

#[test]
fn other_models_and_precisions_never_meet_and_unused_folders_go() -> Result<()> {
    let (paths, cache) = ([Folder::new(), Folder::new()], Folder::new());
    let digests = [
        Run(16).save_steps(paths[0].path(), [7])?.2,
        Run(20).save_steps(paths[1].path(), [7])?.2,
    ];
    let small = cached(&cache)
        .precision(Precision::Int4)
        .open(paths[0].path())?;
    let followers = [
        cached(&cache).open(paths[0].path())?,
        cached(&cache).open(paths[1].path())?,
    ];
    assert_eq!(
        followers
            .each_ref()
            .map(|follower| vec![digest(&follower.snapshot())]),
        digests
    );
    assert_eq!(cache.names().len(), 3);

    // Another run takes the first folder, with the same tables at the same step.
    drop((small, followers));
    cache.write("notes.txt", "not ours");
    let (_, _, replaced) = Run(24).save_steps(paths[0].path(), [7])?;
    assert_eq!(
        digest(&cached(&cache).open(paths[0].path())?.snapshot()),
        replaced[0]
    );
    assert_eq!(cache.names().len(), 3);
    assert!(cache.join("notes.txt").exists());
    Ok(())
}

#[test]
fn a_folder_whose_removal_was_cut_short_goes_and_a_namesake_stays() -> Result<()> {
    let (path, cache) = (Folder::new(), Folder::new());
    Run(16).save_steps(path.path(), [7])?;
    drop(
        cached(&cache)
            .precision(Precision::Int4)
            .open(path.path())?,
    );
    let name = cache.names().remove(0);
    fs::remove_file(cache.join(&name).join("users.lock")).unwrap();
    let namesake = cache.join(&format!("{}notes-of-someone", &name[..name.len() - 16]));
    fs::create_dir(&namesake).unwrap();

    cached(&cache).open(path.path())?;
    assert!(!cache.join(&name).exists());
    assert_eq!(namesake.read_dir().unwrap().count(), 0);
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn a_poll_and_not_a_reader_unmaps_a_file_that_has_been_replaced() -> Result<()> {
    let (path, cache, run) = (Folder::new(), Folder::new(), Run(16));
    let (store, mut folder, _) = run.save_steps(path.path(), [7])?;
    let follower = cached(&cache).open(path.path())?;
    let removed_but_mapped = || {
        let (maps, name) = (
            fs::read_to_string("/proc/self/maps").unwrap(),
            cache.names().remove(0),
        );
        maps.lines()
            .filter(|line| line.contains(&name) && line.ends_with("(deleted)"))
            .count()
    };
    let (held, files) = (follower.snapshot(), layers(&cache));
    files.iter().for_each(|file| replace(file, |_| ()));
    run.step(&store)?;
    folder
        .save(&store.snapshot())
        .and_then(|_| follower.poll())?;

    drop(held);
    assert_eq!(removed_but_mapped(), files.len());
    follower.poll()?;
    assert_eq!(removed_but_mapped(), 0);
    Ok(())
}

#[test]
#[cfg(unix)]
fn its_files_are_private_and_a_cache_that_is_a_file_is_named() -> Result<()> {
    use std::os::unix::fs::PermissionsExt;

    use crate::common::message;

    let (path, cache) = (Folder::new(), Folder::new());
    Run(16).save_steps(path.path(), [7])?;
    cached(&cache).open(path.path())?;
    let folder = cache.join(&cache.names()[0]);
    let mut paths = folder
        .read_dir()
        .unwrap()
        .map(|file| file.unwrap().path())
        .chain([folder.clone()]);
    assert!(paths.all(|path| path.metadata().unwrap().permissions().mode() & 0o077 == 0));

    fs::remove_dir_all(cache.path())
        .and_then(|()| fs::write(cache.path(), ""))
        .unwrap();
    assert!(message(cached(&cache).open(path.path())).contains(cache.path().to_str().unwrap()));
    fs::remove_file(cache.path()).unwrap();
    Ok(())
}
