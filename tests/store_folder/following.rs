//! A follower serves saved steps, whole, whatever happens to the folder.

use std::fs;

use tensorhold::embedding::{EmbeddingStore, StoreFolder, StoreFollower, TableConfig};
use tensorhold::{Error, Result};

use crate::common::{message, while_repeating};
use crate::run::{Run, digest};
use crate::support::Folder;

#[test]
fn readers_see_only_saved_steps_while_retention_removes_files_under_the_follower() -> Result<()> {
    let (path, run) = (Folder::new(), Run(60));
    let (_, _, digests) = run.save_steps(Folder::new().path(), 0..30)?;
    let (store, folder, _) = run.save_steps(path.path(), [0])?;
    let (mut folder, follower) = (
        folder.max_deltas(2).keep_older(0),
        StoreFollower::open(path.path())?,
    );
    let work = |thread| {
        let (follower, digests, path) = (&follower, &digests, path.path());
        move || {
            let snapshot = match thread {
                0 => follower.poll().map(|_| follower.snapshot())?,
                1 => EmbeddingStore::restore(path)?.snapshot(),
                _ => follower.snapshot(),
            };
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
    follower.poll()?;
    assert_eq!(digest(&follower.snapshot()), digests[29]);
    Ok(())
}

#[test]
fn it_waits_for_the_first_save_and_its_handles_outlast_full_saves() -> Result<()> {
    let (path, run) = (Folder::new(), Run(60));
    assert!(matches!(
        StoreFollower::open(path.join("typo")),
        Err(Error::Io { .. })
    ));
    let follower = StoreFollower::open(path.path())?;
    assert!(!follower.poll()? && matches!(follower.table("users"), Err(Error::NotFound { .. })));

    let (store, folder, digests) = run.save_steps(path.path(), [2, 3])?;
    assert!(follower.poll()? && !follower.poll()?);
    let (users, held) = (follower.table("users")?, follower.snapshot());
    assert_eq!(held.metadata()["saved at"], "3");

    run.go_to(20, &store)?;
    folder.max_deltas(0).keep_older(0).save(&store.snapshot())?;
    assert!(follower.poll()?);
    assert_eq!(
        follower.snapshot().export(&users)?,
        store.snapshot().export(&store.table("users")?)?
    );
    assert!(follower.snapshot().metadata().is_empty() && store.snapshot().metadata().is_empty());
    assert_eq!(
        (digest(&held), held.ids(&follower.table("late")?)?),
        (digests[1], vec![])
    );
    Ok(())
}

#[test]
fn a_full_save_costs_it_only_the_rows_that_differ() -> Result<()> {
    let path = Folder::new();
    let (store, folder, _) = Run(60).save_steps(path.path(), [9])?;
    let follower = StoreFollower::open(path.path())?;
    folder.max_deltas(0).save(&store.snapshot())?;
    let snapshot = follower.poll().map(|_| follower.snapshot())?;
    assert!(
        snapshot
            .tables()
            .all(|table| snapshot.stats(table).retained == 0)
    );
    Ok(())
}

#[test]
fn it_goes_on_serving_through_damage_and_recovers() -> Result<()> {
    let (path, run) = (Folder::new(), Run(60));
    let (store, mut folder, digests) = run.save_steps(path.path(), [3])?;
    let follower = StoreFollower::open(path.path())?;
    run.go_to(7, &store)?;
    folder.save(&store.snapshot())?;

    // A sound save comes first, which a poll that fails must not serve.
    run.go_to(8, &store)?;
    folder.save(&store.snapshot())?;
    let (name, whole) = path
        .contents()
        .into_iter()
        .find(|(name, _)| name.starts_with("000000000008") && name.contains("-rows-"))
        .unwrap();
    let mut damaged = whole.clone();
    *damaged.last_mut().unwrap() ^= 1;
    path.write(&name, damaged);
    for _ in 0..2 {
        assert!(message(follower.poll()).contains(&name));
        assert_eq!(digest(&follower.snapshot()), digests[0]);
    }
    path.write(&name, whole);
    assert!(follower.poll()?);
    assert_eq!(digest(&follower.snapshot()), digest(&store.snapshot()));

    path.names()
        .iter()
        .for_each(|name| fs::remove_file(path.join(name)).unwrap());
    assert!(message(follower.poll()).contains("its saves have gone"));
    let other = EmbeddingStore::new(1);
    other.add_table("users", TableConfig::new(4))?;
    StoreFolder::open(path.path())?.save(&other.snapshot())?;
    assert!(
        message(follower.poll()).contains("table `users` had rows of 3, and now has rows of 4")
    );
    assert!(matches!(follower.poll(), Err(Error::OtherModel { .. })));
    assert_eq!(digest(&follower.snapshot()), digest(&store.snapshot()));

    run.step(&store)?;
    assert!(folder.overwrite(true).save(&store.snapshot())?.is_full && follower.poll()?);
    assert_eq!(digest(&follower.snapshot()), digest(&store.snapshot()));
    Ok(())
}

#[test]
fn it_follows_a_trainer_that_begins_again_once_that_has_all_its_tables() -> Result<()> {
    let path = Folder::new();
    let (_, _, first) = Run(16).save_steps(path.path(), [9])?;
    let follower = StoreFollower::open(path.path())?;
    let (store, mut folder, _) = Run(20).save_steps(path.path(), [2, 3])?;
    assert!(message(follower.poll()).contains("table `late` had rows of 8, and is now missing"));
    assert_eq!(digest(&follower.snapshot()), first[0]);

    Run(20).go_to(7, &store)?;
    assert!(!folder.save(&store.snapshot())?.is_full);
    // The saves before the one that it cannot read lack a table, so it serves none of them.
    let (name, whole) = path
        .contents()
        .into_iter()
        .find(|(name, _)| name.starts_with("000000000007"))
        .unwrap();
    path.write(&name, "");
    assert!(follower.poll().is_err() && digest(&follower.snapshot()) == first[0]);
    path.write(&name, whole);
    // Nor does it read their dense weights.
    let dense = path.names().into_iter().find(|name| name.contains("dense"));
    fs::remove_file(path.join(&dense.unwrap())).unwrap();
    assert!(follower.poll()?);
    assert_eq!(digest(&follower.snapshot()), digest(&store.snapshot()));
    Ok(())
}

#[test]
fn it_moves_on_at_once_though_the_manifest_that_it_wanted_next_has_gone() -> Result<()> {
    let (path, run) = (Folder::new(), Run(16));
    let (store, mut folder, _) = run.save_steps(path.path(), 5..45)?;
    let follower = StoreFollower::open(path.path())?;
    for saves in 1..5 {
        assert!(!follower.poll()?);
        for _ in 0..saves {
            run.step(&store)?;
            folder.save(&store.snapshot())?;
        }
        assert!(follower.poll()?);
        assert_eq!(digest(&follower.snapshot()), digest(&store.snapshot()));
    }
    Ok(())
}

#[test]
fn it_serves_all_tables_of_an_earlier_save_once_the_one_that_it_could_not_read_is_withdrawn()
-> Result<()> {
    let (path, run) = (Folder::new(), Run(60));
    let (store, mut folder, _) = run.save_steps(path.path(), [7])?;
    let follower = StoreFollower::open(path.path())?;
    run.step(&store)?;
    let sound = store.snapshot();
    folder.save(&sound)?;

    // The poll applies the sound save only to the tables that the next one has.
    run.step(&store)?;
    store.drop_table(&store.table("users")?)?;
    assert!(!folder.save(&store.snapshot())?.is_full);
    let last = |part| path.names().into_iter().rfind(|name| name.contains(part));
    path.write(&last("-rows-").unwrap(), "");
    assert!(follower.poll().is_err());

    fs::remove_file(path.join(&last("manifest-").unwrap())).unwrap();
    assert!(follower.poll()?);
    assert_eq!(digest(&follower.snapshot()), digest(&sound));
    Ok(())
}
