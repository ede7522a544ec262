//! A tensor together with its replicas.
//!
//! Replicas belong to one version of a tensor and are replaced with it, so none is ever stale and
//! there is nothing to invalidate. Each is written at most once, into a [`OnceSlot`].

use std::convert::Infallible;
use std::sync::Arc;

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

type Replicas<D> = ArcSlice<OnceSlot<Arc<<D as Device>::Replica>>>;

impl<D: Device> Replicated<D> {
    fn replicas(&self) -> &Replicas<D> {
        let none = || Ok::<_, Infallible>((0..self.devices).map(|_| OnceSlot::empty()).collect());
        let Ok(replicas) = self.replicas.get_or_try_fill(none);
        replicas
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

    /// A version of `tensor` that is ready to publish. `name` is for errors.
    pub(crate) fn prepare(&self, name: Option<&str>, tensor: Tensor) -> Result<Replicated<D>> {
        let version = self.defer(tensor);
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
        let upload = || self.list[device].upload(&version.tensor).map(Arc::new);
        let replica = version.replicas()[device].get_or_try_fill(upload);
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
