//! The harness fails what it should.

use std::sync::Arc;

use tensorhold::ndarray::Array2;
use tensorhold::{AveragingProxy, ConcurrentHolder, Holder};
use tensorhold_loom_tests::{Model, Scene, Threads};
use tensorhold_reference::device_local::{self, Op, Uploads};
use tensorhold_reference::{Answer, Pick, Subject};

use crate::{scalar, value};

pub fn models() -> Vec<Model> {
    let torn = Scene::<Torn>::new("harness", Uploads::Lazy);
    let locked = Scene::<Locked>::new("harness", Uploads::Lazy);
    let update = Op::Increment;
    vec![
        Model::new("harness::forbidden_outcome", 2, [1], set_against_get).must_fail("gave 2"),
        Model::new("harness::unseen_outcome", 2, [1, 2, 3], set_against_get)
            .must_fail("never gave [3]"),
        Model::new("harness::leak", 1, [()], |_| std::mem::forget(holder())).must_fail("leak of a"),
        Model::new("harness::panic_in_a_closure", 1, [()], panic_in_a_closure)
            .must_fail("the closure failed"),
        Model::new("harness::panic_in_a_rival", 2, [()], panic_in_a_rival)
            .must_fail("the rival failed"),
        (torn.pair("update_in_two_steps", &update, &update)).must_fail("gave Outcome"),
        (torn.freeze("update_in_two_steps", &update, &[Op::Increment])).must_fail("gave [Outcome"),
        (locked.freeze("spin_lock", &update, &[Op::Get])).must_fail("thread 1 is stuck"),
    ]
}

fn holder() -> Arc<ConcurrentHolder> {
    let holder = ConcurrentHolder::new();
    holder.set("w", scalar(1)).unwrap();
    Arc::new(holder)
}

fn set(holder: &ConcurrentHolder) {
    holder.set("w", scalar(2)).unwrap();
}

/// Gives 1 or 2.
fn set_against_get(threads: &Threads) -> u8 {
    let get = |holder: &ConcurrentHolder| value(&holder.get("w").unwrap());
    threads.race(&holder(), set, get).1
}

/// The panic must unwind through the holder without an abort.
fn panic_in_a_closure(_: &Threads) {
    let holder = holder();
    holder.get_on(0, "w").unwrap();
    drop(holder.update("w", |_| panic!("the closure failed")));
}

/// The panic must unwind the other thread without an abort.
fn panic_in_a_rival(threads: &Threads) {
    let table = AveragingProxy::new(Array2::<f32>::zeros((1, 1)));
    let _open_while_the_rival_fails = table.writer(0).unwrap();
    threads
        .race(&holder(), set, |_| panic!("the rival failed"))
        .1
}

/// A `DeviceLocal` whose update is a get and then a set.
struct Torn(device_local::Real);

impl Subject for Torn {
    type Model = device_local::Model;

    fn new(uploads: &Uploads) -> Self {
        Self(Subject::new(uploads))
    }

    fn apply(&self, op: &Op) -> Answer {
        match (op, self.0.apply(&Op::Get)) {
            (Op::Increment, Answer::Number(old)) => {
                self.0.apply(&Op::Set(Pick(old.0 as u8 + 1)));
                Answer::Number(old + 1.0)
            }
            _ => self.0.apply(op),
        }
    }
}

/// A `DeviceLocal` behind a spin lock: right in every answer, but not lock-free.
struct Locked(device_local::Real, ConcurrentHolder);

impl Subject for Locked {
    type Model = device_local::Model;

    fn new(uploads: &Uploads) -> Self {
        Self(Subject::new(uploads), ConcurrentHolder::new())
    }

    fn apply(&self, op: &Op) -> Answer {
        let Self(local, locks) = self;
        while locks.set_if_absent("lock", scalar(0)).unwrap().is_some() {}
        let answer = local.apply(op);
        locks.remove("lock").unwrap();
        answer
    }
}
