//! Saves and loads snapshots as safetensors, sharded safetensors, `.npy` and `.npz`.
//!
//! ```
//! use tensorhold::{ConcurrentHolder, Holder, Tensor, checkpoint, ndarray::array};
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("model.safetensors");
//!
//! let holder = ConcurrentHolder::new();
//! holder.set("w", Tensor::from(array![1.0_f32, 2.0]))?;
//! checkpoint::save(&holder.snapshot(), &path)?; // Other threads go on writing.
//!
//! holder.remove("w")?;
//! holder.restore(&checkpoint::load(&path)?)?; // Every name changes at one instant.
//! assert_eq!(holder.get("w")?.view::<f32>()?[1], 2.0);
//! # Ok::<(), tensorhold::Error>(())
//! ```
//!
//! [`Options`] has the same three calls with metadata, limits and progress. Everything here waits
//! for the disk, so it is not lock-free, but it holds up no reader or writer of a holder.

// What all the rest share.
pub(crate) mod fault;
mod options;
pub(crate) mod source;

mod elements;
pub(crate) mod format;
pub(crate) mod fs;

// Whole loads and saves.
mod catalogue;
mod folder;
mod opened;
mod reading;
pub(crate) mod saving;
mod shards;

mod training;

use std::path::Path;

pub use opened::{Checkpoint, TensorInfo, UnsupportedInfo};
pub use options::{Options, Progress};
pub use training::{Interrupt, Saver};

use crate::device::Device;
use crate::error::Result;
use crate::holder::Snapshot;
use crate::sync::with_enough_stack;

/// Writes `snapshot` to `path`, in the format that its extension names in any case.
///
/// | `path` ends in | Format |
/// |---|---|
/// | `.index.json` | safetensors shards beside that index |
/// | `.npz` | NumPy's archive |
/// | `.npy` | NumPy's single array, whose name is not stored |
/// | anything else, unless it names another format, as `.pt` does | safetensors |
///
/// So a `.bin` or `.ckpt` file gets safetensors, **not** PyTorch's pickle. For that, load it in
/// Python with `safetensors.torch.load_file`, and call `torch.save`.
///
/// Within one build, the same contents give the same bytes. If the save fails, or the process or the
/// machine dies, `path` holds the previous checkpoint or the new one, whole. If `path` is a symbolic
/// link, the link itself is replaced.
///
/// **Not lock-free:** it waits for the disk. Saves to one path take turns where the file system has
/// locks, and are safe where it has none. The first saves in a process may also wait for one of them
/// to read the machine's boot id.
///
/// A sharded save then **deletes the previous checkpoint's shards**, unless another index in the
/// folder, with a name such as `best.index.json`, names them too.
///
/// # Errors
///
/// [`Error::Io`](crate::Error::Io) if the disk refuses, and
/// [`Error::Checkpoint`](crate::Error::Checkpoint) if the format cannot hold a tensor or a name.
/// Also if the folder would have both `model.safetensors` and its `.index.json`, of which other
/// loaders could take the older.
pub fn save<D: Device>(snapshot: &Snapshot<D>, path: impl AsRef<Path>) -> Result<()> {
    Options::new().save(snapshot, path)
}

/// Reads every tensor of the checkpoint at `path`. It is [`open`], then [`Checkpoint::load`].
///
/// # Errors
///
/// Those of [`open`] and of [`Checkpoint::load`].
pub fn load(path: impl AsRef<Path>) -> Result<Snapshot> {
    Options::new().load(path)
}

/// Opens the checkpoint at `path` and reads its headers, but no tensor.
///
/// The file's contents decide the format, whatever it is called. A folder stands for its
/// `model.safetensors`, its `model.safetensors.index.json`, or else its only safetensors model, or
/// else its only NumPy file. An index decides which tensors are taken from its shards. The array in
/// an `.npy` file is named after the file, less its extension.
///
/// # Errors
///
/// [`Error::Io`](crate::Error::Io) if it cannot be read,
/// [`Error::Checkpoint`](crate::Error::Checkpoint) if it is damaged or is no checkpoint,
/// and [`Error::CheckpointLimit`](crate::Error::CheckpointLimit) if it is past a limit.
pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
    Options::new().open(path)
}

impl Options {
    /// [`save`], with these options.
    ///
    /// # Errors
    ///
    /// Also if the format has no place for the metadata, is not sharded but has a shard size, or
    /// is not `.npz` but is to be compressed.
    pub fn save<D: Device>(&self, snapshot: &Snapshot<D>, path: impl AsRef<Path>) -> Result<()> {
        let (tensors, path) = (Vec::from_iter(snapshot.iter()), path.as_ref());
        with_enough_stack(|| saving::save(&tensors, path, self)).map_err(|fault| fault.saving(path))
    }

    /// [`load`], with these options.
    ///
    /// # Errors
    ///
    /// Those of [`load`].
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Snapshot> {
        self.open(path)?.load()
    }

    /// [`open`], with these options, which the [`Checkpoint`] keeps.
    ///
    /// # Errors
    ///
    /// Those of [`open`].
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        with_enough_stack(|| Checkpoint::open(path.as_ref(), self))
    }
}
