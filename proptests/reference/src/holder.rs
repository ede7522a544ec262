//! A holder is an ordered map from names to bindings.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use arbitrary::Arbitrary;
use tensorhold::{ConcurrentHolder, Device, Error, Holder, Snapshot, SupplierHolder, Tensor};

use crate::device_local::{DeviceNumber, Mirror, Uploads, Value, increment, replica};
use crate::{Answer, Pick, Reference, Subject, ToAnswer, few, tensor};

/// Enough for some to collide in the loom and fuzz builds.
pub type Name = Pick<10>;

#[derive(Arbitrary, Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Setup {
    pub uploads: Uploads,
    /// Whether the subject is a `SupplierHolder`. If not, the operations on suppliers do nothing.
    pub suppliers: bool,
}

#[derive(Arbitrary, Clone, Debug)]
pub enum Op {
    Get(Name),
    TryGet(Name),
    GetOn(DeviceNumber, Name),
    /// Through a `Reader` that has read before, if the subject has readers.
    Read(Name),
    Contains(Name),
    Len,
    IsEmpty,
    Names,
    /// By `snapshot` if the subject has it, and otherwise by `resolve`.
    Snapshot,
    Resolve,
    Set(Name, Value),
    SetIfAbsent(Name, Value),
    SetAll(#[arbitrary(with = few::<_, 6>)] Vec<(Name, Value)>),
    Increment(Name),
    FailingUpdate(Name),
    IncrementAll(#[arbitrary(with = few::<_, 3>)] Vec<Name>),
    Rename(Name, Name),
    Remove(Name),
    Restore(#[arbitrary(with = few::<_, 10>)] Vec<(Name, Value)>),
    InitFrom(#[arbitrary(with = few::<_, 10>)] Vec<(Name, Value)>),
    InitFromItself,
    /// A supplier of a constant, or one that fails.
    SetSupplier {
        name: Name,
        value: Option<Value>,
        cached: bool,
    },
    IsSupplied(Name),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Binding {
    Stored(Value),
    Supplied(Option<Value>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Model {
    setup: Setup,
    bindings: BTreeMap<Name, Binding>,
}

type Refusable<T> = Result<T, &'static str>;

impl Model {
    fn try_get(&self, name: Name) -> Refusable<Option<Value>> {
        match self.bindings.get(&name) {
            None => Ok(None),
            Some(&(Binding::Stored(value) | Binding::Supplied(Some(value)))) => Ok(Some(value)),
            Some(Binding::Supplied(None)) => Err("Other"),
        }
    }

    fn get(&self, name: Name) -> Refusable<Value> {
        self.try_get(name)?.ok_or("NotFound")
    }

    fn stored(&self, name: Name) -> Refusable<Option<Value>> {
        match self.bindings.get(&name) {
            Some(Binding::Supplied(_)) => Err("Supplied"),
            _ => self.try_get(name),
        }
    }

    fn set_all(&mut self, tensors: &[(Name, Value)]) -> Refusable<()> {
        tensors
            .iter()
            .try_for_each(|&(_, value)| self.setup.uploads.admit(value).map(drop))?;
        tensors
            .iter()
            .try_for_each(|&(name, _)| self.stored(name).map(drop))?;
        (self.bindings).extend(
            tensors
                .iter()
                .map(|&(name, value)| (name, Binding::Stored(value))),
        );
        Ok(())
    }

    fn increment(&mut self, names: &[Name]) -> Refusable<Vec<Value>> {
        if (0..names.len()).any(|position| names[..position].contains(&names[position])) {
            return Err("Invalid");
        }
        let next = |&name| Ok((name, self.stored(name)?.ok_or("NotFound")?.next()));
        let new = names.iter().map(next).collect::<Refusable<Vec<_>>>()?;
        self.set_all(&new)?;
        Ok(new.into_iter().map(|(_, value)| value).collect())
    }

    fn perform(&mut self, op: &Op) -> Refusable<Answer> {
        Ok(match *op {
            Op::Get(name) | Op::Read(name) => self.get(name).answer(),
            Op::TryGet(name) => self.try_get(name).answer(),
            Op::GetOn(device, name) => replica(device, self.get(name)).answer(),
            Op::Contains(name) => self.bindings.contains_key(&name).answer(),
            Op::Len => self.bindings.len().answer(),
            Op::IsEmpty => self.bindings.is_empty().answer(),
            Op::Names => Answer::list(self.bindings.keys().map(|name| name.name())),
            Op::Snapshot | Op::Resolve => {
                let entry = |&name: &Name| Ok((name.name(), self.get(name)?));
                self.bindings
                    .keys()
                    .map(entry)
                    .collect::<Refusable<Vec<_>>>()
                    .answer()
            }
            Op::Set(name, value) => {
                let old = self.stored(name);
                self.set_all(&[(name, value)]).and(old).answer()
            }
            Op::SetIfAbsent(name, value) => match self.stored(name)? {
                Some(old) => old.answer(),
                None => self.set_all(&[(name, value)]).answer(),
            },
            Op::SetAll(ref tensors) => self.set_all(tensors).answer(),
            Op::Increment(name) => self.increment(&[name])?[0].answer(),
            Op::FailingUpdate(name) => {
                return Err(self.stored(name)?.map_or("NotFound", |_| "Other"));
            }
            Op::IncrementAll(ref names) => self.increment(names).answer(),
            Op::Rename(from, to) => {
                let binding = self.bindings.remove(&from).ok_or("NotFound")?;
                self.bindings.insert(to, binding);
                Answer::Nothing
            }
            Op::Remove(name) => {
                let old = self.stored(name).unwrap_or(None);
                self.bindings.remove(&name);
                old.answer()
            }
            Op::Restore(ref tensors) | Op::InitFrom(ref tensors) => {
                let mut restored = Self::new(&self.setup);
                restored.set_all(&Vec::from_iter(BTreeMap::from_iter(tensors.clone())))?;
                *self = restored;
                Answer::Nothing
            }
            Op::InitFromItself => Answer::Nothing,
            Op::SetSupplier { .. } | Op::IsSupplied(_) if !self.setup.suppliers => Answer::Nothing,
            Op::SetSupplier { name, value, .. } => {
                let old = self.stored(name).unwrap_or(None);
                self.bindings.insert(name, Binding::Supplied(value));
                old.answer()
            }
            Op::IsSupplied(name) => self.stored(name).is_err().answer(),
        })
    }
}

impl Reference for Model {
    type Setup = Setup;
    type Op = Op;

    fn new(&setup: &Setup) -> Self {
        let bindings = BTreeMap::new();
        Self { setup, bindings }
    }

    fn step(&mut self, op: &Op, _: &mut Vec<Answer>) -> Option<Answer> {
        Some(self.perform(op).answer())
    }

    fn inspection() -> Vec<Op> {
        [Op::Len, Op::Names]
            .into_iter()
            .chain(Name::all().map(Op::TryGet))
            .collect()
    }
}

enum Kind {
    Plain(ConcurrentHolder<Mirror>),
    Overlay(SupplierHolder<Mirror>),
}

pub struct Real(Kind, Arc<()>);

impl Subject for Real {
    type Model = Model;

    fn new(setup: &Setup) -> Self {
        let census = Arc::new(());
        let devices = vec![Mirror(census.clone()); 2];
        let holder = ConcurrentHolder::with_devices(devices, setup.uploads.replication());
        match setup.suppliers {
            true => Self(Kind::Overlay(SupplierHolder::new(holder)), census),
            false => Self(Kind::Plain(holder), census),
        }
    }

    fn apply(&self, op: &Op) -> Answer {
        match (&self.0, op) {
            (Kind::Plain(holder), Op::GetOn(device, name)) => holder
                .get_on(device.index(), &name.name())
                .map(|replica| replica.0)
                .answer(),
            (Kind::Overlay(holder), Op::GetOn(device, name)) => holder
                .get_on(device.index(), &name.name())
                .map(|replica| replica.0)
                .answer(),
            (Kind::Plain(holder), Op::Read(name)) => {
                let mut reader = holder.reader();
                reader.current();
                reader.get(&name.name()).answer()
            }
            (Kind::Plain(holder), Op::Snapshot) => contents(holder.snapshot()),
            (
                Kind::Overlay(holder),
                &Op::SetSupplier {
                    name,
                    value,
                    cached,
                },
            ) => {
                let census = self.1.clone();
                let supplier = move || {
                    let _counted = &census;
                    value
                        .map(tensor)
                        .ok_or_else(|| Error::other("nothing to give"))
                };
                match cached {
                    true => holder.set_cached_supplier(&name.name(), supplier).answer(),
                    false => holder.set_supplier(&name.name(), supplier).answer(),
                }
            }
            (Kind::Overlay(holder), Op::IsSupplied(name)) => {
                holder.is_supplied(&name.name()).answer()
            }
            (Kind::Plain(holder), _) => perform(holder, op),
            (Kind::Overlay(holder), _) => perform(holder, op),
        }
    }

    fn census(&self) -> Weak<()> {
        Arc::downgrade(&self.1)
    }
}

/// The operations that need only the trait.
fn perform(holder: &impl Holder, op: &Op) -> Answer {
    match op {
        Op::Get(name) | Op::Read(name) => holder.get(&name.name()).answer(),
        Op::TryGet(name) => holder.try_get(&name.name()).answer(),
        Op::Contains(name) => holder.contains(&name.name()).answer(),
        Op::Len => holder.len().answer(),
        Op::IsEmpty => holder.is_empty().answer(),
        Op::Names => holder.names().answer(),
        Op::Snapshot | Op::Resolve => holder.resolve().map(contents).answer(),
        Op::Set(name, value) => holder.set(&name.name(), tensor(*value)).answer(),
        Op::SetIfAbsent(name, value) => holder.set_if_absent(&name.name(), tensor(*value)).answer(),
        Op::SetAll(tensors) => holder.set_all(named(tensors)).answer(),
        Op::Increment(name) => holder.update(&name.name(), increment).answer(),
        Op::FailingUpdate(name) => holder
            .update(&name.name(), |_| Err(Error::other("no")))
            .answer(),
        Op::IncrementAll(names) => {
            let names: Vec<_> = names.iter().map(|name| name.name()).collect();
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            holder
                .update_all(&names, |old| old.iter().map(increment).collect())
                .answer()
        }
        Op::Rename(from, to) => holder.rename(&from.name(), &to.name()).answer(),
        Op::Remove(name) => holder.remove(&name.name()).answer(),
        Op::Restore(tensors) => holder
            .restore(&named(tensors).collect::<Snapshot>())
            .answer(),
        Op::InitFrom(tensors) => {
            let other = ConcurrentHolder::new();
            other
                .set_all(named(tensors))
                .and_then(|()| holder.init_from(&other))
                .answer()
        }
        Op::InitFromItself => holder.init_from(holder).answer(),
        Op::SetSupplier { .. } | Op::IsSupplied(_) => Answer::Nothing,
        Op::GetOn(..) => unreachable!("each kind of holder has its own"),
    }
}

fn named(tensors: &[(Name, Value)]) -> impl Iterator<Item = (String, Tensor)> {
    tensors
        .iter()
        .map(|&(name, value)| (name.name(), tensor(value)))
}

/// Lists a snapshot, and checks that its other queries agree with the list.
fn contents<D: Device>(snapshot: Snapshot<D>) -> Answer {
    let listed: Vec<_> = snapshot.iter().collect();
    assert_eq!(
        (snapshot.len(), snapshot.is_empty()),
        (listed.len(), listed.is_empty())
    );
    for &(name, tensor) in &listed {
        assert!(snapshot.contains(name) && snapshot.get(name).unwrap().id() == tensor.id());
    }
    assert!(!snapshot.contains("unused"));
    listed.answer()
}
