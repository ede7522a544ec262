//! Which store may save to a folder.

use std::fs;

use tensorhold::embedding::{EmbeddingStore, StoreFolder, StoreFollower};
use tensorhold::{Error, Result};

use crate::common::{in_parallel, message, while_repeating};
use crate::forging::newest_manifest;
use crate::run::{Run, digest};
use crate::support::Folder;

const RUN: Run = Run(16);

fn restored(path: &Folder) -> Result<u64> {
    Ok(digest(&EmbeddingStore::restore(path.path())?.snapshot()))
}

fn save(path: &Folder, store: &EmbeddingStore) -> Result<bool> {
    Ok(StoreFolder::open(path.path())?
        .save(&store.snapshot())?
        .is_full)
}

#[test]
fn a_restart_that_forgets_to_restore_changes_nothing() -> Result<()> {
    let path = Folder::new();
    RUN.save_steps(path.path(), 1..4)?;
    let (before, forgetful) = (path.contents(), RUN.start()?);
    assert!(matches!(
        save(&path, &forgetful),
        Err(Error::FolderInUse { .. })
    ));
    let said = message(save(&path, &forgetful));
    assert!(
        ["another run, up to step 3", "`restore`", "`overwrite`"]
            .iter()
            .all(|part| said.contains(part)),
        "{said}"
    );
    assert_eq!(path.contents(), before);
    Ok(())
}

#[test]
fn overwrite_replaces_a_run_in_one_save_only() -> Result<()> {
    let path = Folder::new();
    let (old, _, _) = RUN.save_steps(path.path(), 1..4)?;
    let (new, mut folder) = (
        RUN.start()?,
        StoreFolder::open(path.path())?.overwrite(true),
    );
    // A save that fails neither uses up the permission nor passes it on.
    assert!(
        folder
            .save_with(&new.snapshot(), [("k", "v".repeat(1 << 20))])
            .is_err()
    );
    assert!(save(&path, &new).is_err() && folder.steps()? == [1, 2, 3]);

    folder.save(&new.snapshot())?;
    assert_eq!(
        (folder.steps()?, restored(&path)?),
        (vec![0], digest(&new.snapshot()))
    );
    assert!(
        path.names()
            .iter()
            .all(|name| !name.starts_with("000000000003"))
    );
    assert!(message(folder.save(&old.snapshot())).contains("another run"));
    Ok(())
}

#[test]
fn a_successor_takes_over_with_its_first_save_and_the_old_copy_is_refused() -> Result<()> {
    let path = Folder::new();
    let (old, mut olds_folder, _) = RUN.save_steps(path.path(), [1])?;
    let successor = EmbeddingStore::restore(path.path())?;
    RUN.step(&old)?;
    olds_folder.save(&old.snapshot())?;

    RUN.go_to(3, &successor)?;
    assert!(save(&path, &successor)?, "the newest save was not its base");
    for _ in 0..2 {
        for said in [
            message(olds_folder.save(&old.snapshot())),
            message(save(&path, &old)),
        ] {
            assert!(
                said.contains("another copy of this run has taken it over"),
                "{said}"
            );
        }
        save(&path, &successor)?;
    }
    assert_eq!(restored(&path)?, digest(&successor.snapshot()));

    // Nor does the old copy come back once its successor has made the folder anew.
    fs::remove_dir_all(path.path()).unwrap();
    save(&path, &successor)?;
    assert!(olds_folder.save(&old.snapshot()).is_err());
    olds_folder.overwrite(true).save(&old.snapshot())?;
    assert!(save(&path, &successor).is_err());
    Ok(())
}

#[test]
fn a_run_goes_on_through_a_copy_in_another_folder() -> Result<()> {
    let (path, copy) = (Folder::new(), Folder::new());
    let (store, _, _) = RUN.save_steps(path.path(), [1])?;
    RUN.step(&store)?;
    save(&copy, &store)?;
    save(&path, &EmbeddingStore::restore(copy.path())?)?;
    assert_eq!(restored(&path)?, digest(&store.snapshot()));
    Ok(())
}

#[test]
fn a_manifest_that_is_cut_short_anywhere_is_an_unfinished_save() -> Result<()> {
    let path = Folder::new();
    let (store, mut folder, digests) = RUN.save_steps(path.path(), [1, 2])?;
    let newest = newest_manifest(path.path());
    let whole = fs::read(&newest).unwrap();
    for len in 0..whole.len() {
        fs::write(
            &newest,
            [&whole[..len], &vec![0; len % 2 * (whole.len() - len)]].concat(),
        )
        .unwrap();
        assert_eq!(folder.steps()?, [1], "{len} bytes");
    }
    let follower = StoreFollower::open(path.path())?;
    assert_eq!(
        [restored(&path)?, digest(&follower.snapshot())],
        [digests[0]; 2]
    );

    // The store's own last save is not there, so no delta can rest on it.
    assert!(folder.save(&store.snapshot())?.is_full && follower.poll()?);
    assert_eq!(
        [restored(&path)?, digest(&follower.snapshot())],
        [digests[1]; 2]
    );
    Ok(())
}

#[test]
fn no_flipped_bit_makes_a_manifest_look_unfinished() -> Result<()> {
    let path = Folder::new();
    let (_, folder, _) = RUN.save_steps(path.path(), [1])?;
    let newest = newest_manifest(path.path());
    let whole = fs::read(&newest).unwrap();
    for bit in 0..8 * whole.len() {
        let mut bytes = whole.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        fs::write(&newest, bytes).unwrap();
        match folder.steps() {
            Ok(steps) => assert_eq!(steps, [1], "bit {bit}"),
            Err(error) => assert!(
                error.to_string().contains("remove it to go back"),
                "{error}"
            ),
        }
    }
    Ok(())
}

#[test]
fn a_save_removes_what_a_killed_one_left_and_not_what_a_rival_is_writing() -> Result<()> {
    let path = Folder::new();
    let (store, mut folder, _) = RUN.save_steps(path.path(), [1])?;
    // The claim and the save have the numbers 1 and 2.
    let [killed, rival] = [3, 5]
        .map(|number| format!("000000000002-{number:06}-0123456789abcdef-rows-0-0.safetensors"));
    for name in [&killed, &rival, "manifest-000000000003.json"] {
        path.write(name, "");
    }
    folder.save(&store.snapshot())?;
    assert!(!path.join(&killed).exists() && path.join(&rival).exists());
    Ok(())
}

#[test]
fn rivals_of_one_run_leave_only_whole_saves_and_one_owner() -> Result<()> {
    let (path, unbroken) = (Folder::new(), Folder::new());
    let (_, _, digests) = RUN.save_steps(unbroken.path(), 0..=30)?;
    RUN.save_steps(path.path(), [0])?;
    let restore = || {
        let snapshot = EmbeddingStore::restore(path.path())?.snapshot();
        assert_eq!(digest(&snapshot), digests[snapshot.step() as usize]);
        Ok(())
    };
    let rival = |_| {
        for _ in 0..5 {
            let (store, mut folder) = (
                EmbeddingStore::restore(path.path())?,
                StoreFolder::open(path.path())?.max_deltas(1).keep_older(0),
            );
            for _ in 0..2 {
                RUN.step(&store)?;
                match folder.save(&store.snapshot()) {
                    Ok(_) | Err(Error::FolderInUse { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    };
    while_repeating(1, |_| restore, || in_parallel(3, rival))
        .into_iter()
        .collect::<Result<()>>()?;
    assert!(StoreFolder::open(path.path())?.verify()?.damaged.is_empty());
    restore()
}

#[cfg(unix)]
#[test]
fn new_files_are_as_private_as_the_marker() -> Result<()> {
    use std::os::unix::fs::PermissionsExt;

    let path = Folder::new();
    let (store, folder, _) = RUN.save_steps(path.path(), [1])?;
    let before = path.names();
    fs::set_permissions(path.join("store.json"), fs::Permissions::from_mode(0o600)).unwrap();
    folder.max_deltas(0).save(&store.snapshot())?;
    let new = path
        .names()
        .into_iter()
        .filter(|name| !before.contains(name));
    let modes = Vec::from_iter(
        new.map(|name| fs::metadata(path.join(&name)).unwrap().permissions().mode() & 0o777),
    );
    assert_eq!(modes, [0o600; 3]);
    Ok(())
}
