//! An open file that any number of threads read, each at a position of its own.
//!
//! There is no memory map, so a file that is cut short under us gives an error and not a signal.
//! A file that is renamed over or deleted, as by a save, goes on giving its old contents.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::fault::{Fallible, Fault, refuse};

/// A position in an open file. Clones share the file.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    open: Arc<Open>,
    position: u64,
}

#[derive(Debug)]
struct Open {
    file: File,
    stamp: Stamp,
}

/// What tells one file, as it was at one time, from any other.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stamp {
    path: PathBuf,
    len: u64,
    modified: Option<SystemTime>,
    inode: Option<(u64, u64)>,
}

impl Stamp {
    pub(crate) fn modified(&self) -> Option<SystemTime> {
        self.modified
    }

    pub(crate) fn is_current(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|now| {
            (now.len(), now.modified().ok(), inode(&now)) == (self.len, self.modified, self.inode)
        })
    }

    fn of(file: &File, path: &Path) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            path: path.to_owned(),
            len: metadata.len(),
            modified: metadata.modified().ok(),
            inode: inode(&metadata),
        })
    }
}

/// A file that is kept open, or one that is opened again for each read.
#[derive(Clone, Debug)]
pub(crate) enum Handle {
    Open(Source),
    Closed(Arc<Stamp>),
}

impl Handle {
    pub(crate) fn path(&self) -> &Path {
        match self {
            Self::Open(source) => source.path(),
            Self::Closed(stamp) => &stamp.path,
        }
    }

    pub(crate) fn at(&self, position: u64) -> Fallible<Source> {
        let stamp = match self {
            Self::Open(source) => return Ok(source.at(position)),
            Self::Closed(stamp) => stamp,
        };
        match Source::open(&stamp.path) {
            Ok(source) if source.open.stamp == **stamp => Ok(source.at(position)),
            Err(Fault::Io(cause)) if cause.kind() != io::ErrorKind::NotFound => Err(cause.into()),
            _ => refuse!("it has been changed or removed since it was opened; open it again"),
        }
    }

    /// Refuses a file that another program has rewritten in place, since its headers are stale.
    pub(crate) fn check_unchanged(&self) -> Fallible<()> {
        let Open { file, stamp } = &*self.at(0)?.open;
        if Stamp::of(file, &stamp.path)? != *stamp {
            refuse!("it has been written to since it was opened; open it again");
        }
        Ok(())
    }
}

impl Source {
    pub(crate) fn open(path: &Path) -> Fallible<Self> {
        // Look before opening, since opening a pipe waits for its writer.
        if !fs::metadata(path)?.is_file() {
            refuse!("it is not an ordinary file");
        }
        let file = File::open(path)?;
        let stamp = Stamp::of(&file, path)?;
        let open = Arc::new(Open { file, stamp });
        Ok(Self { open, position: 0 })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.open.stamp.path
    }

    pub(crate) fn stamp(&self) -> &Stamp {
        &self.open.stamp
    }

    /// The length that the file had when it was opened.
    pub(crate) fn len(&self) -> u64 {
        self.open.stamp.len
    }

    pub(crate) fn at(&self, position: u64) -> Self {
        let open = self.open.clone();
        Self { open, position }
    }

    /// A handle that takes no file descriptor, and does not depend on the working directory.
    pub(crate) fn close(self) -> io::Result<Handle> {
        let (path, stamp) = (std::path::absolute(self.path())?, self.open.stamp.clone());
        Ok(Handle::Closed(Arc::new(Stamp { path, ..stamp })))
    }

    /// Whether the process could open `count` more files.
    pub(crate) fn has_spare_descriptors(&self, count: usize) -> bool {
        let copies = (0..count).map(|_| self.open.file.try_clone());
        copies.collect::<io::Result<Vec<_>>>().is_ok()
    }

    /// Whether the path that was opened now leads to another file, or to none.
    pub(crate) fn is_replaced(&self) -> bool {
        is_at(&self.open.file, self.path()).is_ok_and(|there| !there)
    }

    /// Asks Linux to drop its copy of some bytes, so that the next read of them goes to the disk.
    #[allow(unsafe_code, unused_variables)]
    pub(crate) fn forget_cached(&self, start: u64, len: usize) {
        #[cfg(all(target_os = "linux", not(miri)))]
        {
            let file = std::os::fd::AsRawFd::as_raw_fd(&self.open.file);
            // SAFETY: the call touches no memory. If it is refused, the copy is read instead.
            unsafe { libc::posix_fadvise(file, start as _, len as _, libc::POSIX_FADV_DONTNEED) };
        }
    }

    /// [`read_header`] at `position`, with one allocation and only if the file is that long.
    pub(crate) fn read_header(&self, position: u64, len: u64) -> Fallible<Vec<u8>> {
        if len > self.len().saturating_sub(position) {
            refuse!("{ENDS_IN_HEADER}");
        }
        read_header(self.at(position), len)
    }
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        #[cfg(unix)]
        let read = std::os::unix::fs::FileExt::read_at(&self.open.file, buffer, self.position)?;
        #[cfg(windows)]
        let read =
            std::os::windows::fs::FileExt::seek_read(&self.open.file, buffer, self.position)?;
        self.position += read as u64;
        Ok(read)
    }
}

impl Seek for Source {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.len().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        // The system refuses an offset near `i64::MAX`, which would read as a fault of the disk.
        let position = position.filter(|&position| position <= self.len());
        self.position = position.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(self.position)
    }
}

/// Refuses data that does not end where a header says that it does.
pub(crate) fn check_length(expected: u64, actual: u64) -> Fallible<()> {
    if actual < expected {
        refuse!(
            "it is truncated, as by an unfinished download: its header calls for {expected} bytes, \
             and it has {actual}"
        );
    }
    if actual > expected {
        let extra = actual - expected;
        refuse!("it has {extra} bytes after its last tensor, which its header does not describe");
    }
    Ok(())
}

const ENDS_IN_HEADER: &str =
    "it is truncated, as by an unfinished download: it ends inside its header";

/// Reads the next `len` bytes, a number that the caller has checked against a limit.
pub(crate) fn read_header(reader: impl Read, len: u64) -> Fallible<Vec<u8>> {
    let mut header = Vec::new();
    if header
        .try_reserve_exact(len.try_into().unwrap_or(usize::MAX))
        .is_err()
    {
        return Err(Fault::Memory(format!("{len} bytes of the header")));
    }
    reader.take(len).read_to_end(&mut header)?;
    if (header.len() as u64) < len {
        refuse!("{ENDS_IN_HEADER}");
    }
    Ok(header)
}

/// Whether `path` leads to `file`. Only Unix can tell one file from another that took its name.
pub(crate) fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    use io::ErrorKind::{NotFound, StaleNetworkFileHandle};
    let compare = || io::Result::Ok(inode(&file.metadata()?) == inode(&fs::metadata(path)?));
    compare().or_else(|cause| match cause.kind() {
        NotFound | StaleNetworkFileHandle => Ok(false),
        _ => Err(cause),
    })
}

#[cfg(unix)]
pub(crate) fn inode(metadata: &fs::Metadata) -> Option<(u64, u64)> {
    use std::os::unix::fs::MetadataExt;
    Some((metadata.dev(), metadata.ino()))
}

#[cfg(not(unix))]
pub(crate) fn inode(_: &fs::Metadata) -> Option<(u64, u64)> {
    None
}
