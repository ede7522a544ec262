//! `DeviceLocal` is one value. This module also has the device that the holders' subject uses.

use std::sync::{Arc, Weak};

use arbitrary::Arbitrary;
use tensorhold::{Device, DeviceLocal, Error, Replication, Tensor};

use crate::{Answer, Pick, Reference, Subject, ToAnswer, number, tensor};

pub type Value = Pick<8>;
/// Devices 0 and 1 exist, and 2 does not.
pub type DeviceNumber = Pick<3>;

/// The one value that fails to upload.
pub const UNLOADABLE: Value = Pick(7);

/// A device whose replicas are counted.
#[derive(Clone)]
pub(crate) struct Mirror(pub(crate) Arc<()>);

impl Device for Mirror {
    type Replica = (Value, Arc<()>);

    fn upload(&self, tensor: &Tensor) -> tensorhold::Result<Self::Replica> {
        match number(tensor) {
            UNLOADABLE => Err(Error::other("no room")),
            value => Ok((value, self.0.clone())),
        }
    }
}

#[derive(Arbitrary, Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Uploads {
    #[default]
    Lazy,
    Eager,
}

impl Uploads {
    pub(crate) fn replication(self) -> Replication {
        match self {
            Self::Lazy => Replication::Lazy,
            Self::Eager => Replication::Eager,
        }
    }

    /// `value`, if it can be published.
    pub(crate) fn admit(self, value: Value) -> Result<Value, &'static str> {
        match (self, value) {
            (Self::Eager, UNLOADABLE) => Err("Upload"),
            _ => Ok(value),
        }
    }
}

/// The replica of `value` on a device.
pub(crate) fn replica(
    device: DeviceNumber,
    value: Result<Value, &'static str>,
) -> Result<Value, &'static str> {
    match device {
        Pick(2) => Err("NoSuchDevice"),
        _ => Uploads::Eager.admit(value?),
    }
}

/// The step of an update: the next value.
pub(crate) fn increment(old: &Tensor) -> tensorhold::Result<Tensor> {
    Ok(tensor(Value::next(number(old))))
}

#[derive(Arbitrary, Clone, Debug)]
pub enum Op {
    Get,
    GetOn(DeviceNumber),
    Set(Value),
    Increment,
    FailingUpdate,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Model(Uploads, Value);

impl Reference for Model {
    type Setup = Uploads;
    type Op = Op;

    fn new(&uploads: &Uploads) -> Self {
        Self(uploads, Pick(0))
    }

    fn step(&mut self, op: &Op, _: &mut Vec<Answer>) -> Option<Answer> {
        let Self(uploads, value) = self;
        Some(match *op {
            Op::Get => value.answer(),
            Op::GetOn(device) => replica(device, Ok(*value)).answer(),
            Op::Set(new) => uploads
                .admit(new)
                .map(|new| std::mem::replace(value, new))
                .answer(),
            Op::Increment => uploads
                .admit(value.next())
                .inspect(|&new| *value = new)
                .answer(),
            Op::FailingUpdate => Answer::refused("Other"),
        })
    }

    fn inspection() -> Vec<Op> {
        vec![Op::Get, Op::GetOn(Pick(0)), Op::GetOn(Pick(1))]
    }
}

pub struct Real(DeviceLocal<Mirror>, Weak<()>);

impl Subject for Real {
    type Model = Model;

    fn new(uploads: &Uploads) -> Self {
        let device = Mirror(Arc::new(()));
        let (census, first) = (Arc::downgrade(&device.0), tensor(Value::default()));
        let local = DeviceLocal::new([device.clone(), device], uploads.replication(), first);
        Self(local.unwrap(), census)
    }

    fn apply(&self, op: &Op) -> Answer {
        match *op {
            Op::Get => self.0.get().answer(),
            Op::GetOn(device) => self
                .0
                .get_on(device.index())
                .map(|replica| replica.0)
                .answer(),
            Op::Set(value) => self.0.set(tensor(value)).answer(),
            Op::Increment => self.0.update(increment).answer(),
            Op::FailingUpdate => self.0.update(|_| Err(Error::other("no"))).answer(),
        }
    }

    fn census(&self) -> Weak<()> {
        self.1.clone()
    }
}
