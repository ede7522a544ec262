//! A tensor together with its replicas.
//!
//! Replicas belong to one version of a tensor and are replaced with it, so none is ever stale and
//! there is nothing to invalidate. Each is written at most once, into a [`OnceSlot`].
//!
//! A table's next version starts with a [`Base`] on each device: its parent's replica, or else the
//! parent's own base, behind by more rows. A base is only ever a short cut to the same replica, so
//! any race over it can cost time and nothing else. It is dropped *after* its place is filled, and
//! read *before* that place is. So whoever looks finds one of the two, and sends no whole table.

use std::convert::Infallible;
use std::sync::Arc;

use super::base::Base;
use super::{Device, Replication};
use crate::error::{Error, Result};
use crate::sync::{ArcCell, ArcSlice, OnceSlot};
use crate::tensor::Tensor;

/// One version of a tensor. Clones share the replicas, present and future.
pub(crate) struct Replicated<D: Device> {
    pub(crate) tensor: Tensor,
    devices: usize,
    /// Made on first use, since most versions on a lazy holder are never uploaded or cloned.
    replicas: OnceSlot<Replicas<D>>,
}

type Replicas<D> = ArcSlice<Place<D>>;

/// One version's place on one device.
struct Place<D: Device> {
    replica: OnceSlot<Arc<D::Replica>>,
    base: Option<ArcCell<Option<Base<D>>>>,
}

impl<D: Device> Place<D> {
    fn new(base: Option<Base<D>>) -> Self {
        Self {
            replica: OnceSlot::empty(),
            base: base.map(|base| ArcCell::new(Some(base))),
        }
    }

    /// The replica of `tensor`, which is made now if there is none.
    fn fill(&self, device: &D, tensor: &Tensor) -> Result<&Arc<D::Replica>> {
        let upload = || device.upload(tensor).map(Arc::new);
        let Some(cell) = &self.base else {
            return self.replica.get_or_try_fill(upload);
        };
        if let Some(replica) = self.replica.get() {
            return Ok(replica);
        }
        let base = cell.load();
        let replica = self.replica.get_or_try_fill(|| match &*base {
            Some(base) => base.refresh(device, tensor).map(Arc::new),
            None => upload(),
        });
        // After a failure too: the base may hold the very memory that was lacking.
        cell.swap(None);
        replica
    }

    /// The place of a child that differs in `rows` from this place's `tensor`.
    fn for_child(&self, tensor: &Tensor, rows: &Arc<Vec<usize>>) -> Self {
        let inherited = self.base.as_ref().map(ArcCell::load);
        Self::new(match self.replica.get() {
            Some(replica) => Base::new(replica.clone(), tensor).after(rows),
            None => inherited.and_then(|base| Option::as_ref(&base)?.after(rows)),
        })
    }
}

impl<D: Device> Replicated<D> {
    fn replicas(&self) -> &Replicas<D> {
        let none = || Ok::<_, Infallible>((0..self.devices).map(|_| Place::new(None)).collect());
        let Ok(replicas) = self.replicas.get_or_try_fill(none);
        replicas
    }

    /// What `tensor` can take over from this version, if it is the same tensor or its child.
    fn bequest(&self, tensor: &Tensor) -> Option<Replicas<D>> {
        if tensor.id() == self.tensor.id() {
            return Some(self.replicas().clone());
        }
        let lineage = tensor
            .lineage()
            .filter(|of| of.parent == self.tensor.id())?;
        let places = self.replicas.get()?.iter();
        Some(
            places
                .map(|place| place.for_child(&self.tensor, &lineage.rows))
                .collect(),
        )
    }
}

impl<D: Device> Clone for Replicated<D> {
    fn clone(&self) -> Self {
        Self {
            tensor: self.tensor.clone(),
            devices: self.devices,
            replicas: OnceSlot::filled(self.replicas().clone()),
        }
    }
}

/// A fixed list of devices, and when to upload to them.
pub(crate) struct Devices<D> {
    list: Arc<[D]>,
    replication: Replication,
}

impl<D: Device> Devices<D> {
    pub(crate) fn new(list: impl IntoIterator<Item = D>, replication: Replication) -> Self {
        let list = list.into_iter().collect();
        Self { list, replication }
    }

    pub(crate) fn count(&self) -> usize {
        self.list.len()
    }

    pub(crate) fn check(&self, device: usize) -> Result<()> {
        let count = self.count();
        if device >= count {
            return Err(Error::NoSuchDevice { device, count });
        }
        Ok(())
    }

    /// A version of `tensor` with no replica yet.
    pub(crate) fn defer(&self, tensor: Tensor) -> Replicated<D> {
        Replicated {
            tensor,
            devices: self.count(),
            replicas: OnceSlot::empty(),
        }
    }

    /// A version of `tensor` that is ready to publish, in place of `old` if that is known. `name`
    /// is for errors.
    #[inline]
    pub(crate) fn prepare(
        &self,
        name: Option<&str>,
        tensor: Tensor,
        old: Option<&Replicated<D>>,
    ) -> Result<Replicated<D>> {
        let bequest = old.and_then(|old| old.bequest(&tensor));
        let mut version = self.defer(tensor);
        if let Some(replicas) = bequest {
            version.replicas = OnceSlot::filled(replicas);
        }
        if self.replication == Replication::Eager {
            for device in 0..self.count() {
                self.replica(device, name, &version)?;
            }
        }
        Ok(version)
    }

    /// The replica of `version`, which these devices made, uploading it if there is none.
    pub(crate) fn replica(
        &self,
        device: usize,
        name: Option<&str>,
        version: &Replicated<D>,
    ) -> Result<Arc<D::Replica>> {
        self.check(device)?;
        let replica = version.replicas()[device].fill(&self.list[device], &version.tensor);
        replica.cloned().map_err(|cause| Error::Upload {
            name: name.map(String::from),
            device,
            cause: Box::new(cause),
        })
    }
}

impl<D> Clone for Devices<D> {
    fn clone(&self) -> Self {
        Self {
            list: self.list.clone(),
            replication: self.replication,
        }
    }
}
