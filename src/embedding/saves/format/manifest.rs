//! A manifest, which lists a folder's saves and their files.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use twox_hash::XxHash3_64;

use super::contents::Contents;
use super::file::{File, Hex};
use crate::checkpoint::fault::{Fallible, Fault, refuse};
use crate::error::Result;

const FORMAT: &str = "tensorhold-store";
pub(super) const VERSION: u64 = 2;

/// The whole text of `store.json`. It makes a release that reads only version 1 refuse the folder.
pub(crate) const MARKER_TEXT: &str = r#"{"format": "tensorhold-store", "version": 2}"#;

/// The largest size of a manifest.
pub(crate) const MAX_BYTES: u64 = 1 << 30;
pub(crate) const MAX_STEP: u64 = i64::MAX as u64;

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Manifest {
    /// The ids of the stores that have saved here, oldest first. The last one has taken the folder
    /// over from the others.
    pub(crate) savers: Vec<Hex>,
    /// A chain is a full save and the deltas that follow it. Chains and their saves are oldest
    /// first.
    pub(crate) chains: Vec<Vec<Save>>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Save {
    /// A random id that identifies this save.
    pub(crate) id: Hex,
    /// The id of the training run that made this save. A save of version 1 has none.
    pub(crate) run: Option<Hex>,
    /// The id of the store that made this save. A save of version 1 has none.
    pub(crate) saver: Option<Hex>,
    pub(crate) step: u64,
    /// The file that holds the save's [`Contents`], unless they are `inline`.
    pub(crate) contents: Option<File>,
    pub(crate) rows: Vec<File>,
    pub(crate) dense: Option<File>,
    /// The save's contents, if they came from a manifest of version 1, which embeds them.
    #[serde(skip)]
    pub(crate) inline: Option<Contents>,
}

impl Save {
    pub(crate) fn files(&self) -> impl Iterator<Item = &File> {
        self.contents.iter().chain(&self.rows).chain(&self.dense)
    }

    /// The id of the save's run. A save of version 1 has none, so its own id is used instead.
    pub(crate) fn run(&self) -> u64 {
        self.run.unwrap_or(self.id).0
    }

    pub(crate) fn read_contents(&self, folder: &Path) -> Result<Cow<'_, Contents>> {
        let Some(file) = &self.contents else {
            return Ok(Cow::Borrowed(
                self.inline.as_ref().expect("the manifest was checked"),
            ));
        };
        file.read(folder, |listed| {
            let contents: Contents =
                serde_json::from_slice(&listed.read_all()?).map_err(|cause| {
                    Fault::Refused(format!("it is no save's list of tables: {cause}"))
                })?;
            contents.check(self.step, self.rows.len())?;
            Ok(Cow::Owned(contents))
        })
    }
}

/// The outer JSON object of a manifest. The body, `folder`, is parsed only after the format, the
/// version and the checksum have been checked.
#[derive(Deserialize, Serialize)]
pub(super) struct Envelope<'a> {
    format: &'a str,
    pub(super) version: u64,
    checksum: Option<Hex>,
    /// The manifest's body. In version 1 this member is called `chains`, and has only the chains.
    #[serde(borrow, alias = "chains")]
    folder: Option<&'a RawValue>,
}

/// The checksum of a manifest's body. It ignores carriage returns, which a copy in text mode adds.
fn checksum(body: &RawValue) -> Hex {
    Hex(XxHash3_64::oneshot(body.get().replace('\r', "").as_bytes()))
}

fn damaged(cause: serde_json::Error) -> Fault {
    Fault::Refused(format!("it is damaged, or is no store's manifest: {cause}"))
}

impl<'a> Envelope<'a> {
    /// Parses a manifest's envelope, or returns `None` if `text` is cut short.
    ///
    /// A flipped bit cannot be mistaken for truncation, because a manifest has many lines: a string
    /// that has lost its closing quote causes a syntax error at the next line break.
    pub(super) fn parse(text: &'a [u8]) -> Fallible<Option<Self>> {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        // After a power cut, the bytes that had not reached the disk may read as zeros.
        let zeros = text.iter().rev().take_while(|&&byte| byte == 0).count();
        let envelope: Self = match serde_json::from_slice(&text[..text.len() - zeros]) {
            Err(cause) if cause.is_eof() => return Ok(None),
            parsed => parsed.map_err(damaged)?,
        };
        let Self {
            format, version, ..
        } = envelope;
        if format != FORMAT {
            refuse!("it is no store's manifest: its format is {format:?}");
        } else if !(1..=VERSION).contains(&version) {
            refuse!(
                "its format has version {version}, and this release reads versions 1 to {VERSION}"
            );
        }
        Ok(Some(envelope))
    }

    /// Checks the body against its checksum, and parses it.
    pub(super) fn body<T: DeserializeOwned>(&self) -> Fallible<T> {
        let Some(body) = self
            .folder
            .filter(|&body| self.checksum == Some(checksum(body)))
        else {
            refuse!("it does not match its checksum, so it is damaged, edited or reformatted");
        };
        serde_json::from_str(body.get()).map_err(damaged)
    }
}

impl Manifest {
    pub(crate) fn text(&self) -> Fallible<String> {
        let body = serde_json::to_string_pretty(self).and_then(RawValue::from_string);
        let body = body.expect("keys are text");
        let envelope = Envelope {
            format: FORMAT,
            version: VERSION,
            checksum: Some(checksum(&body)),
            folder: Some(&body),
        };
        // The text ends with its closing brace, so it parses only once every byte has been written.
        let text = serde_json::to_string_pretty(&envelope).expect("keys are text");
        check_length(text.len() as u64).map(|()| text)
    }

    pub(crate) fn saves(&self) -> impl DoubleEndedIterator<Item = &Save> {
        self.chains.iter().flatten()
    }

    /// Whether the saves belong to the run with this id. A manifest only ever lists one run. But a
    /// run that began in version 1 has several ids, one for each of its version 1 saves.
    pub(crate) fn is_of_run(&self, run: u64) -> bool {
        self.saves().any(|save| save.run() == run)
    }

    pub(crate) fn steps(&self) -> Vec<u64> {
        let mut steps = Vec::from_iter(self.saves().map(|save| save.step));
        steps.dedup();
        steps
    }

    pub(crate) fn file_names(&self) -> BTreeSet<&str> {
        self.saves()
            .flat_map(Save::files)
            .map(|file| &*file.name)
            .collect()
    }

    pub(super) fn check(&self) -> Fallible<()> {
        for chain in &self.chains {
            if !chain.is_sorted_by_key(|save| save.step)
                || chain.last().is_none_or(|last| last.step > MAX_STEP)
            {
                refuse!("the steps of its saves do not follow one another");
            }
        }
        let mut names = BTreeSet::new();
        for save in self.saves() {
            save.files().try_for_each(File::check)?;
            if let Some(file) = save
                .contents
                .iter()
                .chain(&save.rows)
                .find(|file| !names.insert(&file.name))
            {
                refuse!("it lists {:?} twice", file.name);
            }
            match (&save.inline, &save.contents) {
                (Some(contents), _) => contents.check(save.step, save.rows.len())?,
                (None, None) => refuse!("its save of step {} has no list of tables", save.step),
                (None, Some(_)) => {}
            }
        }
        Ok(())
    }
}

pub(super) fn check_length(bytes: u64) -> Fallible<()> {
    if bytes > MAX_BYTES {
        refuse!("a manifest may have {MAX_BYTES} bytes, and this one has {bytes}");
    }
    Ok(())
}
