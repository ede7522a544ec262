//! A new file that starts going to the disk while it is still being written.
//!
//! Left alone, the system keeps a gigabyte in memory until the final sync, so that the copying and
//! the disk take turns. Here Linux is asked to start on what has been written so far. That request is
//! no sync, which matters on a mounted bucket: there a sync ends the file.

#![allow(unsafe_code)]

use std::fs::{File, Permissions};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

/// The disk is started after each run of this many bytes.
const RUN_BYTES: usize = 16 << 20;

pub(crate) struct WriteBehind {
    file: File,
    /// The bytes written since the disk was last started.
    unstarted: usize,
}

impl WriteBehind {
    /// Creates the file at `path`, and fails if there is one.
    pub(crate) fn create(path: &Path, permissions: Option<&Permissions>) -> io::Result<Self> {
        let mut options = File::options();
        #[cfg(unix)]
        if let Some(permissions) = permissions {
            use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
            options.mode(permissions.mode()); // So that it is never more open than it should be.
        }
        let file = options.write(true).create_new(true).open(path)?;
        if let Some(permissions) = permissions {
            let _ = file.set_permissions(permissions.clone()); // Not every file system has them.
        }
        Ok(Self { file, unstarted: 0 })
    }

    pub(crate) fn file(&self) -> &File {
        &self.file
    }

    /// Puts all of the file on the disk.
    pub(crate) fn sync(&self) -> io::Result<()> {
        or_fsync(&self.file, self.file.sync_all())
    }

    /// Syncs the file and closes it. Some mounted buckets store a file only as it is closed, so an
    /// error from closing counts.
    pub(crate) fn finish(self) -> io::Result<()> {
        self.sync()?;
        #[cfg(unix)]
        {
            use std::os::fd::{IntoRawFd, RawFd};

            unsafe extern "C" {
                fn close(file: RawFd) -> std::ffi::c_int;
            }
            // SAFETY: this is POSIX's signature, and `into_raw_fd` has made the descriptor ours to close.
            if unsafe { close(self.file.into_raw_fd()) } != 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(())
    }
}

impl Write for WriteBehind {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.unstarted += written;
        if self.unstarted >= RUN_BYTES {
            self.unstarted = 0;
            #[cfg(all(target_os = "linux", not(miri)))]
            {
                let file = std::os::fd::AsRawFd::as_raw_fd(&self.file);
                // SAFETY: the call touches no memory. If the disk fails, the final sync reports that.
                unsafe { libc::sync_file_range(file, 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
            }
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Seek for WriteBehind {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}

/// On macOS a sync is `F_FULLFSYNC`, which SMB and some other file systems refuse. There, a plain
/// `fsync` is the most that can be had.
#[cfg(unix)]
pub(crate) fn or_fsync(file: &File, synced: io::Result<()>) -> io::Result<()> {
    use std::os::fd::{AsFd, BorrowedFd};

    // SAFETY: this is POSIX's signature, and the call touches no memory.
    unsafe extern "C" {
        safe fn fsync(file: BorrowedFd<'_>) -> std::ffi::c_int;
    }
    /// Darwin's `EINVAL`, `ENOTTY`, `ENOTSUP` and `EOPNOTSUPP`.
    const REFUSALS: [i32; 4] = [22, 25, 45, 102];

    match synced.as_ref().err().and_then(io::Error::raw_os_error) {
        Some(code) if cfg!(target_vendor = "apple") && REFUSALS.contains(&code) => {
            match fsync(file.as_fd()) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        }
        _ => synced,
    }
}

#[cfg(not(unix))]
pub(crate) fn or_fsync(_: &File, synced: io::Result<()>) -> io::Result<()> {
    synced
}
