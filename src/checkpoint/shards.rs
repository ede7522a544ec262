//! Saves a checkpoint in several files, of which the index alone decides what is current.
//!
//! A shard is named `STEM-00001-of-00003-HASH.safetensors`, after a hash of its contents. So a new
//! shard never takes the name of a different old one, and the same contents still give the same
//! index. The order of a save is:
//!
//! 1. Create the index's draft, by which other saves and their sweeps know of this one.
//! 2. Install each shard. The old index does not name it, or names the same bytes.
//! 3. Sync the folder, so that no crash can leave an index without its shards.
//! 4. Install the index, which is the instant of the change, and sync the folder again.
//! 5. Remove the old shards, with a [`Sweep`].
//!
//! A failure before step 4 removes the shards that it added. A kill leaves them to a later save.

use std::io::{BufWriter, IntoInnerError, Write};
use std::path::Path;

use super::elements::encode::{Encoder, Item, total_bytes};
use super::fault::{Fallible, refuse};
use super::format::index::{self, INDEX_ENDING, SHARD_ENDING};
use super::format::safetensors::Plan;
use super::fs::draft::Draft;
use super::fs::replace::Replacement;
use super::fs::sweep::Sweep;
use super::options::Options;

const DEFAULT_SHARD_BYTES: u64 = 5_000_000_000;

pub(super) fn save(items: &[Item<'_>], path: &Path, options: &Options) -> Fallible<()> {
    let Some(name) =
        (path.file_name().and_then(|name| name.to_str())).filter(|n| !n.contains('\\'))
    else {
        refuse!("an index names its shards after itself, so its name must be Unicode with no `\\`");
    };
    let stem = strip_ending(strip_ending(name, INDEX_ENDING), SHARD_ENDING);
    let groups = split(items, options.shard_bytes.unwrap_or(DEFAULT_SHARD_BYTES));
    let plans = groups.iter().map(|group| Plan::new(group, options));
    let plans = plans.collect::<Fallible<Vec<_>>>()?;

    let shard_name = |number: usize, hash: u64, id: &str| {
        let count = plans.len();
        format!("{stem}-{number:05}-of-{count:05}-{hash:016x}{id}{SHARD_ENDING}")
    };
    let index_text = |shards: &[String]| {
        let places = groups.iter().zip(shards);
        let places =
            places.flat_map(|(group, shard)| group.iter().map(|item| (item.name, &**shard)));
        index::text(places, total_bytes(items), options)
    };
    // Hashes have one length, so an index that would be too long is refused now.
    index_text(&Vec::from_iter(
        (1..=plans.len()).map(|number| shard_name(number, 0, "")),
    ))?;

    // Indexes with one stem share a key, or one's sweep could remove the other's new shards.
    let replacement = Replacement::begin(path, &format!("{stem}{INDEX_ENDING}"))?;
    let mut pending = Pending {
        index: replacement.draft()?,
        added: Vec::new(),
    };
    replacement.clear_abandoned(&pending.index);
    let sweep = Sweep::new(&replacement, path, stem, options);
    sweep.run(&pending.index); // To make room.
    let id = match replacement.rivals(&pending.index) {
        Ok(rivals) if rivals.is_empty() => String::new(),
        _ => format!("-{:016x}", pending.index.id()),
    };

    let (mut encoder, mut shards) = (Encoder::start(items, options)?, Vec::new());
    for ((plan, group), number) in plans.iter().zip(&groups).zip(1..) {
        let mut draft = BufWriter::new(replacement.draft()?);
        let hash = plan.write(
            |position, out| encoder.write(&group[position], out),
            &mut draft,
        )?;
        let shard = shard_name(number, hash, &id);
        if !replacement.folder().join(&shard).try_exists()? {
            pending.added.push(shard.clone());
        }
        (draft.into_inner().map_err(IntoInnerError::into_error)?).install(&shard)?;
        shards.push(shard);
    }
    replacement.sync_folder()?;

    pending.index.write_all(index_text(&shards)?.as_bytes())?;
    pending.index.install(name)?;
    drop(pending);
    replacement.confirm()?;

    if let Ok(draft) = replacement.draft() {
        sweep.run(&draft);
    }
    Ok(())
}

fn strip_ending<'a>(name: &'a str, ending: &str) -> &'a str {
    let split = name.split_at_checked(name.len().saturating_sub(ending.len()));
    split
        .filter(|(_, end)| end.eq_ignore_ascii_case(ending))
        .map_or(name, |(stem, _)| stem)
}

/// Runs of `items` that take at most `limit` bytes, or are one item.
fn split<'a>(mut items: &'a [Item<'a>], limit: u64) -> Vec<&'a [Item<'a>]> {
    let mut groups = Vec::new();
    while !items.is_empty() {
        let mut bytes = 0;
        let fitting = items.iter().take_while(|item| {
            bytes += item.layout.bytes();
            bytes <= limit
        });
        let (group, rest) = items.split_at(fitting.count().max(1));
        groups.push(group);
        items = rest;
    }
    groups
}

/// An index's draft, and the shards that were added for it.
struct Pending {
    index: Draft,
    added: Vec<String>,
}

impl Drop for Pending {
    fn drop(&mut self) {
        // Once the draft is gone, an index may name them: ours, or that of a later save.
        self.index.remove_claimed(&self.added);
    }
}
