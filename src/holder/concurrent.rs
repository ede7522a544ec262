//! The holder of stored tensors, and the operations that both holders share.

use std::sync::Arc;
use std::{fmt, ptr};

use super::binding::{Binding, Bindings, Named, sorted};
use super::interface::{Holder, Sealed};
use super::{Reader, Snapshot};
use crate::device::{Device, Devices, Host, Replication};
use crate::error::{Error, Result};
use crate::map::{Acquired, Edits, Entry, Map, Name, Query, Trie};
use crate::sync;
use crate::tensor::Tensor;

/// Named tensors that any number of threads read and publish without locks.
///
/// Most methods, and the guarantees, are those of [`Holder`].
///
/// ```
/// use tensorhold::{ConcurrentHolder, Holder, Tensor, ndarray::array};
///
/// let holder = ConcurrentHolder::new();
/// holder.set("w", Tensor::from(array![1.0_f32, 2.0]))?;
/// let before = holder.snapshot();
///
/// holder.update("w", |w| Ok(Tensor::from(&w.view::<f32>()? * 10.0)))?;
///
/// assert_eq!(holder.get("w")?.view::<f32>()?[1], 20.0);
/// assert_eq!(before.get("w")?.view::<f32>()?[1], 2.0);
/// # Ok::<(), tensorhold::Error>(())
/// ```
#[doc(alias = "ThreadSafeArrayHolder", alias = "SingleThreadArrayHolder")]
pub struct ConcurrentHolder<D: Device = Host> {
    pub(super) map: Map<Name, Binding<D>>,
    pub(super) devices: Devices<D>,
    /// True only inside a [`SupplierHolder`](super::SupplierHolder).
    pub(super) admits_suppliers: bool,
}

impl ConcurrentHolder {
    /// An empty holder with one lazy [`Host`] device, so that nothing is copied unless
    /// [`get_on`](Self::get_on) asks.
    pub fn new() -> Self {
        Self::with_devices([Host], Replication::Lazy)
    }
}

impl Default for ConcurrentHolder {
    fn default() -> Self {
        Self::new()
    }
}

/// An independent holder with the snapshot's tensors, devices and replicas, in O(1).
impl<D: Device> From<Snapshot<D>> for ConcurrentHolder<D> {
    fn from(snapshot: Snapshot<D>) -> Self {
        Self {
            map: Map::new(snapshot.bindings, ()),
            devices: snapshot.devices,
            admits_suppliers: false,
        }
    }
}

/// Collects tensors as a [`Snapshot`] does.
impl<S: AsRef<str>> FromIterator<(S, Tensor)> for ConcurrentHolder {
    fn from_iter<I: IntoIterator<Item = (S, Tensor)>>(tensors: I) -> Self {
        Snapshot::from_iter(tensors).into()
    }
}

impl<D: Device> ConcurrentHolder<D> {
    /// An empty holder that replicates to `devices`, numbered from 0 in the order given.
    pub fn with_devices(devices: impl IntoIterator<Item = D>, replication: Replication) -> Self {
        Snapshot::new(Trie::new(), Devices::new(devices, replication)).into()
    }

    /// The number of devices.
    pub fn device_count(&self) -> usize {
        self.devices.count()
    }

    /// The replica on `device` of the tensor named `name`, uploaded now if there is none.
    ///
    /// # Errors
    ///
    /// [`Error::NoSuchDevice`], [`Error::NotFound`] or [`Error::Upload`].
    pub fn get_on(&self, device: usize, name: &str) -> Result<Arc<D::Replica>> {
        self.devices.check(device)?;
        let entry = self.map.get(name).ok_or_else(|| Error::not_found(name))?;
        entry.value().evaluate(name, &self.devices, |version| {
            self.devices.replica(device, Some(name), version)
        })
    }

    /// All tensors as they are at this instant, in O(1). They stay allocated while it lives.
    pub fn snapshot(&self) -> Snapshot<D> {
        Snapshot::new(self.map.snapshot(), self.devices.clone())
    }

    /// A handle for one thread's hot loop, which lends tensors without touching their reference
    /// counts.
    pub fn reader(&self) -> Reader<'_, D> {
        Reader::new(&self.map, self.devices.clone())
    }

    /// An entry that is ready to publish: eager uploads are done.
    fn prepare(&self, name: &str, tensor: Tensor) -> Result<Named<D>> {
        // A look-up would slow every set, so only a version of a table asks what it replaces.
        let old = tensor.lineage().and_then(|_| self.map.get(name));
        self.prepare_over(old.as_ref(), name, tensor)
    }

    /// [`prepare`](Self::prepare), taking over what replicas it can from `old`.
    #[inline]
    fn prepare_over(&self, old: Option<&Named<D>>, name: &str, tensor: Tensor) -> Result<Named<D>> {
        let stored = old.and_then(|old| old.value().stored());
        let version = self.devices.prepare(Some(name), tensor, stored)?;
        Ok(Entry::new(name.into(), Binding::Stored(version)))
    }

    fn prepare_all<S: AsRef<str>>(
        &self,
        tensors: impl IntoIterator<Item = (S, Tensor)>,
    ) -> Result<Edits<Name, Binding<D>>> {
        let prepare = |(name, tensor): (S, _)| self.prepare(name.as_ref(), tensor);
        let entries: Result<Vec<_>> = tensors.into_iter().map(prepare).collect();
        Ok(Edits::new([], entries?))
    }

    pub(super) fn replace_all(&self, with: &Bindings<D>) {
        self.map.update(|bindings, ()| *bindings = with.clone());
    }

    /// Applies `edits` as one batch, unless `obstacle` finds something in the bindings it meets.
    fn apply_unless<O>(
        &self,
        edits: Edits<Name, Binding<D>>,
        obstacle: impl Fn(&Bindings<D>, &Edits<Name, Binding<D>>) -> Option<O> + Send + Sync + 'static,
    ) -> Option<O> {
        // Its count orders our reads of the edits before a helper drops them, so loom must see it.
        let ours = sync::Arc::new((edits, obstacle));
        let shared = ours.clone();
        let met = self.map.batch(move |bindings| {
            let (edits, obstacle) = &*shared;
            if obstacle(bindings, edits).is_none() {
                bindings.apply(edits);
            }
        });
        // Whoever applied the batch decided on these same bindings.
        let (edits, obstacle) = &*ours;
        let found = obstacle(&met, edits);
        // The old version goes last. By then readers have moved on, and do not have to free it.
        drop(ours);
        drop(met);
        found
    }
}

/// The tensor that storing `new` would displace.
fn displaced<D: Device>(bindings: &Bindings<D>, new: &Named<D>) -> Result<Option<Tensor>> {
    let tensor = bindings.get(new).map(|old| old.displaceable(new.key()));
    Ok(tensor.transpose()?.cloned())
}

/// Whether `seen` is still the binding of its name.
fn unchanged<D: Device>(bindings: &Bindings<D>, seen: &Named<D>) -> bool {
    bindings.entry(seen).is_some_and(|now| now.is(seen))
}

impl<D: Device> Sealed for ConcurrentHolder<D> {}

impl<D: Device> Holder for ConcurrentHolder<D> {
    #[inline]
    fn try_get(&self, name: &str) -> Result<Option<Tensor>> {
        match self.map.get_part(name) {
            Some(Acquired::Part(tensor)) => Ok(Some(Tensor(tensor))),
            Some(Acquired::Whole(entry)) => {
                (entry.value()).evaluate(name, &self.devices, |version| {
                    Ok(Some(version.tensor.clone()))
                })
            }
            None => Ok(None),
        }
    }

    fn contains(&self, name: &str) -> bool {
        self.map.get(name).is_some()
    }

    fn len(&self) -> usize {
        self.map.len()
    }

    fn names(&self) -> Vec<String> {
        let bindings = self.map.snapshot();
        let entries = sorted(&bindings).into_iter();
        entries.map(|entry| entry.key().to_string()).collect()
    }

    fn set(&self, name: &str, tensor: Tensor) -> Result<Option<Tensor>> {
        let entry = self.prepare(name, tensor)?;
        self.map.try_put(entry, |old| {
            (old.map(|old| old.value().displaceable(name).cloned())).transpose()
        })
    }

    fn set_if_absent(&self, name: &str, tensor: Tensor) -> Result<Option<Tensor>> {
        // Look first, so that a bound name costs no upload.
        if let Some(entry) = self.map.get(name) {
            return entry.value().displaceable(name).cloned().map(Some);
        }
        let entry = self.prepare(name, tensor)?;
        self.map.try_update_at(entry.key_hash(), |bindings| {
            let old = displaced(bindings, &entry)?;
            if old.is_none() {
                bindings.put(entry.clone());
            }
            Ok(old)
        })
    }

    fn set_all<S: AsRef<str>>(&self, tensors: impl IntoIterator<Item = (S, Tensor)>) -> Result<()> {
        let admits_suppliers = self.admits_suppliers;
        let refusal = self.apply_unless(self.prepare_all(tensors)?, move |bindings, edits| {
            let names = admits_suppliers.then(|| edits.entries().map(Entry::key))?;
            let supplied = |name: &&Name| bindings.get(*name).is_some_and(|b| b.stored().is_none());
            names.filter(supplied).map(|name| name.to_string()).min()
        });
        refusal.map_or(Ok(()), |name| Err(Error::Supplied { name }))
    }

    fn update(
        &self,
        name: &str,
        mut step: impl FnMut(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        loop {
            let seen = self.map.get(name).ok_or_else(|| Error::not_found(name))?;
            let new = step(seen.value().displaceable(name)?)?;
            let entry = self.prepare(name, new.clone())?;
            let stored = self.map.update_at(seen.key_hash(), |bindings| {
                unchanged(bindings, &seen).then(|| bindings.put(entry.clone()))
            });
            if stored.is_some() {
                drop((stored, seen, entry)); // Now, so that a panic here does not leak `new`.
                return Ok(new);
            }
        }
    }

    fn update_all(
        &self,
        names: &[&str],
        mut step: impl FnMut(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let mut in_order = names.to_vec();
        in_order.sort_unstable();
        if let Some([name, _]) = in_order.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::invalid("names", format!("`{name}` comes twice")));
        }
        loop {
            let bindings = self.map.snapshot();
            let (mut seen, mut old) = (Vec::new(), Vec::new());
            for &name in names {
                let entry = bindings.entry(name).ok_or_else(|| Error::not_found(name))?;
                old.push(entry.value().displaceable(name)?.clone());
                seen.push(entry.clone());
            }
            drop(bindings); // A slow `step` should not keep other names' tensors alive.

            let new = step(&old)?;
            if new.len() != names.len() {
                let reason = format!("expected {} tensors, got {}", names.len(), new.len());
                return Err(Error::invalid("result of the update", reason));
            }
            let edits = self.prepare_all(names.iter().zip(new.iter().cloned()))?;
            let changed = self.apply_unless(edits, move |bindings, _| {
                seen.iter().position(|entry| !unchanged(bindings, entry))
            });
            if changed.is_none() {
                return Ok(new);
            }
        }
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.map.try_update(|bindings, ()| {
            let old = bindings.entry(from).ok_or_else(|| Error::not_found(from))?;
            if from != to {
                let new = Entry::new(to.into(), old.value().clone());
                bindings.apply(&Edits::new([old.clone()], [new]));
            }
            Ok(())
        })
    }

    fn remove(&self, name: &str) -> Result<Option<Tensor>> {
        let removed = self
            .map
            .update_at(name.key_hash(), |bindings| bindings.remove(name));
        let tensor =
            (removed.as_ref()).and_then(|entry| Some(entry.value().stored()?.tensor.clone()));
        drop(removed); // Now, so that a panic here does not leak `tensor`.
        Ok(tensor)
    }

    fn resolve(&self) -> Result<Snapshot> {
        let bindings = self.map.snapshot();
        let entries = sorted(&bindings).into_iter().map(|entry| {
            let (name, binding) = (entry.key(), entry.value());
            binding.evaluate(name, &self.devices, |version| {
                Ok((&**name, version.tensor.clone()))
            })
        });
        entries.collect()
    }

    fn restore<E: Device>(&self, snapshot: &Snapshot<E>) -> Result<()> {
        let old = self.map.snapshot();
        let prepare =
            |(name, tensor): (_, &Tensor)| self.prepare_over(old.entry(name), name, tensor.clone());
        let restored = snapshot.iter().map(prepare).collect::<Result<_>>()?;
        drop(old);
        self.replace_all(&restored);
        Ok(())
    }

    fn init_from(&self, other: &dyn Holder) -> Result<()> {
        if ptr::addr_eq(self, other) {
            return Ok(());
        }
        self.restore(&other.resolve()?)
    }
}

impl<D: Device> fmt::Debug for ConcurrentHolder<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConcurrentHolder")
            .field("len", &self.len())
            .field("devices", &self.device_count())
            .finish()
    }
}
