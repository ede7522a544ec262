//! A manifest's entry for one file.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::names::Tag;
use crate::checkpoint::fault::{Fallible, refuse};
use crate::checkpoint::format::listed::{BLOCK_BYTES, Checksums, Listed};
use crate::error::Result;

/// A number that is written as 16 hex digits, since many JSON parsers round large numbers.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Hex(pub(crate) u64);

impl From<Hex> for String {
    fn from(Hex(number): Hex) -> Self {
        format!("{number:016x}")
    }
}

impl TryFrom<String> for Hex {
    type Error = std::num::ParseIntError;

    fn try_from(digits: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(&digits, 16).map(Self)
    }
}

/// Numbers that are written one after another, as 16 hex digits each.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
struct HexList(Vec<u64>);

impl From<HexList> for String {
    fn from(HexList(numbers): HexList) -> Self {
        numbers
            .into_iter()
            .map(|number| Self::from(Hex(number)))
            .collect()
    }
}

impl TryFrom<String> for HexList {
    type Error = &'static str;

    fn try_from(digits: String) -> Result<Self, Self::Error> {
        let number = |start| u64::from_str_radix(digits.get(start..start + 16)?, 16).ok();
        let numbers: Option<_> = (0..digits.len()).step_by(16).map(number).collect();
        numbers.map(Self).ok_or("expected groups of 16 hex digits")
    }
}

/// One file of a save, as the manifest lists it: its name, its length and its checksums.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct File {
    pub(crate) name: String,
    pub(crate) bytes: u64,
    /// The checksum of each block.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    blocks: Option<HexList>,
    /// The checksum of the file's header, which a file of version 1 has in place of `blocks`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    checksum: Option<Hex>,
}

impl File {
    pub(crate) fn new(name: String, bytes: u64, checksums: Vec<u64>) -> Self {
        let (blocks, checksum) = (Some(HexList(checksums)), None);
        Self {
            name,
            bytes,
            blocks,
            checksum,
        }
    }

    pub(super) fn check(&self) -> Fallible<()> {
        let name = &self.name;
        if Tag::of(name).is_none() {
            refuse!("it lists {name:?}, which is not the name of a save's file in this folder");
        }
        match (&self.blocks, self.checksum) {
            (Some(HexList(blocks)), None) if blocks.len() as u64 == self.blocks() => Ok(()),
            (None, Some(_)) => Ok(()),
            _ => refuse!(
                "it lacks the checksums for the {} bytes of {name:?}",
                self.bytes
            ),
        }
    }

    pub(crate) fn blocks(&self) -> u64 {
        self.bytes.div_ceil(BLOCK_BYTES as u64)
    }

    pub(crate) fn is_of_version_1(&self) -> bool {
        self.blocks.is_none()
    }

    /// Whether the file exists in `folder` with the listed length. Its contents are not checked.
    pub(crate) fn is_in(&self, folder: &Path) -> bool {
        fs::metadata(folder.join(&self.name)).is_ok_and(|found| found.len() == self.bytes)
    }

    /// Opens the file and passes it to `read`. Any error names the file.
    pub(crate) fn read<R>(
        &self,
        folder: &Path,
        read: impl FnOnce(&Listed<'_>) -> Fallible<R>,
    ) -> Result<R> {
        let checksums = match &self.blocks {
            Some(HexList(blocks)) => Checksums::OfBlocks(blocks),
            None => Checksums::OfHeader(self.checksum.map_or(0, |Hex(checksum)| checksum)),
        };
        let path = folder.join(&self.name);
        let read = Listed::open(&path, self.bytes, checksums).and_then(|listed| read(&listed));
        read.map_err(|fault| fault.loading(&path))
    }

    /// Reads the `chosen` blocks from the disk, bypassing the page cache where possible, and checks
    /// their checksums.
    pub(crate) fn verify(&self, folder: &Path, chosen: impl Fn(usize) -> bool) -> Result<()> {
        self.read(folder, |listed| {
            listed.forget_cached_blocks((0..self.blocks() as usize).filter(|&block| chosen(block)));
            listed.check(chosen)
        })
    }
}
