//! The folders in `fixtures/` are never rewritten. A change to what we write adds another beside them.

use std::fs;
use std::path::{Path, PathBuf};

use tensorhold::embedding::{EmbeddingStore, StoreFolder, StoreFollower};
use tensorhold::{Result, Snapshot, checkpoint};

use crate::common::message;
use crate::forging;
use crate::run::{Run, digest};
use crate::support::{Folder, assert_same};

/// Those of steps 3, 6 and 9. The run is the same in both versions, but release 0.2 evicted other rows.
const DIGESTS_2: [u64; 3] = [0x645b18dd1162dc49, 0x4bfcafae9c064995, 0x7113aed3f496c866];
const DIGESTS_1: [u64; 3] = [0x7812af82715772dc, 0xdb6b8de1fecbb94c, 0x0e8b21875be518b4];

fn fixture(version: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/store_folder/fixtures")
        .join(version)
}

fn copy_of(version: &str) -> Folder {
    let copy = Folder::new();
    for file in fs::read_dir(fixture(version)).unwrap().flatten() {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    copy
}

fn assert_opens(folder: &Path, digests: [u64; 3]) -> Result<()> {
    for (step, expected) in [3, 6, 9].into_iter().zip(digests) {
        let restored = EmbeddingStore::restore_step(folder, step)?.snapshot();
        assert_eq!(digest(&restored), expected);
        assert_eq!(restored.metadata()["saved at"], step.to_string());
    }
    let report = StoreFolder::open(folder)?.verify()?;
    assert!(report.damaged.is_empty() && report.sound_steps.starts_with(&[3, 6, 9]));
    Ok(())
}

/// Whether `ours` has every member that `theirs` has, with the same value.
fn has_all_of(ours: &serde_json::Value, theirs: &serde_json::Value) -> bool {
    match theirs.as_object() {
        Some(members) => (members.iter()).all(|(name, member)| has_all_of(&ours[name], member)),
        None => ours == theirs,
    }
}

#[test]
fn a_folder_of_version_1_opens_whole() -> Result<()> {
    let fixture = fixture("1");
    assert_opens(&fixture, DIGESTS_1)?;
    assert_eq!(
        digest(&StoreFollower::open(&fixture)?.snapshot()),
        DIGESTS_1[2]
    );

    // Saving it again shows what no reader sees: settings, the optimisers' state, and the waiting ids.
    let again = Folder::new();
    let restored = EmbeddingStore::restore_step(&fixture, 3)?.snapshot();
    StoreFolder::open(again.path())?.save(&restored)?;
    let (old, new) = (
        forging::chains(&fixture)[0].take(),
        forging::contents(again.path(), "/0/0"),
    );
    let load = |folder: &Path, file: &serde_json::Value| {
        checkpoint::load(folder.join(file["name"].as_str().unwrap()))
    };
    let tensors = load(
        again.path(),
        &forging::chains(again.path())[0][0]["rows"][0],
    )?;
    assert_eq!(new["seed"], old["seed"]);
    for table in 0..2 {
        let (saved, ours) = (&old["saves"][0]["tables"][table], &new["tables"][table]);
        assert!(has_all_of(&ours["settings"], &old["tables"][table]));
        assert!(
            ["learning_rate", "updates"]
                .iter()
                .all(|&member| ours[member] == saved[member])
        );
        let theirs = load(&fixture, &saved["parts"][0]["file"])?;
        let ours = theirs.iter().map(|(name, _)| {
            (
                name,
                tensors.get(&format!("{table}.{name}")).unwrap().clone(),
            )
        });
        assert_same(&Snapshot::from_iter(ours), &theirs);
    }
    Ok(())
}

#[test]
fn a_folder_of_version_1_takes_further_saves_of_its_own_run() -> Result<()> {
    let (path, run) = (copy_of("1"), Run(16));
    let (follower, mut folder) = (
        StoreFollower::open(path.path())?,
        StoreFolder::open(path.path())?,
    );
    let before = path.contents();
    assert!(message(folder.save(&run.start()?.snapshot())).contains("another run"));
    assert_eq!(path.contents(), before);

    let store = EmbeddingStore::restore_step(path.path(), 6)?;
    for (step, is_full) in [(10, true), (11, false)] {
        run.go_to(step, &store)?;
        assert!(folder.save(&store.snapshot())?.is_full == is_full && follower.poll()?);
        assert_eq!(digest(&follower.snapshot()), digest(&store.snapshot()));
    }
    assert_opens(path.path(), DIGESTS_1)?;
    // This is what makes a release that reads only version 1 refuse the folder.
    assert_eq!(
        path.contents()["store.json"],
        br#"{"format": "tensorhold-store", "version": 2}"#
    );

    folder.max_deltas(0).save(&store.snapshot())?;
    assert!(
        path.names()
            .iter()
            .all(|name| name == "store.json" || !before.contains_key(name))
    );
    Ok(())
}

#[test]
fn a_run_goes_back_to_any_of_its_saves_of_version_1() -> Result<()> {
    let path = copy_of("1");
    let open = || Ok::<_, tensorhold::Error>(StoreFolder::open(path.path())?.keep_older(5));
    // Not even `overwrite` takes the run's other saves for another run's.
    for (origin, step, overwrite) in [(9, 10, false), (3, 4, false), (6, 7, true)] {
        let store = EmbeddingStore::restore_step(path.path(), origin)?;
        Run(16).go_to(step, &store)?;
        open()?.overwrite(overwrite).save(&store.snapshot())?;
    }
    assert_eq!(open()?.steps()?, [3, 6, 9, 10, 4, 7]);
    Ok(())
}

#[test]
fn a_migration_that_was_killed_leaves_version_1_in_force() -> Result<()> {
    let path = copy_of("1");
    let (store, old) = (EmbeddingStore::restore(path.path())?, path.contents());
    StoreFolder::open(path.path())?.save(&store.snapshot())?;
    // Back to the instant before `store.json` was replaced, after which the old release dropped a save.
    fs::remove_file(forging::newest_manifest(path.path())).unwrap();
    path.write("store.json", &old["store.json"]);
    let manifest = path.join("manifest-000000000001.json");
    let converted = fs::read(&manifest).unwrap();
    fs::remove_file(&manifest).unwrap();
    forging::edit_manifest(path.path(), |chains| {
        drop(chains[0]["saves"].as_array_mut().unwrap().pop())
    });
    fs::write(manifest, converted).unwrap();

    let mut folder = StoreFolder::open(path.path())?;
    assert_eq!(folder.steps()?, [3, 6]);
    folder.save(&EmbeddingStore::restore(path.path())?.snapshot())?;
    assert!(folder.verify()?.damaged.is_empty());
    Ok(())
}

#[test]
fn verify_finds_damage_in_a_folder_of_version_1() -> Result<()> {
    let path = copy_of("1");
    let (name, mut bytes) = path
        .contents()
        .into_iter()
        .find(|(name, _)| name.starts_with("000000000006"))
        .unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    path.write(&name, bytes);
    let report = StoreFolder::open(path.path())?.verify()?;
    assert!(report.sound_steps == [3] && report.damaged[0].to_string().contains(&name));
    Ok(())
}

#[test]
fn a_folder_of_version_2_opens_whole() -> Result<()> {
    let (fixture, again) = (fixture("2"), Folder::new());
    assert_opens(&fixture, DIGESTS_2)?;
    assert_eq!(
        digest(&StoreFollower::open(&fixture)?.snapshot()),
        DIGESTS_2[2]
    );

    // Saving it again shows what no reader sees.
    let restored = EmbeddingStore::restore_step(&fixture, 3)?.snapshot();
    StoreFolder::open(again.path())?.save_with(&restored, restored.metadata().clone())?;
    let [old, new] = [&*fixture, again.path()].map(|folder| {
        let save = forging::chains(folder)[0][0].take();
        let rows = checkpoint::load(folder.join(save["rows"][0]["name"].as_str().unwrap()));
        (
            rows.unwrap(),
            save["run"].clone(),
            forging::contents(folder, "/0/0"),
        )
    });
    assert_same(&new.0, &old.0);
    assert_eq!((new.1, new.2), (old.1, old.2));
    Ok(())
}

/// Its saves have counts, pauses, every optimiser that version 1 lacks, and settings that no step has taken up.
#[test]
fn a_folder_of_version_2_whose_tables_changed_goes_on_as_its_run_did() -> Result<()> {
    for step in StoreFolder::open(fixture("2-changing"))?.steps()? {
        let store = EmbeddingStore::restore_step(fixture("2-changing"), step)?;
        Run(16).go_changing_to(60, &store)?;
        assert_eq!(
            digest(&store.snapshot()),
            0xddb71dc0805fb2a1,
            "from step {step}"
        );
    }
    Ok(())
}
