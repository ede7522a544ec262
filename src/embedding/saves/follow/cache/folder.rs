//! A cache's folder. The folder that the user names has a subfolder for each combination of model,
//! precision, release and user, so followers that differ in any of those never share files.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use twox_hash::XxHash3_64;

use super::catalog::Catalog;
use crate::checkpoint::fs::draft::random_id;
use crate::embedding::row::Precision;

/// The version of the files' layout. Increase it if the layout changes within one release.
const LAYOUT: u32 = 3;

const PREFIX: &str = "tensorhold-";
const CATALOG: &str = "catalog";
/// Whoever reads or replaces the catalog holds this file's lock.
const TURN: &str = "turn.lock";
/// Every follower that uses the folder shares this file's lock.
const USERS: &str = "users.lock";

/// Another model's folder is removed if no follower has it open, and none has locked its catalog
/// for this long.
const ABANDONED: Duration = Duration::from_secs(24 * 60 * 60);

/// The subfolder that holds one model's catalog and layers.
pub(super) struct Folder {
    pub(super) path: PathBuf,
    /// The prefix of the names of all of this model's subfolders.
    model: String,
    /// The open [`USERS`] file, whose shared lock keeps other processes from removing the folder.
    users: Option<File>,
}

/// The held lock on [`TURN`], which gives the right to read and to replace the catalog.
pub(crate) struct Turn(File);

impl Drop for Turn {
    /// Unlocks explicitly. Closing the file would not release the lock if another thread has forked
    /// meanwhile, because the child shares the open file.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl Folder {
    /// Works out which subfolder of `cache` is for the saves in `source`. It creates nothing.
    pub(super) fn new(
        cache: &Path,
        source: &Path,
        precision: Option<Precision>,
    ) -> io::Result<Self> {
        let hash = |bytes: &[u8]| format!("{:016x}", XxHash3_64::oneshot(bytes));
        let model = format!(
            "{PREFIX}{}-",
            hash(source.canonicalize()?.as_os_str().as_encoded_bytes())
        );
        let kind = format!(
            "{} {LAYOUT} {} {precision:?} {:?}",
            env!("CARGO_PKG_VERSION"),
            std::env::consts::ARCH,
            user()
        );
        let path = std::path::absolute(cache)?.join(format!("{model}{}", hash(kind.as_bytes())));
        Ok(Self {
            path,
            model,
            users: None,
        })
    }

    /// Waits for the catalog's lock, which is held until the result is dropped. It creates the
    /// folder if that does not exist.
    pub(super) fn take_turn(&mut self) -> io::Result<Turn> {
        // Another process may be removing the folder as an abandoned one.
        let users = (0..100).find_map(|_| match self.join() {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            joined => Some(joined),
        });
        self.users = Some(users.unwrap_or_else(|| self.join())?);
        let turn = private().create(true).open(self.path.join(TURN))?;
        through_signals(|| turn.lock()).map(|()| Turn(turn))
    }

    /// Creates the folder if need be, and registers as one of its users by taking a shared lock on
    /// [`USERS`]. Fails with `NotFound` if another process removed the folder meanwhile.
    fn join(&self) -> io::Result<File> {
        fs::create_dir_all(self.path.parent().expect("it is in the user's folder"))?;
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&self.path)?;
        if !is_the_users(&fs::symlink_metadata(&self.path)?) {
            return Err(io::Error::new(
                ErrorKind::PermissionDenied,
                "it belongs to another user",
            ));
        }
        let (path, now) = (self.path.join(USERS), SystemTime::now());
        let users = private().create(true).open(&path)?;
        through_signals(|| users.lock_shared())?;
        users.set_modified(now)?;
        fs::metadata(path).map(|_| users)
    }

    /// Reads the catalog. If the file is missing or damaged, the result is an empty catalog.
    pub(super) fn read_catalog(&self) -> Catalog {
        let text = fs::read(self.path.join(CATALOG)).ok();
        text.and_then(|text| Catalog::parse(&text))
            .unwrap_or_default()
    }

    /// Replaces the catalog by a rename. Nothing is synced, because after a reboot no file is
    /// trusted until it has been checked.
    pub(super) fn write_catalog(&self, catalog: &Catalog) -> io::Result<()> {
        let (id, mut file) = self.create()?;
        file.write_all(&catalog.text())?;
        fs::rename(self.file(id), self.path.join(CATALOG))
    }

    pub(super) fn file(&self, id: u64) -> PathBuf {
        self.path.join(format!("{id:016x}.rows"))
    }

    /// Creates a new file for a layer, and returns its random id with the file.
    pub(super) fn create(&self) -> io::Result<(u64, File)> {
        let id = random_id();
        private()
            .create_new(true)
            .open(self.file(id))
            .map(|file| (id, file))
    }

    /// Removes a layer's file. If that fails, the next sweep tries again.
    pub(super) fn remove(&self, id: u64) {
        let _ = fs::remove_file(self.file(id));
    }

    /// Removes all layers except those with these `ids`. If a removal fails, the next sweep tries
    /// again.
    pub(super) fn sweep(&self, ids: impl Iterator<Item = u64>) {
        let kept = BTreeSet::from_iter(ids.map(|id| self.file(id)));
        let is_old = |path: &PathBuf| {
            path.extension().is_some_and(|end| end == "rows") && !kept.contains(path)
        };
        list(&self.path)
            .filter(is_old)
            .for_each(|path| drop(fs::remove_file(path)));
    }

    /// Removes the sibling folders that no follower is using. Those of this model are removed at
    /// once, and those of other models after [`ABANDONED`].
    pub(super) fn sweep_others(&self) {
        for path in self
            .path
            .parent()
            .into_iter()
            .flat_map(list)
            .filter(|path| *path != self.path)
        {
            let name = path
                .file_name()
                .and_then(|name| name.to_str())
                .unwrap_or_default();
            let is_ours = |found: fs::Metadata| found.is_dir() && is_the_users(&found);
            let is_a_cache =
                is_a_caches_name(name) && fs::symlink_metadata(&path).is_ok_and(is_ours);
            // Create the lock file if it is missing, because an interrupted removal may have
            // deleted it and left the layers.
            let Some(users) = is_a_cache
                .then(|| private().create(true).open(path.join(USERS)).ok())
                .flatten()
            else {
                continue;
            };
            let idle = users
                .metadata()
                .and_then(|found| found.modified())
                .ok()
                .and_then(|time| time.elapsed().ok());
            // Rename the folder first, so that no follower can join it. The new name is still that
            // of a cache, so a later sweep removes it if this process dies first.
            let hidden = path.with_file_name(format!("{}{:016x}", self.model, random_id()));
            if (name.starts_with(&self.model) || idle.is_some_and(|idle| idle > ABANDONED))
                && users.try_lock().is_ok()
                && fs::rename(&path, &hidden).is_ok()
            {
                let _ = fs::remove_dir_all(hidden);
            }
        }
    }
}

/// Calls `wait` again whenever a signal interrupts it.
fn through_signals(wait: impl Fn() -> io::Result<()>) -> io::Result<()> {
    loop {
        match wait() {
            Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

fn is_a_caches_name(name: &str) -> bool {
    let is_a_hash =
        |text: &str| text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let hashes = name
        .strip_prefix(PREFIX)
        .and_then(|rest| rest.split_once('-'));
    hashes.is_some_and(|(model, kind)| is_a_hash(model) && is_a_hash(kind))
}

/// Whether a file belongs to this process's user. It is always true on a system where the user is
/// unknown.
fn is_the_users(found: &fs::Metadata) -> bool {
    user().is_none() || owner(found) == user()
}

fn list(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

/// Options that open a file for reading and writing, and create it accessible only to its owner.
fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

#[allow(unused_variables)]
fn owner(found: &fs::Metadata) -> Option<u32> {
    #[cfg(unix)]
    return Some(std::os::unix::fs::MetadataExt::uid(found));
    #[cfg(not(unix))]
    None
}

/// This process's effective user id, or `None` on systems other than Linux.
fn user() -> Option<u32> {
    #[cfg(unix)]
    #[allow(unsafe_code)]
    // SAFETY: the call has no requirement.
    return Some(unsafe { libc::geteuid() });
    #[cfg(not(unix))]
    None
}

/// A hash that changes if the file is written or replaced, or if the machine reboots. It is `None`
/// on a system that cannot tell.
#[allow(unused_variables)]
pub(super) fn stamp(found: &fs::Metadata) -> Option<u64> {
    #[cfg(target_os = "linux")]
    {
        use std::os::unix::fs::MetadataExt;

        use crate::checkpoint::fs::draft::BOOT_ID;

        let facts = (
            BOOT_ID.as_ref()?,
            found.dev(),
            found.ino(),
            found.len(),
            found.ctime(),
            found.ctime_nsec(),
        );
        Some(XxHash3_64::oneshot(format!("{facts:?}").as_bytes()))
    }
    #[cfg(not(target_os = "linux"))]
    None
}
