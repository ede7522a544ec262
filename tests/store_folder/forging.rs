//! Changes a saved folder of either version and signs it again, by the manual's account of the format, so that the
//! change gets past the checksums.

#![allow(dead_code)] // Each program that includes this uses a part.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tensorhold::{Snapshot, Tensor, checkpoint};
use twox_hash::XxHash3_64;

fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", XxHash3_64::oneshot(bytes))
}

/// The manifest with the highest number, or else `store.json`.
pub fn newest_manifest(folder: &Path) -> PathBuf {
    let names = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    folder.join(
        names
            .filter(|name| name.starts_with("manifest-"))
            .max()
            .unwrap_or("store.json".into()),
    )
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The member of a manifest that its checksum covers, and the JSON pointer of the chains in that.
fn body_of(manifest: &Value) -> (&'static str, &'static str) {
    if manifest["version"] == 1 {
        ("chains", "")
    } else {
        ("folder", "/chains")
    }
}

pub fn chains(folder: &Path) -> Value {
    let manifest = read_json(&newest_manifest(folder));
    let (body, chains) = body_of(&manifest);
    manifest[body].pointer(chains).unwrap().clone()
}

pub fn edit_manifest(folder: &Path, edit: impl FnOnce(&mut Value)) {
    let path = newest_manifest(folder);
    let mut manifest = read_json(&path);
    let (body, chains) = body_of(&manifest);
    edit(manifest[body].pointer_mut(chains).unwrap());
    manifest["checksum"] = json!(checksum(manifest[body].to_string().as_bytes()));
    fs::write(path, manifest.to_string()).unwrap();
}

/// Lets `edit` change the file whose entry is at the JSON pointer `at` in the chains.
fn edit_file(folder: &Path, at: &str, edit: impl FnOnce(&Path)) {
    edit_manifest(folder, |chains| {
        let file = chains.pointer_mut(at).unwrap();
        let path = folder.join(file["name"].as_str().unwrap());
        edit(&path);
        let bytes = fs::read(path).unwrap();
        file["bytes"] = bytes.len().into();
        if file.get("blocks").is_some() {
            file["blocks"] = String::from_iter(bytes.chunks(1 << 20).map(checksum)).into();
        } else {
            let header = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
            file["checksum"] = checksum(&bytes[..header]).into();
        }
    });
}

/// The list of tables of the save at the JSON pointer `save`.
pub fn contents(folder: &Path, save: &str) -> Value {
    read_json(
        &folder.join(
            chains(folder).pointer(save).unwrap()["contents"]["name"]
                .as_str()
                .unwrap(),
        ),
    )
}

pub fn edit_contents(folder: &Path, save: &str, edit: impl FnOnce(&mut Value)) {
    edit_file(folder, &format!("{save}/contents"), |path| {
        let mut contents = read_json(path);
        edit(&mut contents);
        fs::write(path, contents.to_string()).unwrap();
    });
}

/// Replaces each tensor by what `edit` makes of its name and itself, in the file whose entry is at `at`.
pub fn edit_tensors(
    folder: &Path,
    at: &str,
    mut edit: impl FnMut(&str, &Tensor) -> Option<(String, Tensor)>,
) {
    edit_file(folder, at, |path| {
        let old = checkpoint::load(path).unwrap();
        let new = old.iter().filter_map(|(name, tensor)| edit(name, tensor));
        checkpoint::save(&Snapshot::from_iter(new), path).unwrap();
    });
}

/// Replaces the tensor `name` by what `edit` makes of it, in the file whose entry is at `at`.
pub fn edit_tensor(folder: &Path, at: &str, name: &str, edit: impl Fn(&Tensor) -> Option<Tensor>) {
    edit_tensors(folder, at, |own, tensor| {
        Some((
            own.into(),
            if own == name {
                edit(tensor)?
            } else {
                tensor.clone()
            },
        ))
    });
}
