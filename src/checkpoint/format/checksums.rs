//! The checksums that we keep where other readers ignore them. Each is XXH3-64, in 16 hex digits.
//!
//! They cover what a file means and not how it is spelled, so they survive a program that reorders
//! it or adds metadata. `docs/concurrent-types/checkpoints.md` specifies them, and stored files depend on that.

use std::collections::BTreeSet;
use std::hash::Hasher;

use twox_hash::XxHash3_64;

use crate::checkpoint::fault::{Fallible, Fault};
use crate::checkpoint::options::Metadata;

/// The checksum of the list of tensors, then that of each one's elements, in order of name.
const TENSORS: &str = "tensorhold.xxh3.tensors";
/// A checksum for each other pair in the metadata.
const PAIRS: &str = "tensorhold.xxh3.metadata";
/// Present if the key `format` is ours and not the user's.
const ADDED_FORMAT: &str = "tensorhold.added-format";

/// How many keys [`sign`] adds to metadata that has none, and so the most that it ever adds.
pub(crate) const MAX_ADDED_KEYS: u64 = 4;

const DIGITS: usize = 16;

/// Elements are hashed in blocks of this size, whose hashes are added, so threads can share a tensor.
pub(crate) const BLOCK_BYTES: usize = 1 << 20;

/// What `bytes` add to their tensor's checksum. They start at `offset`, where a block starts.
pub(crate) fn of_elements(offset: u64, bytes: &[u8]) -> u64 {
    let blocks = (offset / BLOCK_BYTES as u64..).zip(bytes.chunks(BLOCK_BYTES));
    blocks.fold(0, |sum, (number, block)| {
        sum.wrapping_add(XxHash3_64::oneshot_with_seed(number, block))
    })
}

/// The checksum of a sequence of texts and numbers.
pub(crate) struct Digest(XxHash3_64);

impl Digest {
    pub(crate) fn new() -> Self {
        Self(XxHash3_64::new())
    }

    pub(crate) fn number(&mut self, number: u64) {
        self.0.write(&number.to_le_bytes());
    }

    pub(crate) fn text(&mut self, text: impl AsRef<[u8]>) {
        self.number(text.as_ref().len() as u64);
        self.0.write(text.as_ref());
    }

    /// Adds one entry of a list of tensors.
    pub(crate) fn tensor(&mut self, name: &str, dtype: &str, shape: &[usize]) {
        self.text(name);
        self.text(dtype);
        self.number(shape.len() as u64);
        shape.iter().for_each(|&axis| self.number(axis as u64));
    }

    pub(crate) fn finish(&self) -> u64 {
        self.0.finish()
    }
}

fn of_pair((key, value): (&String, &String)) -> u64 {
    let mut digest = Digest::new();
    digest.text(key);
    digest.text(value);
    digest.finish()
}

/// The user's metadata with its checksums, and those of the `list` of tensors and their `elements`.
pub(crate) fn sign(metadata: &Metadata, list: &Digest, elements: &[u64]) -> Metadata {
    let mut signed = metadata.clone();
    // transformers and accelerate take a file with no metadata, but none that has some and no format.
    if signed.is_empty() {
        signed.insert("format".into(), "pt".into());
        signed.insert(ADDED_FORMAT.into(), String::new());
    }
    let pairs = to_hex(signed.iter().map(of_pair));
    let tensors = to_hex([list.finish()].iter().chain(elements).copied());
    signed.extend([(PAIRS.into(), pairs), (TENSORS.into(), tensors)]);
    signed
}

/// Verifies `metadata` and the `list` of `count` tensors, and returns the checksums of their
/// elements, if the file has any.
pub(crate) fn verify(
    metadata: &Metadata,
    list: &Digest,
    count: usize,
) -> Fallible<Option<Vec<u64>>> {
    let recorded = [PAIRS, TENSORS].map(|key| metadata.get(key));
    if recorded == [None, None] {
        return Ok(None);
    }
    let [Some(pairs), Some(mut tensors)] = recorded.map(|hex| from_hex(hex?)) else {
        return Err(mismatch("its checksums cannot be read"));
    };
    let present = BTreeSet::from_iter(metadata.iter().map(of_pair));
    if !pairs.iter().all(|pair| present.contains(pair)) {
        return Err(mismatch("its metadata does not match its checksum"));
    }
    if tensors.len() != count + 1 || tensors.remove(0) != list.finish() {
        return Err(mismatch(
            "its tensors' names, types and shapes do not match their checksum",
        ));
    }
    Ok(Some(tensors))
}

/// Whether the JSON in `text` has checksums anywhere.
pub(crate) fn are_in(text: &[u8]) -> bool {
    text.windows(PAIRS.len()).any(|key| key == PAIRS.as_bytes())
}

/// Takes out the `format` that [`sign`] added. Its other keys are reserved ones.
pub(crate) fn remove_added_format(metadata: &mut Metadata) {
    if metadata.contains_key(ADDED_FORMAT) && metadata.get("format").is_some_and(|f| f == "pt") {
        metadata.remove("format");
    }
}

pub(crate) fn mismatch(what: &str) -> Fault {
    Fault::Refused(format!(
        "{what}, so the file is damaged or another program has changed it; to take it as it is, \
         set the option `skip_checksums`"
    ))
}

fn to_hex(checksums: impl Iterator<Item = u64>) -> String {
    checksums.map(|sum| format!("{sum:0DIGITS$x}")).collect()
}

fn from_hex(hex: &str) -> Option<Vec<u64>> {
    let (checksums, []) = hex.as_bytes().as_chunks::<DIGITS>() else {
        return None;
    };
    let parse = |digits: &[u8; DIGITS]| u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
    checksums.iter().map(parse).collect()
}
