//! All of a holder's tensors at one instant.

use std::iter::FusedIterator;
use std::sync::Arc;
use std::{fmt, vec};

use super::binding::{Binding, Bindings, sorted};
use crate::device::{Device, Devices, Host, Replicated, Replication};
use crate::error::{Error, Result};
use crate::map::Entry;
use crate::tensor::Tensor;

/// Named tensors that never change: a holder at one instant, or a collection of your own.
///
/// Taking and cloning one are O(1). It can outlive its holder, and keeps its tensors and their
/// replicas allocated. Reading it is wait-free and writes no shared memory, apart from
/// [`get_on`](Self::get_on).
///
/// ```
/// use tensorhold::{Snapshot, Tensor, ndarray::arr0};
///
/// let snapshot: Snapshot = ["w", "b"].map(|name| (name, Tensor::from(arr0(0.5)))).into_iter().collect();
/// let names: Vec<&str> = snapshot.iter().map(|(name, _)| name).collect();
/// assert_eq!(names, ["b", "w"]);
/// ```
pub struct Snapshot<D: Device = Host> {
    /// Holds no suppliers.
    pub(super) bindings: Bindings<D>,
    pub(super) devices: Devices<D>,
}

impl<D: Device> Snapshot<D> {
    pub(super) fn new(bindings: Bindings<D>, devices: Devices<D>) -> Self {
        Self { bindings, devices }
    }

    /// The tensor named `name`.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if there is none.
    #[inline]
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        self.try_get(name).ok_or_else(|| Error::not_found(name))
    }

    /// The tensor named `name`, if there is one.
    #[inline]
    pub fn try_get(&self, name: &str) -> Option<&Tensor> {
        Some(&self.version(name)?.tensor)
    }

    /// The replica on `device` of the tensor named `name`, uploaded now if there is none. The
    /// holder and other snapshots share it, until the name is set again.
    ///
    /// # Errors
    ///
    /// [`Error::NoSuchDevice`], [`Error::NotFound`] or [`Error::Upload`].
    pub fn get_on(&self, device: usize, name: &str) -> Result<Arc<D::Replica>> {
        self.devices.check(device)?;
        let version = self.version(name).ok_or_else(|| Error::not_found(name))?;
        self.devices.replica(device, Some(name), version)
    }

    /// Whether there is a tensor named `name`.
    pub fn contains(&self, name: &str) -> bool {
        self.version(name).is_some()
    }

    /// The number of names.
    pub fn len(&self) -> usize {
        self.bindings.len()
    }

    /// Whether there are no names.
    pub fn is_empty(&self) -> bool {
        self.bindings.is_empty()
    }

    /// The names and tensors, sorted by name. The call does the sorting.
    pub fn iter(&self) -> SnapshotIter<'_> {
        let entries = sorted(&self.bindings).into_iter();
        let tensors =
            entries.filter_map(|entry| Some((&**entry.key(), &entry.value().stored()?.tensor)));
        SnapshotIter(Vec::from_iter(tensors).into_iter())
    }

    #[inline]
    fn version(&self, name: &str) -> Option<&Replicated<D>> {
        self.bindings.get(name)?.stored()
    }
}

/// Collects tensors for one lazy [`Host`]. If a name comes twice, its last tensor wins.
impl<S: AsRef<str>> FromIterator<(S, Tensor)> for Snapshot {
    fn from_iter<I: IntoIterator<Item = (S, Tensor)>>(tensors: I) -> Self {
        let devices = Devices::new([Host], Replication::Lazy);
        let entries = tensors.into_iter().map(|(name, tensor)| {
            Entry::new(name.as_ref().into(), Binding::Stored(devices.defer(tensor)))
        });
        Self::new(entries.collect(), devices)
    }
}

impl Default for Snapshot {
    fn default() -> Self {
        Self::from_iter::<[(&str, Tensor); 0]>([])
    }
}

/// Compares names and tensors, and not devices or replicas.
impl<D: Device, E: Device> PartialEq<Snapshot<E>> for Snapshot<D> {
    fn eq(&self, other: &Snapshot<E>) -> bool {
        self.iter().eq(other)
    }
}

impl<'a, D: Device> IntoIterator for &'a Snapshot<D> {
    type Item = (&'a str, &'a Tensor);
    type IntoIter = SnapshotIter<'a>;

    fn into_iter(self) -> SnapshotIter<'a> {
        self.iter()
    }
}

/// The names and tensors of a [`Snapshot`], sorted by name.
#[derive(Clone, Debug)]
#[must_use = "an iterator does nothing until it is used"]
pub struct SnapshotIter<'a>(vec::IntoIter<(&'a str, &'a Tensor)>);

impl<'a> Iterator for SnapshotIter<'a> {
    type Item = (&'a str, &'a Tensor);

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl DoubleEndedIterator for SnapshotIter<'_> {
    fn next_back(&mut self) -> Option<Self::Item> {
        self.0.next_back()
    }
}

impl ExactSizeIterator for SnapshotIter<'_> {}

impl FusedIterator for SnapshotIter<'_> {}

impl<D: Device> Clone for Snapshot<D> {
    fn clone(&self) -> Self {
        Self::new(self.bindings.clone(), self.devices.clone())
    }
}

impl<D: Device> fmt::Debug for Snapshot<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
