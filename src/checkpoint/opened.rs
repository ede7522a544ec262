//! A checkpoint whose headers have been read.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::catalogue::{Catalogue, Entry};
use super::elements::layout::Unsupported;
use super::fault::Fault;
use super::options::Options;
use super::{folder, reading};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::holder::{Snapshot, SupplierHolder};
use crate::sync::with_enough_stack;
use crate::tensor::{DType, Tensor};

/// An open checkpoint, from which tensors are read when they are wanted. Clones share it.
///
/// It keeps its files open, so it goes on giving the same tensors after a [`save`](super::save) to
/// the same path. If another program writes into a file instead, reads from it are refused. With
/// more shards than the process may keep open, each is opened when it is read, and a read after
/// such a save is refused too.
///
/// Reading a tensor is not lock-free: it waits for the disk and for threads of its own, which share
/// a mutex around their queue. It never waits for another caller.
///
/// ```
/// use tensorhold::{ConcurrentHolder, Holder, Snapshot, SupplierHolder, Tensor, checkpoint};
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// # let w = Tensor::from(tensorhold::ndarray::array![1.0_f32, 2.0]);
/// # checkpoint::save(&Snapshot::from_iter([("w", w)]), &path)?;
///
/// let holder = SupplierHolder::new(ConcurrentHolder::new());
/// checkpoint::open(&path)?.supply(&holder); // Reads no tensor.
/// assert_eq!(holder.get("w")?.shape(), [2]); // Reads this one.
/// # Ok::<(), tensorhold::Error>(())
/// ```
#[derive(Clone)]
pub struct Checkpoint(Arc<Shared>);

/// One tensor of a [`Checkpoint`], without its elements.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo<'a> {
    /// The name.
    pub name: &'a str,
    /// The element type.
    pub dtype: DType,
    /// The length of each axis.
    pub shape: &'a [usize],
}

/// A member of a [`Checkpoint`] whose elements no tensor can hold, such as complex numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnsupportedInfo<'a> {
    /// The name.
    pub name: &'a str,
    /// The element type as the file spells it, perhaps with its meaning. It is for people to read.
    pub dtype: &'a str,
    /// The length of each axis.
    pub shape: &'a [usize],
}

struct Shared {
    path: PathBuf,
    catalogue: Catalogue,
    options: Options,
}

impl Checkpoint {
    pub(super) fn open(path: &Path, options: &Options) -> Result<Self> {
        let path = folder::locate(path, options).map_err(|fault| fault.loading(path))?;
        let catalogue = Catalogue::read(&path, options).map_err(|fault| fault.loading(&path))?;
        Ok(Self(Arc::new(Shared {
            catalogue,
            options: options.clone(),
            path,
        })))
    }

    /// The text that was saved with the tensors.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.0.catalogue.metadata
    }

    /// What the headers say of each tensor, sorted by name.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = TensorInfo<'_>> {
        self.entries()
            .map(|(name, Entry { layout, .. })| TensorInfo {
                name,
                dtype: layout.dtype,
                shape: &layout.shape,
            })
    }

    /// The members that cannot be read as tensors, sorted by name. They do not hinder the others.
    pub fn unsupported(&self) -> impl ExactSizeIterator<Item = UnsupportedInfo<'_>> {
        let members = self.0.catalogue.unsupported.iter();
        members.map(|(name, Unsupported { dtype, shape })| UnsupportedInfo { name, dtype, shape })
    }

    /// Reads the tensor named `name`, afresh on each call. It is in row-major order.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if there is none, [`Error::Checkpoint`] if it is
    /// [unsupported](Self::unsupported), and those of [`load`](Self::load).
    pub fn get(&self, name: &str) -> Result<Tensor> {
        if let Some(member) = self.0.catalogue.unsupported.get(name) {
            return Err(self.refusal(name, &member.dtype, ""));
        }
        let entry = self.0.catalogue.entries.get(name);
        let entry = entry.ok_or_else(|| Error::not_found(name))?;
        Ok(self.read(&[(name, entry)])?.remove(0))
    }

    /// Reads every tensor, on up to 8 threads. [`Holder::restore`](crate::Holder::restore) puts
    /// the result into a live holder at one instant.
    ///
    /// # Errors
    ///
    /// [`Error::CheckpointLimit`] if they take more than [`Options::max_bytes`], [`Error::Io`] if
    /// a read fails, and [`Error::Checkpoint`] if the data is damaged, the file has changed, or a
    /// member is [unsupported](Self::unsupported) and [`Options::skip_unsupported`] is not set.
    /// [`Error::Exhausted`] if memory runs out.
    pub fn load(&self) -> Result<Snapshot> {
        if let Some(member) = self.unsupported().next()
            && !self.0.options.skip_unsupported
        {
            let advice = "; to load the rest without it, set the option `skip_unsupported`";
            return Err(self.refusal(member.name, member.dtype, advice));
        }
        let entries = Vec::from_iter(self.entries());
        let tensors = self.read(&entries)?;
        Ok(entries.iter().map(|&(name, _)| name).zip(tensors).collect())
    }

    /// Loads lazily: replaces all that `holder` has, at one instant, with a
    /// [cached supplier](SupplierHolder::set_cached_supplier) for each tensor.
    ///
    /// A tensor is read by the first get of its name, which fails if the read does. As with any
    /// supplier, [`remove`](crate::Holder::remove) the name before storing a tensor there.
    pub fn supply<D: Device>(&self, holder: &SupplierHolder<D>) {
        let unsupported = self
            .unsupported()
            .filter(|_| !self.0.options.skip_unsupported);
        let names = self.entries().map(|(name, _)| name);
        holder.restore_cached(names.chain(unsupported.map(|it| it.name)).map(|name| {
            let (checkpoint, wanted) = (self.clone(), name.to_owned());
            (name, move || checkpoint.get(&wanted))
        }));
    }

    fn refusal(&self, name: &str, dtype: &str, advice: &str) -> Error {
        let cause = format!("its element type is {dtype}, which a tensor cannot have{advice}");
        Fault::Refused(cause).in_tensor(name).loading(&self.0.path)
    }

    fn entries(&self) -> impl ExactSizeIterator<Item = (&str, &Entry)> {
        let entries = self.0.catalogue.entries.iter();
        entries.map(|(name, entry)| (name.as_str(), entry))
    }

    fn read(&self, entries: &[(&str, &Entry)]) -> Result<Vec<Tensor>> {
        let Shared { path, options, .. } = &*self.0;
        let memory = entries.iter().map(|(_, entry)| entry.layout.memory());
        let admitted = options
            .limits
            .check_bytes(memory.fold(0, u64::saturating_add));
        let read = admitted.and_then(|()| with_enough_stack(|| reading::read(entries, options)));
        read.map_err(|fault| fault.loading(path))
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint")
            .field("path", &self.0.path)
            .field("tensors", &self.entries().len())
            .finish()
    }
}
