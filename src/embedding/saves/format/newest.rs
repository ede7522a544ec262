//! Finds a folder's newest manifest, while concurrent saves may be adding and removing manifests.

use std::io::{self, ErrorKind, Read};
use std::path::Path;

use super::manifest::{self, Envelope, MAX_BYTES, Manifest, VERSION};
use super::names::{Listing, MARKER, manifest_name};
use super::version_1;
use crate::checkpoint::fault::{Fallible, Fault, refuse};
use crate::checkpoint::source::{Source, Stamp};
use crate::error::{Error, Result};
use crate::sync::with_enough_stack;

/// The most attempts at a load. Without a limit, a load that is always overtaken by the deletion of
/// old saves would retry for ever.
const MAX_LOADS: usize = 100;

pub(crate) const NOT_A_FOLDER: &str = "it is a file, and a store is saved as a folder";

/// The state of a folder at one reading: its newest manifest, and a listing of its files.
pub(crate) struct Newest {
    /// The finished manifest with the highest number. It is empty if the folder has none.
    pub(crate) manifest: Manifest,
    /// That manifest's number, or 0 if it is of version 1 or there is none.
    pub(crate) number: u64,
    /// Identifies the file that the manifest was read from.
    pub(crate) stamp: Option<Stamp>,
    /// The size of the manifest's text.
    pub(crate) bytes: u64,
    /// Whether `store.json` names the current version.
    pub(crate) is_marked: bool,
    pub(crate) listing: Listing,
}

/// Returns the text of a manifest and the stamp of its file, or `None` if the file is missing.
fn read_text(path: &Path) -> Fallible<Option<(Vec<u8>, Stamp)>> {
    let read = || {
        let (source, mut text) = (Source::open(path)?, Vec::new());
        manifest::check_length(source.len())?;
        source.at(0).take(MAX_BYTES).read_to_end(&mut text)?;
        Ok(Some((text, source.stamp().clone())))
    };
    match read() {
        Err(Fault::Io(cause))
            if matches!(
                cause.kind(),
                ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle
            ) =>
        {
            Ok(None)
        }
        read => read,
    }
}

impl Newest {
    /// Reads the folder, which must exist.
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        Self::read_below(folder, u64::MAX)
    }

    /// Like [`read`](Self::read), but ignores manifests whose number is `end` or higher. A save
    /// with a number above `end` may have removed all the manifests below `end`, and the result
    /// then has an empty manifest.
    pub(crate) fn read_below(folder: &Path, end: u64) -> Result<Self> {
        if folder.is_file() {
            return Err(Fault::Refused(NOT_A_FOLDER.into()).loading(folder));
        }
        let list = || Listing::of(folder).map_err(|cause| Fault::Io(cause).loading(folder));
        let mut listing = list()?;
        for tries_left in (0..MAX_LOADS).rev() {
            let newest = with_enough_stack(|| Self::among(listing, folder, end))?;
            let Some(file) = newest
                .listing
                .files
                .keys()
                .next()
                .filter(|_| newest.stamp.is_none() && newest.listing.highest() <= end)
            else {
                return Ok(newest);
            };
            // There are saves' files but no manifest. A folder gets a manifest before any such
            // file, but later saves may have removed the manifests that we listed. So list again
            // before reporting an error.
            listing = list()?;
            if listing == newest.listing || tries_left == 0 {
                let cause = format!(
                    "it has saves' files such as `{file}`, and its manifest is missing or cut short; put \
                     that back, or use an empty folder"
                );
                return Err(Fault::Io(io::Error::new(ErrorKind::NotFound, cause)).loading(folder));
            }
        }
        unreachable!("the last try returns")
    }

    /// Reads the newest finished manifest in `listing` whose number is below `end`, and
    /// `store.json`.
    fn among(listing: Listing, folder: &Path, end: u64) -> Result<Self> {
        let mut newest = Self {
            manifest: Manifest::default(),
            number: 0,
            stamp: None,
            bytes: 0,
            is_marked: false,
            listing,
        };
        for number in Vec::from_iter(newest.listing.manifests.range(..end).rev().copied()) {
            let path = folder.join(manifest_name(number));
            match newest.take_numbered(&path, number) {
                Ok(true) => break,
                Ok(false) => {}
                Err(Fault::Refused(reason)) => {
                    let advice =
                        "put the original back, or remove it to go back to the manifest before";
                    return Err(Fault::Refused(format!("{reason}; {advice}")).loading(&path));
                }
                Err(fault) => return Err(fault.loading(&path)),
            }
        }
        let path = folder.join(MARKER);
        newest
            .take_marker(&path)
            .map_err(|fault| fault.loading(&path))?;
        Ok(newest)
    }

    /// Loads the manifest at `path` into `self`. Returns false if it is missing or unfinished.
    fn take_numbered(&mut self, path: &Path, number: u64) -> Fallible<bool> {
        let Some((text, stamp)) = read_text(path)? else {
            return Ok(false);
        };
        let Some(envelope) = Envelope::parse(&text)? else {
            return Ok(false);
        };
        if envelope.version != VERSION {
            refuse!(
                "it is damaged: a numbered manifest cannot have version {}",
                envelope.version
            );
        }
        self.take(envelope.body()?, number, stamp, &text)
            .map(|()| true)
    }

    /// Reads `store.json`. If that is a manifest of version 1, it is used until a save in the
    /// current version has finished.
    fn take_marker(&mut self, path: &Path) -> Fallible<()> {
        let Some((text, stamp)) = read_text(path)? else {
            return Ok(());
        };
        match Envelope::parse(&text)?.map(|envelope| (envelope.version, envelope)) {
            Some((VERSION, _)) => self.is_marked = true,
            Some((_, envelope)) if self.manifest.saves().all(|save| save.run.is_none()) => {
                self.take(version_1::read(&envelope)?, 0, stamp, &text)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn take(&mut self, manifest: Manifest, number: u64, stamp: Stamp, text: &[u8]) -> Fallible<()> {
        manifest.check()?;
        (self.manifest, self.number, self.stamp, self.bytes) =
            (manifest, number, Some(stamp), text.len() as u64);
        Ok(())
    }

    /// Runs `load` on the folder's newest manifest. If `load` fails on a file that a later save has
    /// since deleted, this retries with the new manifest.
    pub(crate) fn load_with<R>(
        folder: &Path,
        mut load: impl FnMut(&Self) -> Result<R>,
    ) -> Result<R> {
        let mut newest = Self::read(folder)?;
        for _ in 1..MAX_LOADS {
            let outcome = load(&newest);
            let Err(Error::Io { path, .. }) = &outcome else {
                return outcome;
            };
            newest = Self::read(folder)?;
            if newest
                .manifest
                .file_names()
                .iter()
                .any(|name| path.ends_with(name))
            {
                return outcome;
            }
        }
        load(&newest)
    }
}
