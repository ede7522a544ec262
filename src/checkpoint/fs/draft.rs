//! A hidden file that becomes part of a checkpoint by a rename, and how to tell an abandoned one.
//!
//! A draft is named `.tensorhold-KEY-MACHINE-ID.draft`. `KEY` stands for the target, and `ID` is
//! random, so no two saves ever write to one file.
//!
//! A lock may hold on one machine only, or not at all. So a draft's owner locks it, and checks that
//! the lock keeps out a second descriptor. Only then does `MACHINE` name the running kernel and the
//! mount, and only a save that shares both, and whose own lock passed, takes a free lock as proof
//! that the owner is dead. Anyone else waits until the draft is [`ABANDONED_AFTER`] old. If its
//! owner was only stalled, its rename fails, and with it the save: no draft is ever made again.

use std::fs::{self, File, Permissions, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use twox_hash::XxHash3_64;

use super::write_behind::WriteBehind;
use crate::checkpoint::source::{inode, is_at};

pub(crate) const PREFIX: &str = ".tensorhold-";
const ENDING: &str = ".draft";

const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// Linux draws a random id at each boot, which containers share, as they share its locks.
pub(crate) static BOOT_ID: LazyLock<Option<Vec<u8>>> =
    LazyLock::new(|| fs::read("/proc/sys/kernel/random/boot_id").ok());

/// A number that no other call returns, in this process or any other.
pub(crate) fn random_id() -> u64 {
    // A forked process has its parent's keys.
    RandomState::new().hash_one((std::process::id(), SystemTime::now()))
}

/// Two mounts of one network folder have different devices, and may not share local locks.
fn machine(folder: &Path) -> Option<u64> {
    let (device, _) = inode(&fs::metadata(folder).ok()?)?;
    Some(XxHash3_64::oneshot_with_seed(device, BOOT_ID.as_ref()?))
}

/// Dropping a draft removes it, unless it has been installed.
pub(crate) struct Draft {
    file: WriteBehind,
    path: PathBuf,
    id: u64,
    /// The kernel and mount on which the file's lock is known to hold.
    machine: Option<u64>,
}

impl Draft {
    pub(crate) fn create(
        folder: &Path,
        key: u64,
        permissions: Option<&Permissions>,
    ) -> io::Result<Self> {
        let on = |machine: Option<u64>| {
            let id = random_id();
            let name = format!(
                "{PREFIX}{key:016x}-{:016x}-{id:016x}{ENDING}",
                machine.unwrap_or(0)
            );
            let path = folder.join(name);
            let file = WriteBehind::create(&path, permissions)?;
            Ok(Self {
                file,
                path,
                id,
                machine,
            })
        };
        let draft = on(machine(folder))?;
        match draft.machine.is_none() || draft.lock() {
            true => Ok(draft),
            false => on(None),
        }
    }

    /// Locks the file, and says whether that works and came before anyone took it for abandoned.
    fn lock(&self) -> bool {
        let (file, path) = (self.file.file(), &self.path);
        let keeps_out =
            |other: File| matches!(other.try_lock_shared(), Err(TryLockError::WouldBlock));
        file.try_lock().is_ok()
            && is_at(file, path).is_ok_and(|there| there)
            && File::open(path).is_ok_and(keeps_out)
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    /// Removes `files`, on which only this draft's existence gives its save a claim. Any that stay
    /// are left to a later save.
    pub(crate) fn remove_claimed(&self, files: impl IntoIterator<Item = impl AsRef<Path>>) {
        for file in files.into_iter().take_while(|_| self.path.exists()) {
            let _ = fs::remove_file(self.path.with_file_name(file.as_ref()));
        }
    }

    /// Syncs the file and renames it to `name`. It stays open, and so locked, until then.
    pub(crate) fn install(&mut self, name: impl AsRef<Path>) -> io::Result<()> {
        self.file.sync()?;
        fs::rename(&self.path, self.path.with_file_name(name.as_ref())).map_err(|cause| match cause
            .kind()
        {
            kind @ io::ErrorKind::NotFound => {
                io::Error::new(kind, "its draft was removed during the save")
            }
            _ => cause,
        })
    }

    /// Removes the file at `path` if it is another save's draft, and that save is over.
    pub(crate) fn remove_if_abandoned(&self, path: &Path) {
        let Some(other) = path
            .file_name()
            .and_then(|name| Name::parse(name.to_str()?))
            .filter(|other| other.id != self.id)
        else {
            return;
        };
        // Both times are the file server's, so this machine's clock may be wrong.
        let modified = |path| fs::metadata(path).ok()?.modified().ok();
        let age = || modified(&*self.path)?.duration_since(modified(path)?).ok();
        let is_old = age() > Some(ABANDONED_AFTER);
        // The lock is held until the file is gone, in case its owner has only just created it.
        let free_lock = (self.machine == Some(other.machine))
            .then(|| File::open(path).map(|file| file.try_lock_shared().map(|()| file)));
        let abandoned = match &free_lock {
            Some(Ok(Ok(_))) => true,
            Some(Ok(Err(TryLockError::WouldBlock))) => false,
            _ => is_old,
        };
        if abandoned {
            let _ = fs::remove_file(path);
        }
    }
}

/// What a draft's name says.
pub(crate) struct Name {
    pub(crate) key: u64,
    machine: u64,
    pub(crate) id: u64,
}

impl Name {
    pub(crate) fn parse(name: &str) -> Option<Self> {
        let parts = name.strip_prefix(PREFIX)?.strip_suffix(ENDING)?.split('-');
        let mut numbers = parts.map_while(|part| u64::from_str_radix(part, 16).ok());
        Some(Self {
            key: numbers.next()?,
            machine: numbers.next()?,
            id: numbers.next()?,
        })
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Seek for Draft {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path); // If it stays, a later save removes it.
    }
}
