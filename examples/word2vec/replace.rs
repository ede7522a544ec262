//! Writes a file so that a failure or a crash leaves the old one or the new one, whole.
//!
//! The new contents go to a *draft* beside the file, which is synced and then renamed over it.
//! `tempfile` makes the draft, and removes it after any failure. `atomic-write-file` does not: it
//! leaves its draft behind when the sync or the rename fails, as on a full disk or a mount point.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// Fails now if [`write`] would fail to open `path` later. Leaves any file there as it is.
pub fn check_writable(path: &Path) -> io::Result<()> {
    // Opening a named pipe and closing it again would tell its reader that the data has ended.
    #[cfg(unix)]
    if fs::metadata(path).is_ok_and(|old| std::os::unix::fs::FileTypeExt::is_fifo(&old.file_type()))
    {
        return Ok(());
    }
    match File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            File::options().append(true).open(path).map(drop)
        }
        Err(error) => Err(error),
    }
}

/// Gives `path` the contents that `fill` writes. A symbolic link stays, and its file is replaced.
///
/// What cannot be replaced is written in place: a pipe, a device, an open descriptor, a file that
/// is a mount point, or one whose folder is closed to us. `fill` may then run a second time.
pub fn write(path: &Path, fill: impl Fn(&File) -> io::Result<()>) -> io::Result<()> {
    let old = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        old => Some(old?),
    };
    let in_place = || fill(&File::create(path)?);
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return in_place();
    }
    let Some(target) = follow_links(path)? else {
        return in_place();
    };
    let folder = folder_of(&target);
    let replaced = draft_in(folder, old.as_ref()).and_then(|draft| {
        fill(draft.as_file())?;
        sync(draft.as_file())?;
        Ok(draft.persist(&target)?)
    });
    match replaced.map_err(|error| (error.kind(), error)) {
        // Not every system lets a folder be opened.
        Ok(_) => File::open(folder).map_or(Ok(()), |folder| sync(&folder)),
        Err((
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem | ErrorKind::ResourceBusy,
            error,
        )) if old.is_some() => {
            let path = path.display();
            eprintln!("warning: {path} cannot be replaced, so it is written in place: {error}");
            in_place()
        }
        Err((_, error)) => Err(error),
    }
}

/// The name that `path` leads to, or `None` for an open descriptor such as `/dev/stdout`, whose
/// holder would keep the old file.
fn follow_links(path: &Path) -> io::Result<Option<PathBuf>> {
    let folder = folder_of(path).canonicalize()?;
    if folder.starts_with("/proc") || folder == Path::new("/dev/fd") {
        return Ok(None);
    }
    match path.is_symlink() {
        true => follow_links(&folder.join(path.read_link()?)),
        false => Ok(Some(path.to_owned())),
    }
}

/// An empty file with the permissions of `old`, or else those of any new file.
fn draft_in(folder: &Path, old: Option<&Metadata>) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    if old.is_none() {
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    }
    let draft = (builder.prefix(".word2vec-").suffix(".draft")).tempfile_in(folder)?;
    if let Some(old) = old {
        // Only root may give a file away, and not every file system has owners or permissions.
        #[cfg(unix)]
        {
            use std::os::unix::fs::{MetadataExt, fchown};
            let _ = fchown(&draft, None, Some(old.gid()));
            let _ = fchown(&draft, Some(old.uid()), None);
        }
        let _ = draft.as_file().set_permissions(old.permissions());
    }
    Ok(draft)
}

/// Syncs `file`, where its file system has a way to.
fn sync(file: &File) -> io::Result<()> {
    file.sync_all().or_else(|error| match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Unsupported => Ok(()),
        // What macOS answers on an SMB share.
        _ if error.raw_os_error() == Some(libc::ENOTSUP) => Ok(()),
        _ => Err(error),
    })
}

pub fn folder_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|parent| *parent != Path::new(""));
    parent.unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use tempfile::TempDir;

    use super::*;

    fn old_file() -> (TempDir, PathBuf) {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("vectors");
        fs::write(&path, "old").unwrap();
        (folder, path)
    }

    #[cfg(unix)]
    fn write_new(path: &Path) {
        check_writable(path).unwrap();
        write(path, |mut file| file.write_all(b"new")).unwrap();
    }

    #[test]
    fn the_old_file_stays_whole_during_a_write_and_after_a_failed_one() {
        let (folder, path) = old_file();
        for target in [&path, &folder.path().join("unborn")] {
            let failed = write(target, |mut file| {
                file.write_all(b"half")?;
                assert_eq!(fs::read(&path)?, b"old");
                Err(ErrorKind::StorageFull.into())
            });
            assert_eq!(failed.unwrap_err().kind(), ErrorKind::StorageFull);
            assert_eq!(fs::read(&path).unwrap(), b"old");
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        }
    }

    #[cfg(unix)]
    #[test]
    fn permissions_are_those_of_the_old_file_or_of_any_new_one() {
        use std::os::unix::fs::PermissionsExt;

        let (folder, path) = old_file();
        let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
        let unborn = folder.path().join("unborn");
        write_new(&unborn);
        assert_eq!(mode(&unborn), mode(&path));
        for kept in [0o640, 0o666] {
            fs::set_permissions(&path, PermissionsExt::from_mode(kept)).unwrap();
            write_new(&path);
            assert_eq!(mode(&path), kept);
        }
    }

    #[cfg(unix)]
    #[test]
    fn links_stay_and_their_file_is_replaced() {
        let (folder, path) = old_file();
        let [near, far] = ["near", "far"].map(|name| folder.path().join(name));
        std::os::unix::fs::symlink("vectors", &near).unwrap();
        std::os::unix::fs::symlink(&near, &far).unwrap();
        let reader = File::open(&path).unwrap();
        write_new(&far);
        assert!(near.is_symlink() && far.is_symlink());
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(io::read_to_string(reader).unwrap(), "old");
    }

    #[cfg(unix)]
    #[test]
    fn pipes_and_descriptors_are_written_in_place() {
        use std::os::fd::AsRawFd;

        let (folder, path) = old_file();
        let held = File::options().read(true).write(true).open(path).unwrap();
        write_new(format!("/dev/fd/{}", held.as_raw_fd()).as_ref());
        assert_eq!(io::read_to_string(held).unwrap(), "new");

        let pipe = folder.path().join("pipe");
        let made = std::process::Command::new("mkfifo").arg(&pipe).status();
        assert!(made.unwrap().success());
        check_writable(&pipe).unwrap(); // It has no reader yet.
        std::thread::scope(|scope| {
            scope.spawn(|| write_new(&pipe));
            assert_eq!(fs::read(&pipe).unwrap(), b"new");
        });
        assert!(!pipe.is_file());
    }
}
