//! Replaces a file so that a crash at any instant leaves the old one or the new one, whole.
//!
//! The new contents go to a *draft* in the same folder. The draft is synced, so its bytes reach
//! the disk before its name does. Then it is renamed over the target, which is the instant of the
//! change, and the folder is synced, so that the rename is on the disk when we return.
//!
//! A draft's name follows from its target's. So a killed save's draft is not lost among others:
//! the next save to that target takes it over. A lock file, named likewise, makes those saves take
//! turns. The system releases the lock when its holder dies.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use twox_hash::XxHash3_64;

use super::fault::{Fallible, refuse};
use super::source::is_at;

/// One save's turn at a target. Dropping it removes the draft, if there is one, and ends the turn.
pub(super) struct Turn {
    folder: PathBuf,
    draft: PathBuf,
    /// Those of the file being replaced, which the new files inherit.
    permissions: Option<Permissions>,
    _lock: Lock,
}

impl Turn {
    /// Waits for other saves to `target`'s folder that gave the same `key`.
    pub(super) fn take(target: &Path, key: &str) -> Fallible<Self> {
        let permissions = match fs::metadata(target) {
            Ok(old) if old.is_file() => Some(old.permissions()),
            Ok(old) if old.is_dir() => refuse!("it is a folder; name a file inside it"),
            Ok(_) => refuse!("it is not an ordinary file"),
            Err(cause) if cause.kind() == ErrorKind::NotFound => None,
            Err(cause) => return Err(cause.into()),
        };
        let folder = std::path::absolute(target.with_file_name("."))?;
        // A hash fits beside a name of any length. Some file systems ignore case.
        let key = XxHash3_64::oneshot(key.to_lowercase().as_bytes());
        let draft = folder.join(format!(".tensorhold-{key:016x}.draft"));
        Ok(Self {
            _lock: Lock::take(draft.with_extension("lock"))?,
            folder,
            draft,
            permissions,
        })
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    /// An empty draft, in place of any that a killed save left.
    pub(super) fn draft(&self) -> io::Result<File> {
        let _ = fs::remove_file(&self.draft); // If one stays, creating ours fails.
        let file = File::create_new(&self.draft)?;
        if let Some(permissions) = &self.permissions {
            let _ = file.set_permissions(permissions.clone()); // Not every file system has them.
        }
        Ok(file)
    }

    /// Syncs `draft` and renames it to `name`.
    pub(super) fn install(&self, draft: File, name: impl AsRef<Path>) -> io::Result<()> {
        draft.sync_all()?;
        drop(draft);
        fs::rename(&self.draft, self.folder.join(name))
    }

    /// Puts the renames so far on the disk, where the system has a way to.
    pub(super) fn sync_folder(&self) -> io::Result<()> {
        if !cfg!(unix) {
            return Ok(());
        }
        let synced = File::open(&self.folder).and_then(|folder| folder.sync_all());
        synced.or_else(|cause| match cause.kind() {
            ErrorKind::InvalidInput | ErrorKind::Unsupported => Ok(()),
            _ => Err(cause),
        })
    }

    /// Like [`sync_folder`](Self::sync_folder), once the target itself has been replaced.
    pub(super) fn confirm(&self) -> io::Result<()> {
        self.sync_folder().map_err(|cause| {
            let state = "the new checkpoint is in place, but a power cut could undo that";
            io::Error::new(cause.kind(), format!("{state}: {cause}"))
        })
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.draft); // If it stays, the next save removes it.
    }
}

/// A locked file, which is removed while it is still locked.
struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    fn take(path: PathBuf) -> io::Result<Self> {
        loop {
            let file = File::options()
                .append(true)
                .read(true)
                .create(true)
                .open(&path)?;
            match file.lock() {
                Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                // Some network file systems have no locks. There the caller must take turns.
                Ok(()) | Err(_) => {}
            }
            // The save that we waited for removed its lock file, and a third may have made another.
            if is_at(&file, &path)? {
                return Ok(Self { path, _file: file });
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Elsewhere we could not tell a removed lock file from its successor, so it stays.
        if cfg!(unix) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
