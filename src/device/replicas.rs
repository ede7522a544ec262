//! A tensor together with its replicas.
//!
//! Replicas belong to one version of a tensor and are replaced with it, so none is ever stale and
//! there is nothing to invalidate. Each is written at most once, into a [`OnceSlot`].

use std::convert::Infallible;
use std::sync::Arc;

use super::follower::Follower;
use super::{Device, Replication};
use crate::error::{Error, Result};
use crate::sync::{ArcSlice, OnceSlot};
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
enum Place<D: Device> {
    Plain(OnceSlot<Arc<D::Replica>>),
    Table(Follower<D>),
}

impl<D: Device> Replicated<D> {
    fn replicas(&self) -> &Replicas<D> {
        let place = |_| match self.tensor.lineage() {
            Some(_) => Place::Table(Follower::default()),
            None => Place::Plain(OnceSlot::empty()),
        };
        let none = || Ok::<_, Infallible>((0..self.devices).map(place).collect());
        let Ok(replicas) = self.replicas.get_or_try_fill(none);
        replicas
    }

    /// What `table` can take over from this version, if it is the same table or its child.
    fn bequest(&self, table: &Tensor) -> Option<Replicas<D>> {
        if table.id() == self.tensor.id() {
            return Some(self.replicas().clone());
        }
        let lineage = table
            .lineage()
            .filter(|of| of.parent == Some(self.tensor.id()))?;
        let place = |place: &Place<D>| match place {
            Place::Table(parent) => Place::Table(parent.for_child(&self.tensor, &lineage.rows)),
            Place::Plain(_) => Place::Table(Follower::default()),
        };
        Some(self.replicas.get()?.iter().map(place).collect())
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
        let (target, tensor) = (&self.list[device], &version.tensor);
        let replica = match &version.replicas()[device] {
            Place::Plain(slot) => slot.get_or_try_fill(|| target.upload(tensor).map(Arc::new)),
            Place::Table(follower) => follower.fill(target, tensor),
        };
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
