//! The names of the files in a store's folder, and listing those files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

/// The file that names the folder's format. In version 1 it is the manifest.
pub(crate) const MARKER: &str = "store.json";

/// The number of digits in a manifest's number.
const DIGITS: usize = 12;

pub(crate) fn manifest_name(number: u64) -> String {
    format!("manifest-{number:0DIGITS$}.json")
}

fn number_of_manifest(name: &str) -> Option<u64> {
    let digits = name.strip_prefix("manifest-")?.strip_suffix(".json")?;
    number(digits, 10).filter(|_| digits.len() == DIGITS)
}

/// Parses a number. Unlike the standard parser, this does not accept a leading `+`.
fn number(digits: &str, radix: u32) -> Option<u64> {
    u64::from_str_radix(digits, radix)
        .ok()
        .filter(|_| !digits.starts_with('+'))
}

/// What a file's name says about the save that wrote it.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub(crate) struct Tag {
    /// The number that the save meant to give its manifest, whether or not it finished. It is 0 for
    /// a file of version 1.
    pub(crate) manifest: u64,
    /// A random id that identifies the save.
    pub(crate) id: u64,
}

impl Tag {
    /// Returns the name of one of this save's files. `ending` must have only lower-case letters,
    /// digits and hyphens, followed by the extension.
    pub(crate) fn name(self, step: u64, ending: &str) -> String {
        format!("{step:012}-{:06}-{:016x}-{ending}", self.manifest, self.id)
    }

    /// Parses a file's name, or returns `None` if no save could have given a file this name. An
    /// accepted name cannot be a path that leads out of the folder.
    pub(crate) fn of(name: &str) -> Option<Self> {
        let stem = name
            .strip_suffix(".safetensors")
            .or(name.strip_suffix(".json"))?;
        let is_word =
            |part: &&str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let parts = Vec::from_iter(stem.split('-'));
        let (step, manifest, id) = match parts[..] {
            [step, id, "dense"] => (step, "0", id),
            [step, id, table, shard] if id.len() == 16 => number(table, 10)
                .and(number(shard, 10))
                .map(|_| (step, "0", id))?,
            [step, manifest, id, _, ..] if parts.iter().all(is_word) => (step, manifest, id),
            _ => return None,
        };
        number(step, 10).filter(|_| step.len() >= 12 && id.len() == 16)?;
        let (manifest, id) = (number(manifest, 10)?, number(id, 16)?);
        Some(Self { manifest, id })
    }
}

/// The files that saves have written in a folder, whether or not a manifest lists them.
#[derive(Default, PartialEq)]
pub(crate) struct Listing {
    /// The numbers of the manifests, finished or not.
    pub(crate) manifests: BTreeSet<u64>,
    /// The other files, by name.
    pub(crate) files: BTreeMap<String, Tag>,
}

impl Listing {
    /// Lists the folder. We rely on listings because network file systems and mounted buckets cache
    /// the lookup of a single name, even a failed one, but by default ask their server for each
    /// listing.
    pub(crate) fn of(folder: &Path) -> io::Result<Self> {
        let mut listing = Self::default();
        for entry in fs::read_dir(folder)? {
            let name = entry?.file_name().into_string().unwrap_or_default();
            listing.manifests.extend(number_of_manifest(&name));
            listing.files.extend(Tag::of(&name).map(|tag| (name, tag)));
        }
        Ok(listing)
    }

    /// The highest number of any manifest, or 0 if there is none.
    pub(crate) fn highest(&self) -> u64 {
        self.manifests.last().copied().unwrap_or(0)
    }

    /// The number for a new manifest, unless the numbers have run out.
    pub(crate) fn next_number(&self) -> Option<u64> {
        Some(self.highest() + 1).filter(|&next| next < 10_u64.pow(DIGITS as u32))
    }
}
