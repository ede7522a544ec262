//! `store.json`, which lists a folder's saves and their files. One that has been read has been checked.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use twox_hash::XxHash3_64;

use super::settings::Settings;
use crate::checkpoint::fault::{Fallible, Fault, refuse};
use crate::checkpoint::format::streamed::{Fingerprint, Listed};
use crate::checkpoint::source::Source;
use crate::embedding::row::check_rate;
use crate::embedding::versions::SHARDS;
use crate::error::{Error, Result};
use crate::sync::with_enough_stack;

pub(super) const MANIFEST: &str = "store.json";
const FORMAT: &str = "tensorhold-store";
const VERSION: u64 = 1;

pub(super) const MAX_BYTES: u64 = 256 << 20;
pub(super) const MAX_TABLES: usize = 4096;
pub(super) const MAX_STEP: u64 = i64::MAX as u64;

/// A load that is slower than retention would otherwise never end.
const MAX_LOADS: usize = 100;

pub(super) const NOT_A_FOLDER: &str = "it is a file, and a store is saved as a folder";

/// Oldest first, here and in a chain.
#[derive(Default)]
pub(super) struct Manifest {
    pub(super) chains: Vec<Chain>,
    /// Its length when it was read.
    pub(super) bytes: u64,
}

/// A full save, and the deltas that follow it.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Chain {
    pub(super) seed: u64,
    /// Those of the last save. Earlier ones have the first so many.
    pub(super) tables: Vec<Settings>,
    pub(super) saves: Vec<Save>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Save {
    pub(super) id: Hex,
    pub(super) step: u64,
    pub(super) metadata: BTreeMap<String, String>,
    pub(super) tables: Vec<SavedTable>,
    pub(super) dense: Option<File>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SavedTable {
    pub(super) learning_rate: f64,
    pub(super) updates: u64,
    /// What the table has at this save, and not what the files do.
    pub(super) rows: usize,
    pub(super) waiting: usize,
    /// They cover the shards in order. A delta may leave out shards in which nothing changed.
    pub(super) parts: Vec<Part>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Part {
    pub(super) shards: Range<usize>,
    pub(super) file: File,
}

#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    pub(super) name: String,
    pub(super) bytes: u64,
    checksum: Hex,
}

/// Written as 16 digits, since many readers of JSON round large numbers.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct Hex(pub(super) u64);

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

impl File {
    pub(super) fn new(name: String, Fingerprint { bytes, header_hash }: Fingerprint) -> Self {
        let checksum = Hex(header_hash);
        Self {
            name,
            bytes,
            checksum,
        }
    }

    /// `contents` is `dense`, or a table's number and its first shard.
    pub(super) fn name_for(step: u64, save: u64, contents: &str) -> String {
        format!("{step:012}-{save:016x}-{contents}.safetensors")
    }

    /// Whether a save could have given a file this name. No such name leaves its folder.
    fn is_named_by_a_save(name: &str) -> bool {
        let is_number =
            |part: &str, radix| !part.is_empty() && part.chars().all(|digit| digit.is_digit(radix));
        let parts = name
            .strip_suffix(".safetensors")
            .unwrap_or_default()
            .splitn(5, '-');
        let [step, save, ref contents @ ..] = Vec::from_iter(parts)[..] else {
            return false;
        };
        let is_part = contents.len() == 2 && contents.iter().all(|part| is_number(part, 10));
        step.len() >= 12
            && is_number(step, 10)
            && save.len() == 16
            && is_number(save, 16)
            && (is_part || contents == ["dense"])
    }

    /// Whether it is there, as far as its length shows.
    pub(super) fn is_in(&self, folder: &Path) -> bool {
        fs::metadata(folder.join(&self.name)).is_ok_and(|found| found.len() == self.bytes)
    }

    /// Opens it and runs `read`. An error names the file.
    pub(super) fn read<R>(
        &self,
        folder: &Path,
        read: impl FnOnce(&Listed) -> Fallible<R>,
    ) -> Result<R> {
        let (path, bytes, header_hash) = (folder.join(&self.name), self.bytes, self.checksum.0);
        let listed = Listed::open(&path, Fingerprint { bytes, header_hash });
        listed
            .and_then(|listed| read(&listed))
            .map_err(|fault| fault.loading(&path))
    }
}

/// The files in `folder` that saves have written, listed or not.
pub(super) fn saved_files(folder: &Path) -> io::Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name().into_string().ok();
        names.extend(name.filter(|name| File::is_named_by_a_save(name)));
    }
    Ok(names)
}

impl Save {
    pub(super) fn parts(&self) -> impl Iterator<Item = &File> {
        self.tables
            .iter()
            .flat_map(|table| &table.parts)
            .map(|part| &part.file)
    }

    pub(super) fn files(&self) -> impl Iterator<Item = &File> {
        self.parts().chain(&self.dense)
    }
}

/// Around the chains, which are read only once all this is right.
#[derive(Deserialize, Serialize)]
struct Envelope<'a> {
    format: &'a str,
    version: u64,
    checksum: Option<Hex>,
    #[serde(borrow)]
    chains: Option<&'a RawValue>,
}

/// Without carriage returns, which a copy in text mode adds.
fn checksum(chains: &RawValue) -> Hex {
    Hex(XxHash3_64::oneshot(
        chains.get().replace('\r', "").as_bytes(),
    ))
}

impl Manifest {
    /// Nothing if no save has been begun in `folder`, which must exist.
    pub(super) fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(MANIFEST);
        let is_missing = |opened: &Fallible<_>| matches!(opened, Err(Fault::Io(cause)) if cause.kind() == ErrorKind::NotFound);
        let mut source = Source::open(&path);
        if folder.is_file() {
            return Err(Fault::Refused(NOT_A_FOLDER.into()).loading(folder));
        } else if is_missing(&source) {
            let files = saved_files(folder).map_err(|cause| Fault::Io(cause).loading(folder))?;
            let Some(file) = files.first() else {
                return Ok(None);
            };
            // The first save writes a manifest before any other file, and may just have done so.
            source = Source::open(&path);
            if is_missing(&source) {
                let advice = "put it back, or use an empty folder";
                let cause = format!(
                    "it is missing, and its folder has saves' files such as `{file}`; {advice}"
                );
                source = Err(io::Error::new(ErrorKind::NotFound, cause).into());
            }
        }
        source
            .and_then(|source| with_enough_stack(|| Self::parse(source)))
            .map(Some)
            .map_err(|fault| fault.loading(&path))
    }

    fn parse(source: Source) -> Fallible<Self> {
        check_length(source.len())?;
        let mut text = Vec::new();
        source.take(MAX_BYTES).read_to_end(&mut text)?;
        let damaged =
            |cause| Fault::Refused(format!("it is damaged, or is no store's manifest: {cause}"));
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
        let Envelope {
            format,
            version,
            checksum: recorded,
            chains,
        } = serde_json::from_slice(text).map_err(damaged)?;
        if format != FORMAT {
            refuse!("it is no store's manifest: its format is {format:?}");
        } else if version != VERSION {
            refuse!("its format has version {version}, and this release reads version {VERSION}");
        }
        let Some(chains) = chains.filter(|&chains| recorded == Some(checksum(chains))) else {
            refuse!(
                "it does not match its checksum, so it is damaged, edited or reformatted; put the original back"
            );
        };
        let chains: Vec<Chain> = serde_json::from_str(chains.get()).map_err(damaged)?;
        chains.iter().try_for_each(Chain::check)?;
        let bytes = text.len() as u64;
        Ok(Self { chains, bytes })
    }

    pub(super) fn text(&self) -> Fallible<String> {
        let chains = serde_json::to_string_pretty(&self.chains).and_then(RawValue::from_string);
        let chains = chains.expect("keys are text");
        let (checksum, chains) = (Some(checksum(&chains)), Some(&*chains));
        let envelope = Envelope {
            format: FORMAT,
            version: VERSION,
            checksum,
            chains,
        };
        let text = serde_json::to_string_pretty(&envelope).expect("keys are text") + "\n";
        check_length(text.len() as u64).map(|()| text)
    }

    pub(super) fn saves(&self) -> impl Iterator<Item = &Save> {
        self.chains.iter().flat_map(|chain| &chain.saves)
    }

    pub(super) fn steps(&self) -> Vec<u64> {
        let mut steps = Vec::from_iter(self.saves().map(|save| save.step));
        steps.dedup();
        steps
    }

    pub(super) fn file_names(&self) -> BTreeSet<String> {
        self.saves()
            .flat_map(Save::files)
            .map(|file| file.name.clone())
            .collect()
    }

    /// Runs `load` on the manifest of `folder`, and again if it lost a file to a later save's retention.
    pub(super) fn load_with<R>(
        folder: &Path,
        mut load: impl FnMut(&Self) -> Result<R>,
    ) -> Result<R> {
        let read = || Self::read(folder).map(Option::unwrap_or_default);
        let mut manifest = read()?;
        for _ in 1..MAX_LOADS {
            let outcome = load(&manifest);
            let Err(Error::Io { path, .. }) = &outcome else {
                return outcome;
            };
            manifest = read()?;
            if manifest
                .file_names()
                .iter()
                .any(|name| path.ends_with(name))
            {
                return outcome;
            }
        }
        load(&manifest)
    }
}

fn check_length(bytes: u64) -> Fallible<()> {
    if bytes > MAX_BYTES {
        refuse!("a manifest may have {MAX_BYTES} bytes, and this one has {bytes}");
    }
    Ok(())
}

impl Chain {
    fn check(&self) -> Fallible<()> {
        let names = BTreeSet::from_iter(self.tables.iter().map(|table| &table.name));
        if self.tables.len() > MAX_TABLES || names.len() < self.tables.len() {
            refuse!("it has over {MAX_TABLES} tables, or two of one name");
        }
        let in_order = self
            .saves
            .is_sorted_by(|a, b| a.step <= b.step && a.tables.len() <= b.tables.len());
        if !in_order
            || (self.saves.last())
                .is_none_or(|last| last.step > MAX_STEP || last.tables.len() != self.tables.len())
        {
            refuse!("the steps or the tables of its saves do not follow one another");
        }
        let mut parts = BTreeSet::new();
        if let Some(file) = self
            .saves
            .iter()
            .flat_map(Save::parts)
            .find(|file| !parts.insert(&file.name))
        {
            refuse!("it lists {:?} twice", file.name);
        }
        let in_table =
            |name: &str, error: Error| Fault::Refused(error.about_table(name).to_string());
        for table in &self.tables {
            table
                .config()
                .format()
                .map_err(|error| in_table(&table.name, error))?;
        }
        for (position, save) in self.saves.iter().enumerate() {
            if let Some(file) = save
                .files()
                .find(|file| !File::is_named_by_a_save(&file.name))
            {
                refuse!(
                    "it lists {:?}, which is not the name of a save's file in this folder",
                    file.name
                );
            }
            for (Settings { name, .. }, table) in self.tables.iter().zip(&save.tables) {
                check_rate(table.learning_rate).map_err(|error| in_table(name, error))?;
                let mut ranges = table.parts.iter().map(|part| &part.shards);
                let end = ranges.try_fold(0, |end, shards| {
                    let follows = shards.start == end || shards.start > end && position > 0;
                    (follows && !shards.is_empty()).then_some(shards.end)
                });
                if !end.is_some_and(|end| end == SHARDS || end < SHARDS && position > 0) {
                    refuse!(
                        "at step {}, the files of table `{name}` do not cover its shards",
                        save.step
                    );
                } else if table.updates > save.step {
                    refuse!(
                        "at step {}, table `{name}` has had more updates than steps",
                        save.step
                    );
                }
            }
        }
        Ok(())
    }
}
