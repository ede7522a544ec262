//! Changes a saved folder and signs it again, by the manual's account of the format, so that the change gets
//! past the checksums.

#![allow(dead_code)] // Each program that includes this uses a part.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tensorhold::{Snapshot, Tensor, checkpoint};
use twox_hash::XxHash3_64;

fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", XxHash3_64::oneshot(bytes))
}

pub fn chains(folder: &Path) -> Value {
    let manifest = fs::read(folder.join("store.json")).unwrap();
    serde_json::from_slice::<Value>(&manifest).unwrap()["chains"].take()
}

pub fn edit_manifest(folder: &Path, edit: impl FnOnce(&mut Value)) {
    let mut chains = chains(folder);
    edit(&mut chains);
    let checksum = checksum(chains.to_string().as_bytes());
    let manifest =
        json!({"format": "tensorhold-store", "version": 1, "checksum": checksum, "chains": chains});
    fs::write(folder.join("store.json"), manifest.to_string()).unwrap();
}

/// Replaces the tensor `name` by what `edit` makes of it, in the file whose entry is at the JSON pointer `at`.
pub fn edit_tensor(folder: &Path, at: &str, name: &str, edit: impl Fn(&Tensor) -> Option<Tensor>) {
    edit_manifest(folder, |chains| {
        let file = chains.pointer_mut(at).unwrap();
        let path = folder.join(file["name"].as_str().unwrap());
        let old = checkpoint::load(&path).unwrap();
        let new = old.iter().filter_map(|(own, tensor)| {
            Some((
                own,
                if own == name {
                    edit(tensor)?
                } else {
                    tensor.clone()
                },
            ))
        });
        checkpoint::save(&Snapshot::from_iter(new), &path).unwrap();

        let bytes = fs::read(path).unwrap();
        let header = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        (file["bytes"], file["checksum"]) = (bytes.len().into(), checksum(&bytes[..header]).into());
    });
}
