//! Replaces a file so that a crash at any instant leaves the old one or the new one, whole.
//!
//! The new contents go to a *draft* in the same folder. The draft is synced, so its bytes reach
//! the disk before its name does. Then it is renamed over the target, which is the instant of the
//! change, and the folder is synced, so that the rename is on the disk when we return.
//!
//! Saves to one target take turns by a [`Lock`], where locks work. Nothing is lost where they do
//! not: each save has a [`Draft`] of its own, and the last rename wins.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, ErrorKind, IntoInnerError};
use std::path::{Path, PathBuf};

use twox_hash::XxHash3_64;

use super::draft::{self, Draft, PREFIX};
use super::lock::Lock;
use super::write_behind::or_fsync;
use crate::checkpoint::fault::{Fallible, refuse};

/// Replaces the file at `path` by what `contents` writes.
pub(crate) fn replace(
    path: &Path,
    file_name: &OsStr,
    contents: impl FnOnce(&mut BufWriter<Draft>) -> Fallible<()>,
) -> Fallible<()> {
    let replacement = Replacement::begin(path, &file_name.to_string_lossy())?;
    let draft = replacement.draft()?;
    replacement.clear_abandoned(&draft);
    let mut draft = BufWriter::new(draft);
    contents(&mut draft)?;
    let mut draft = draft.into_inner().map_err(IntoInnerError::into_error)?;
    draft.install(file_name)?;
    Ok(replacement.confirm()?)
}

/// One save's turn at a target.
pub(crate) struct Replacement {
    folder: PathBuf,
    /// Stands for the target in the names of the lock and the drafts.
    key: u64,
    /// Those of the file being replaced, which the new files inherit.
    permissions: Option<Permissions>,
    _lock: Lock,
}

impl Replacement {
    /// Waits for other saves to `target`'s folder that gave the same `key`.
    pub(crate) fn begin(target: &Path, key: &str) -> Fallible<Self> {
        let permissions = match fs::metadata(target) {
            Ok(old) if old.is_file() => Some(old.permissions()),
            Ok(old) if old.is_dir() => refuse!("it is a folder; name a file inside it"),
            Ok(_) => refuse!("it is not an ordinary file"),
            Err(cause) if cause.kind() == ErrorKind::NotFound => None,
            Err(cause) => return Err(cause.into()),
        };
        let folder = std::path::absolute(target.with_file_name("."))?;
        // A hash fits beside a name of any length. Some file systems ignore case. Releases that
        // share a folder take turns only while they agree on this name.
        let key = XxHash3_64::oneshot(key.to_lowercase().as_bytes());
        let lock = Lock::wait_for(folder.join(format!("{PREFIX}{key:016x}.lock")))?;
        Ok(Self {
            folder,
            key,
            permissions,
            _lock: lock,
        })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn draft(&self) -> io::Result<Draft> {
        Draft::create(&self.folder, self.key, self.permissions.as_ref())
    }

    /// Removes the drafts and locks that dead saves left in the folder.
    pub(crate) fn clear_abandoned(&self, ours: &Draft) {
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            match entry
                .file_name()
                .to_str()
                .filter(|name| name.starts_with(PREFIX))
            {
                Some(name) if name.ends_with(".lock") => drop(Lock::abandoned(entry.path())),
                Some(_) => ours.remove_if_abandoned(&entry.path()),
                None => {}
            }
        }
    }

    /// The ids of the other drafts for this target, whose saves may be under way.
    pub(crate) fn rivals(&self, ours: &Draft) -> io::Result<Vec<u64>> {
        let mut rivals = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            let name = entry.file_name().to_str().and_then(draft::Name::parse);
            let rival = name.filter(|name| name.key == self.key && name.id != ours.id());
            rivals.extend(rival.map(|name| name.id));
        }
        Ok(rivals)
    }

    /// Puts the renames so far on the disk, where the system has a way to.
    pub(crate) fn sync_folder(&self) -> io::Result<()> {
        sync_folder(&self.folder)
    }

    /// Like [`sync_folder`](Self::sync_folder), once the target itself has been replaced.
    pub(crate) fn confirm(&self) -> io::Result<()> {
        self.sync_folder().map_err(|cause| {
            let state = "the new checkpoint is in place, but a power cut could undo that";
            io::Error::new(cause.kind(), format!("{state}: {cause}"))
        })
    }
}

/// Puts the changes to a folder's names on the disk, where the system has a way to.
pub(crate) fn sync_folder(path: &Path) -> io::Result<()> {
    if !cfg!(unix) {
        return Ok(());
    }
    let synced = File::open(path).and_then(|folder| or_fsync(&folder, folder.sync_all()));
    synced.or_else(|cause| match cause.kind() {
        ErrorKind::InvalidInput | ErrorKind::Unsupported => Ok(()),
        _ => Err(cause),
    })
}
