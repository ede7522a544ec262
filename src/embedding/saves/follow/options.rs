//! How a follower is opened.

use std::path::{Path, PathBuf};

use super::follower::StoreFollower;
use crate::embedding::row::Precision;
use crate::error::Result;

/// The choices for a [`StoreFollower`], from [`StoreFollower::options`].
///
/// ```
/// use tensorhold::embedding::{Precision, StoreFollower};
/// # let (model, cache) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
///
/// let options = StoreFollower::options().precision(Precision::Int8);
/// // SAFETY: only followers write in that folder.
/// let follower = unsafe { options.cache(&cache) }.open(&model)?;
/// # Ok::<(), tensorhold::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct FollowerOptions {
    precision: Option<Precision>,
    cache: Option<PathBuf>,
}

impl StoreFollower {
    /// Returns the options for opening a follower with a cache, or with rows of another precision.
    pub fn options() -> FollowerOptions {
        FollowerOptions::default()
    }
}

impl FollowerOptions {
    /// Serves all tables in this precision, whatever precision they were trained in. Weights are
    /// rounded to the nearest.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.precision = Some(precision);
        self
    }

    /// Keeps the rows in memory-mapped files under `folder`, which must be on a local disk. All
    /// followers of one model and one precision that are given this folder then share one copy. The
    /// first follower to see a save writes the files, and the others wait for it.
    ///
    /// The files are private to their owner, and may be deleted at any time. If a file has changed
    /// or the machine has rebooted, the file is checked against its checksum before it is mapped,
    /// and the cache is rebuilt if it is damaged.
    ///
    /// On Windows the files inherit the permissions of `folder`, so choose one that only you can use.
    ///
    /// # Safety
    ///
    /// Nothing may write to a file under `folder`, or truncate one, while a follower or one of its
    /// snapshots has that file mapped. Followers themselves only add and remove files.
    #[allow(unsafe_code)]
    pub unsafe fn cache(mut self, folder: impl AsRef<Path>) -> Self {
        self.cache = Some(folder.as_ref().into());
        self
    }

    /// Opens a follower with these options, as [`StoreFollower::open`] does with the defaults.
    ///
    /// # Errors
    ///
    /// The errors of [`StoreFollower::open`].
    pub fn open(&self, path: impl AsRef<Path>) -> Result<StoreFollower> {
        StoreFollower::open_with(path.as_ref(), self.precision, self.cache.as_deref())
    }
}
