//! A cache's folder. The user's has one for each model, precision, release and user, so none of those can meet another's files.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use twox_hash::XxHash3_64;

use super::catalog::Catalog;
use crate::checkpoint::fs::draft::random_id;
use crate::embedding::row::Precision;

/// It changes with the layout of the files, if that does so within one release.
const LAYOUT: u32 = 3;

const PREFIX: &str = "tensorhold-";
const CATALOG: &str = "catalog";
/// Whoever reads or replaces the catalog holds this file's lock.
const TURN: &str = "turn.lock";
/// Every follower that uses the folder shares this file's lock.
const USERS: &str = "users.lock";

/// Another model's folder is removed once it has no follower, and none has taken a turn there for this long.
const ABANDONED: Duration = Duration::from_secs(24 * 60 * 60);

pub(super) struct Folder {
    pub(super) path: PathBuf,
    /// What the names of all of this model's folders start with.
    model: String,
    users: Option<File>,
}

/// The right to read and to replace the catalog.
pub(crate) struct Turn(File);

impl Drop for Turn {
    /// Closing the file would not be enough, if another thread has forked meanwhile.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl Folder {
    /// The folder in `cache` for the saves in `source`.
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

    /// Waits for the turn at the catalog, which lasts while the result lives. It makes the folder if that is not there.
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

    /// An empty one, if it is missing or damaged.
    pub(super) fn read_catalog(&self) -> Catalog {
        let text = fs::read(self.path.join(CATALOG)).ok();
        text.and_then(|text| Catalog::parse(&text))
            .unwrap_or_default()
    }

    /// Nothing is synced, since no file is trusted after a reboot until it has been checked.
    pub(super) fn write_catalog(&self, catalog: &Catalog) -> io::Result<()> {
        let (id, mut file) = self.create()?;
        file.write_all(&catalog.text())?;
        fs::rename(self.file(id), self.path.join(CATALOG))
    }

    pub(super) fn file(&self, id: u64) -> PathBuf {
        self.path.join(format!("{id:016x}.rows"))
    }

    /// A new file, and its random id.
    pub(super) fn create(&self) -> io::Result<(u64, File)> {
        let id = random_id();
        private()
            .create_new(true)
            .open(self.file(id))
            .map(|file| (id, file))
    }

    /// Removes a layer's file. If it stays, it is left to the next sweep.
    pub(super) fn remove(&self, id: u64) {
        let _ = fs::remove_file(self.file(id));
    }

    /// Removes all layers but those of these `ids`. Any that stays is left to the next sweep.
    pub(super) fn sweep(&self, ids: impl Iterator<Item = u64>) {
        let kept = BTreeSet::from_iter(ids.map(|id| self.file(id)));
        let is_old = |path: &PathBuf| {
            path.extension().is_some_and(|end| end == "rows") && !kept.contains(path)
        };
        list(&self.path)
            .filter(is_old)
            .for_each(|path| drop(fs::remove_file(path)));
    }

    /// Removes the folders that no follower uses: this model's at once, and other models' once they have been abandoned.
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
            // A removal that was cut short may have taken the lock's file and left the layers.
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
            // Under its new name nobody can join it, and it is still removed if this process ends first.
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

/// Waits again whenever a signal's handler has ended the wait.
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

/// Whether a file belongs to this process's user. Any does, where the system does not say who that is.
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

/// The user that this process makes files as, where the system says.
fn user() -> Option<u32> {
    #[cfg(target_os = "linux")]
    #[allow(unsafe_code)]
    // SAFETY: the call has no requirement.
    return Some(unsafe { libc::geteuid() });
    #[cfg(not(target_os = "linux"))]
    None
}

/// A number that changes if a file is written or replaced, or if the machine reboots, where the system can tell.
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
