//! What is refused, by name, with nothing changed.

use std::fs;

use serde_json::{Value, json};
use tensorhold::embedding::{EmbeddingStore, StoreFolder, StoreFollower};
use tensorhold::ndarray::Array1;
use tensorhold::{Result, Tensor};

use crate::common::message;
use crate::forging::{edit_contents, edit_manifest, edit_tensor, newest_manifest};
use crate::run::{Run, digest};
use crate::support::Folder;

fn saved() -> (Folder, u64) {
    let path = Folder::new();
    let (_, _, digests) = Run(16).save_steps(path.path(), [3, 4]).unwrap();
    (path, digests[1])
}

fn restored(path: &Folder) -> Result<u64> {
    Ok(digest(&EmbeddingStore::restore(path.path())?.snapshot()))
}

#[test]
fn a_damaged_missing_or_foreign_file_is_refused_by_name() {
    let (path, expected) = saved();
    let files = path.contents();
    for (name, whole) in files.iter().filter(|(name, _)| name.starts_with('0')) {
        let flipped = (0..whole.len())
            .step_by(37)
            .chain([whole.len() - 2])
            .map(|at| {
                let mut bytes = whole.clone();
                bytes[at] ^= 1 << (at % 8);
                bytes
            });
        let foreign = files.values().filter(|&other| other != whole).cloned();
        let resized = [
            vec![],
            whole[..whole.len() / 2].into(),
            [whole, &b"x"[..]].concat(),
        ];
        for bytes in flipped.chain(foreign).chain(resized) {
            path.write(name, bytes);
            assert!(message(restored(&path)).contains(name), "{name}");
        }
        fs::remove_file(path.join(name)).unwrap();
        assert!(message(restored(&path)).contains(name), "{name}");
        assert!(
            message(StoreFollower::open(path.path())).contains(name),
            "{name}"
        );
        path.write(name, whole);
    }
    assert_eq!(restored(&path).unwrap(), expected);
}

#[test]
fn a_manifest_that_windows_has_copied_reads_alike() -> Result<()> {
    let (path, expected) = saved();
    for file in [path.join("store.json"), newest_manifest(path.path())] {
        let text = fs::read_to_string(&file).unwrap();
        fs::write(file, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    }
    assert_eq!(restored(&path)?, expected);
    Ok(())
}

#[test]
fn a_save_changes_nothing_in_a_folder_whose_manifest_it_cannot_read() -> Result<()> {
    let (path, _) = saved();
    let (mut folder, snapshot) = (
        StoreFolder::open(path.path())?,
        EmbeddingStore::new(1).snapshot(),
    );
    let (marker, manifest) = (&path.join("store.json"), &newest_manifest(path.path()));
    let text = fs::read_to_string(manifest).unwrap();
    let (newer, edited) = (
        text.replace("\"version\": 2", "\"version\": 3"),
        text.replace("\"step\": 4", "\"step\": 5"),
    );
    let texts = [
        (
            manifest,
            &*newer,
            "has version 3, and this release reads versions 1 to 2",
        ),
        (marker, &*newer, "has version 3"),
        (manifest, &*edited, "does not match its checksum"),
        (
            manifest,
            r#"{"format": "other", "version": 2}"#,
            "its format is \"other\"",
        ),
        (manifest, "{}", "no store's manifest"),
    ];
    for (file, text, cause) in texts {
        let whole = fs::read(file).unwrap();
        fs::write(file, text).unwrap();
        let before = path.contents();
        assert!(message(folder.save(&snapshot)).contains(cause), "{cause}");
        assert!(
            message(StoreFolder::open(path.path())).contains(cause),
            "{cause}"
        );
        assert_eq!(path.contents(), before);
        fs::write(file, whole).unwrap();
    }
    path.names()
        .iter()
        .filter(|name| name.starts_with("manifest"))
        .for_each(|name| fs::remove_file(path.join(name)).unwrap());
    let before = path.contents();
    assert!(message(folder.save(&snapshot)).contains("its manifest is missing or cut short"));
    assert_eq!(path.contents(), before);

    fs::File::create(manifest)
        .unwrap()
        .set_len(1 << 31)
        .unwrap();
    assert!(message(restored(&path)).contains("a manifest may have 1073741824 bytes"));
    let file = &path.join("store.json");
    for said in [
        message(EmbeddingStore::restore(file)),
        message(StoreFolder::open(file)),
    ] {
        assert!(
            said.contains("it is a file, and a store is saved as a folder"),
            "{said}"
        );
    }
    assert!(message(restored(&Folder::new())).contains("it has no save"));
    Ok(())
}

#[test]
fn a_snapshot_that_no_folder_can_hold_is_refused() -> Result<()> {
    let (path, _) = saved();
    let (mut folder, store, before) = (
        StoreFolder::open(path.path())?,
        EmbeddingStore::new(1),
        path.contents(),
    );
    assert!(
        message(folder.save(&StoreFollower::open(path.path())?.snapshot()))
            .contains("a follower's snapshot")
    );
    assert!(
        message(folder.save_with(&store.snapshot(), [("k", "v".repeat(1 << 20))]))
            .contains("bytes of metadata")
    );
    assert_eq!(path.contents(), before);
    Ok(())
}

const FIRST_FILE: &str = "/0/0/rows/0";

#[test]
fn a_manifest_with_a_right_checksum_is_still_checked() {
    let name = format!("{FIRST_FILE}/name");
    let edits: [(&str, Value, &str); 20] = [
        (
            &name,
            json!("../000000000003-0123456789abcdef-1-00.safetensors"),
            "not the name of a save's file",
        ),
        (
            &name,
            json!("/000000000003-0123456789abcdef-1-00.safetensors"),
            "not the name of a save's file",
        ),
        (
            &name,
            json!("000000000003-0123456789abcdef-1-00/../../x.safetensors"),
            "not the name of a save's file",
        ),
        (
            "/0/1/dense/name",
            json!("store.json"),
            "not the name of a save's file",
        ),
        (
            &format!("{FIRST_FILE}/bytes"),
            json!(u64::MAX),
            "the checksums for the 18446744073709551615 bytes",
        ),
        (
            "/0/1#/tables/0/rows",
            json!(1_u64 << 60),
            "lists 1152921504606846976 ids for table `users`",
        ),
        (
            "/0/1#/tables/0/settings/dim",
            json!(1_u64 << 40),
            "a row has from 1 to 65536 weights",
        ),
        (
            "/0/0#/tables/0/settings/dim",
            json!(4),
            "the save before has no such rows",
        ),
        (
            "/0/0#/tables/0/is_full",
            json!(false),
            "the save before has no such rows",
        ),
        (
            "/0/0#/tables/0/parts/0/file",
            json!(1),
            "out of order or range",
        ),
        ("/0/1/contents", json!(null), "has no list of tables"),
        ("/0/0/rows/0/blocks", json!(""), "lacks the checksums"),
        (
            "/0/1#/tables/1/settings/name",
            json!("users"),
            "two of one name",
        ),
        ("/0/1/step", json!(2), "do not follow one another"),
        ("/0/1/step", json!(u64::MAX), "do not follow one another"),
        ("/0", json!([]), "do not follow one another"),
        ("/0/0#/tables/0/parts", json!([]), "ids for table `users`"),
        (
            "/0/1#/tables/0/parts/0/shards/end",
            json!(65),
            "out of order or range",
        ),
        (
            "/0/1#/tables/0/updates",
            json!(u64::MAX),
            "more updates than any run",
        ),
        ("/0/1#/tables/0/learning_rate", json!(-1), "learning rate"),
    ];
    for (at, value, cause) in edits {
        let (path, _) = saved();
        // What follows a `#` is a place in that save's list of tables.
        match at.split_once('#') {
            Some((save, at)) => edit_contents(path.path(), save, |contents| {
                *contents.pointer_mut(at).unwrap() = value
            }),
            None => edit_manifest(path.path(), |chains| {
                *chains.pointer_mut(at).unwrap() = value
            }),
        }
        for said in [
            message(restored(&path)),
            message(StoreFollower::open(path.path())),
        ] {
            assert!(said.contains(cause), "{at}: {said}");
        }
    }
}

#[test]
fn one_file_cannot_stand_for_many() {
    let (path, _) = saved();
    edit_manifest(path.path(), |chains| {
        chains[0][1]["rows"] = chains[0][0]["rows"].clone();
    });
    assert!(message(restored(&path)).contains("twice"));
}

#[test]
fn a_file_with_a_right_checksum_is_still_checked() {
    type Edit = fn(&Tensor) -> Option<Tensor>;
    let edits: [(&str, Edit, &str); 6] = [
        (
            "ids",
            |ids| Some(Array1::from_elem(ids.shape()[0], 7_u64).into()),
            "out of order",
        ),
        (
            "steps",
            |steps| Some(Array1::from_elem(steps.shape()[0], 4_u64).into()),
            "the step 4, in a save of step 3",
        ),
        (
            "waiting.steps",
            |steps| Some(Array1::<u64>::zeros(steps.shape()[0]).into()),
            "the step 0",
        ),
        (
            "waiting.counts",
            |counts| Some(Array1::from_elem(counts.shape()[0], 0_u32).into()),
            "the count 0",
        ),
        (
            "steps",
            |_| Some(Array1::<u64>::ones(1000).into()),
            "tensor `1.steps` lacks",
        ),
        ("state", |_| None, "no tensor `1.state`"),
    ];
    for (name, edit, cause) in edits {
        let (path, expected) = saved();
        edit_tensor(path.path(), FIRST_FILE, &format!("1.{name}"), edit);
        let said = message(restored(&path));
        assert!(
            said.contains(cause) && said.contains("-rows-0-0.safetensors"),
            "{name}: {said}"
        );
        // A follower reads no step, no state and no waiting id.
        let followed =
            StoreFollower::open(path.path()).map(|follower| digest(&follower.snapshot()));
        assert_eq!(followed.ok(), (name != "ids").then_some(expected), "{name}");
    }
}
