//! Replaces a file on any file system, a mounted bucket included.
//!
//! Such a bucket may refuse renames, locks, seeks, and writes after a sync. Its files need no draft,
//! because each appears only once it is complete.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufWriter, ErrorKind, IntoInnerError, Write};
use std::path::{Path, PathBuf};

use super::draft::{PREFIX, random_id};
use super::replace::replace;
use super::write_behind::WriteBehind;
use crate::checkpoint::fault::{Fallible, Fault};

/// Writes a file's contents from front to back.
type Contents<'a> = &'a dyn Fn(&mut dyn Write) -> Fallible<()>;

/// Like [`replace`]. Where there are no renames, an old file is removed only once a hidden copy of
/// the new one is complete, so `contents` may run twice.
pub(crate) fn replace_forwards(
    path: &Path,
    file_name: &OsStr,
    contents: Contents<'_>,
) -> Fallible<()> {
    if can_rename_beside(path)? {
        return replace(path, file_name, |draft| contents(draft));
    } else if !path.exists() {
        return create(path, contents);
    }
    let copy = hidden_beside(path);
    create(&copy, contents)?;
    fs::remove_file(path).inspect_err(|_| _ = fs::remove_file(&copy))?;
    create(path, contents)?;
    let _ = fs::remove_file(copy);
    Ok(())
}

fn hidden_beside(path: &Path) -> PathBuf {
    // A save removes a draft with such a name once it is a day old.
    path.with_file_name(format!(
        "{PREFIX}{0:016x}-{0:016x}-{1:016x}.draft",
        0,
        random_id()
    ))
}

/// Finds out by renaming an empty file.
fn can_rename_beside(path: &Path) -> io::Result<bool> {
    let (from, to) = (hidden_beside(path), hidden_beside(path));
    drop(WriteBehind::create(&from, None)?);
    let renamed = fs::rename(&from, &to);
    let _ = fs::remove_file(if renamed.is_ok() { to } else { from });
    match renamed {
        Err(cause)
            if matches!(
                cause.kind(),
                ErrorKind::Unsupported | ErrorKind::PermissionDenied
            ) =>
        {
            Ok(false)
        }
        renamed => renamed.map(|()| true),
    }
}

fn create(path: &Path, contents: Contents<'_>) -> Fallible<()> {
    let mut file = BufWriter::new(WriteBehind::create(path, None)?);
    let write = || {
        contents(&mut file)?;
        Ok(file
            .into_inner()
            .map_err(IntoInnerError::into_error)?
            .finish()?)
    };
    let written: Fallible<()> = write();
    written.inspect_err(|fault| match fault {
        // Another mount has taken the name meanwhile, so the file there is not ours.
        Fault::Io(cause) if cause.kind() == ErrorKind::StaleNetworkFileHandle => {}
        _ => _ = fs::remove_file(path),
    })
}
