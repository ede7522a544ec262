//! One unnamed tensor with a replica on each device.

use std::fmt;
use std::sync::Arc;

use super::{Device, Devices, Host, Replicated, Replication};
use crate::error::Result;
use crate::sync::{ArcCell, SchedulingPoint};
use crate::tensor::Tensor;

/// One replaceable tensor with a replica on each of several devices.
///
/// A tensor and its replicas are swapped together, so a get on any device gives the newest value,
/// and a value once read never changes. Every method is lock-free, apart from the allocator and
/// from code of yours: a [`Device`], a closure or a destructor. For many named tensors use a
/// [`ConcurrentHolder`](crate::ConcurrentHolder).
///
/// ```
/// use tensorhold::{DeviceLocal, Host, Replication, Tensor, ndarray::array};
///
/// let w = DeviceLocal::new([Host, Host], Replication::Lazy, Tensor::from(array![1, 2]))?;
/// let before = w.get_on(1)?;
/// w.set(Tensor::from(array![5, 5]))?;
///
/// assert_eq!(*before, Tensor::from(array![1, 2]));
/// assert_eq!(*w.get_on(1)?, Tensor::from(array![5, 5]));
/// # Ok::<(), tensorhold::Error>(())
/// ```
#[doc(alias = "DeviceLocalNDArray")]
pub struct DeviceLocal<D: Device = Host> {
    /// First, so that replicas are dropped before their devices.
    current: ArcCell<Replicated<D>>,
    devices: Devices<D>,
    point: SchedulingPoint,
}

impl<D: Device> DeviceLocal<D> {
    /// Holds `tensor` for `devices`, which are numbered from 0 in the order given.
    ///
    /// # Errors
    ///
    /// [`Error::Upload`](crate::Error::Upload) if an eager upload fails.
    pub fn new(
        devices: impl IntoIterator<Item = D>,
        replication: Replication,
        tensor: Tensor,
    ) -> Result<Self> {
        let devices = Devices::new(devices, replication);
        let current = ArcCell::new(devices.prepare(None, tensor, None)?);
        let point = SchedulingPoint::new();
        Ok(Self {
            current,
            devices,
            point,
        })
    }

    /// The number of devices.
    pub fn device_count(&self) -> usize {
        self.devices.count()
    }

    /// The newest tensor itself. This uploads nothing.
    pub fn get(&self) -> Tensor {
        self.point.reach();
        self.current.read(|version| version.tensor.clone())
    }

    /// The replica of the newest tensor on `device`, which is uploaded now if there is none.
    ///
    /// # Errors
    ///
    /// [`Error::NoSuchDevice`](crate::Error::NoSuchDevice), or
    /// [`Error::Upload`](crate::Error::Upload).
    pub fn get_on(&self, device: usize) -> Result<Arc<D::Replica>> {
        self.point.reach();
        self.devices.replica(device, None, &self.current.load())
    }

    /// Publishes `tensor`, of any shape and type, and returns the one it displaced.
    ///
    /// # Errors
    ///
    /// [`Error::Upload`](crate::Error::Upload) if an eager upload fails.
    #[doc(alias = "broadcast")]
    pub fn set(&self, tensor: Tensor) -> Result<Tensor> {
        let old = tensor.lineage().map(|_| self.current.load());
        let version = self.devices.prepare(None, tensor, old.as_deref())?;
        drop(old);
        self.point.reach();
        let old = self.current.swap(version);
        let tensor = old.tensor.clone();
        drop(old); // Now, so that a panic here does not leak `tensor`.
        Ok(tensor)
    }

    /// Atomically replaces the tensor with `step` of it, and returns the new one. `step` runs
    /// again if another write came first.
    ///
    /// # Errors
    ///
    /// The error of `step`, or [`Error::Upload`](crate::Error::Upload) if an eager upload fails.
    pub fn update(&self, mut step: impl FnMut(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        self.current.try_update(&self.point, |old| {
            let new = step(&old.tensor)?;
            let version =
                (self.devices).prepare(None, new.clone(), new.lineage().and(Some(old)))?;
            self.point.reach();
            Ok((version, new))
        })
    }
}

impl<D: Device> fmt::Debug for DeviceLocal<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceLocal")
            .field("tensor", &self.get())
            .field("devices", &self.device_count())
            .finish()
    }
}
