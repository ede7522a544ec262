//! Decides which shards a save may remove.
//!
//! A file goes only if it is named like a shard of this index, no index in the folder names it, no
//! save under way can come to name it, and either we wrote it, as the hash in its name shows, or the
//! index being replaced named it. When in doubt it stays, and the next save looks again.
//!
//! This needs no lock. A save has a draft from before its first shard until its commit, and a sweep
//! has one throughout. Each creates its draft and then looks for others, so of two that overlap, at
//! least one sees the other:
//!
//! - A save that sees a draft adds its own draft's id to its shards' names. Nobody else writes
//!   those names, and a sweep leaves them while that draft exists.
//! - A sweep that sees a draft leaves every shard that has no id, since that save may be using it.
//!
//! A sweep lists the shards, then the drafts, and then reads the indexes. So if a listed shard's
//! draft is gone, any commit of its save is in the index that the sweep reads.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::draft::Draft;
use super::replace::Replacement;
use crate::checkpoint::fault::{Fallible, Fault};
use crate::checkpoint::format::index::{self, INDEX_ENDING, Index, SHARD_ENDING};
use crate::checkpoint::options::Options;
use crate::checkpoint::source::Source;

pub(crate) struct Sweep<'a> {
    replacement: &'a Replacement,
    stem: &'a str,
    options: Options,
    /// The shards of the index that is being replaced.
    replaced: BTreeSet<PathBuf>,
}

impl<'a> Sweep<'a> {
    pub(crate) fn new(
        replacement: &'a Replacement,
        index: &Path,
        stem: &'a str,
        options: &Options,
    ) -> Self {
        let options = options.for_other_files();
        let old = read(index, &options).into_iter();
        let replaced = old.flat_map(|old| old.shards.into_keys()).collect();
        Self {
            replacement,
            stem,
            options,
            replaced,
        }
    }

    /// Removes the shards that no index names, such as those of a killed save.
    pub(crate) fn run(&self, ours: &Draft) {
        // If another save has renamed its index, that must be on the disk before the old shards go.
        let shards = self.unreferenced(ours).unwrap_or_default();
        if !shards.is_empty() && self.replacement.sync_folder().is_ok() {
            ours.remove_claimed(shards);
        }
    }

    /// The shards that may go, or `None` if an index that might name them cannot be read.
    fn unreferenced(&self, ours: &Draft) -> Option<BTreeSet<PathBuf>> {
        let mut names = self.list()?;
        let rivals = self.replacement.rivals(ours).ok()?;
        names.retain(|name| {
            name.to_str()
                .is_some_and(|name| self.may_remove(name, &rivals))
        });
        let mut unreferenced = BTreeSet::from_iter(names.into_iter().map(PathBuf::from));

        // Copies count too, such as `best.index.json` and `model.safetensors.index.json.bak`.
        for name in &self.list()? {
            let lower = name.to_string_lossy().to_ascii_lowercase();
            if unreferenced.is_empty() || !(lower.contains("index") && lower.contains(".json")) {
                continue;
            }
            // Someone may mean to repair a damaged index of ours, or to raise the limits for any.
            let named_index = lower.ends_with(INDEX_ENDING);
            let ours = named_index && name.as_encoded_bytes().starts_with(self.stem.as_bytes());
            match read(&self.replacement.folder().join(name), &self.options) {
                Ok(index) => unreferenced.retain(|shard| !index.shards.contains_key(shard)),
                Err(Fault::Io(cause)) if cause.kind() == ErrorKind::NotFound => {}
                Err(Fault::Refused(_)) if !ours => {}
                Err(Fault::Limit { .. }) if !named_index => {}
                Err(_) => return None,
            }
        }
        Some(unreferenced)
    }

    fn may_remove(&self, name: &str, rivals: &[u64]) -> bool {
        let middle = name
            .strip_prefix(self.stem)
            .and_then(|rest| rest.strip_suffix(SHARD_ENDING));
        let number = |part: &str| part.len() >= 5 && part.bytes().all(|byte| byte.is_ascii_digit());
        let hash =
            |part: &str| part.len() == 16 && part.bytes().all(|byte| byte.is_ascii_hexdigit());
        let parts = Vec::from_iter(middle.unwrap_or_default().split('-'));
        let ["", shard, "of", count, ref rest @ ..] = parts[..] else {
            return false;
        };
        let free = match *rest {
            [content] if hash(content) => rivals.is_empty(),
            [content, id] if hash(content) && hash(id) => {
                u64::from_str_radix(id, 16).is_ok_and(|id| !rivals.contains(&id))
            }
            _ => self.replaced.contains(Path::new(name)),
        };
        number(shard) && number(count) && free
    }

    fn list(&self) -> Option<Vec<OsString>> {
        let entries = fs::read_dir(self.replacement.folder()).ok()?;
        entries.map(|entry| Some(entry.ok()?.file_name())).collect()
    }
}

fn read(path: &Path, options: &Options) -> Fallible<Index> {
    index::read(&Source::open(path)?, options)
}
