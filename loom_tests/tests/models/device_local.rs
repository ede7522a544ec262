//! `DeviceLocal`.

use std::sync::{Arc, Mutex};

use tensorhold::{Device, DeviceLocal, Host, Replication, Result, Tensor};
use tensorhold_loom_tests::{Model, Scene, Threads};
use tensorhold_reference::Pick;
use tensorhold_reference::device_local::Op::*;
use tensorhold_reference::device_local::{Real, UNLOADABLE, Uploads};

use crate::{scalar, value};

pub fn models() -> Vec<Model> {
    // The inspection shows a late upload of the old tensor that became the new one's replica.
    let lazy = Scene::<Real>::new("device_local", Uploads::Lazy);
    let eager = Scene::<Real>::new("device_local", Uploads::Eager);
    let get_on = GetOn(Pick(0));
    let writes = [("set", Set(Pick(4))), ("update", Increment)];
    let reads = [("get", Get), ("get_on", get_on.clone())];

    let mut models = lazy.matrix(&writes, &reads);
    models.extend([
        (eager.pair("update_against_read", &Increment, &get_on)).always_unbounded(),
        eager.pair("failed_upload_against_update", &Set(UNLOADABLE), &Increment),
        lazy.race(
            "update_against_two_lazy_uploads",
            [&[Increment], &[GetOn(Pick(0))], &[GetOn(Pick(0))]],
        ),
        Model::new(
            "device_local::two_lazy_uploads",
            2,
            [1, 2],
            two_lazy_uploads,
        ),
    ]);
    models.extend(lazy.freeze_each(&[writes, reads].concat()));
    models
}

/// The host, counting its uploads where loom does not see.
struct Counter(Arc<Mutex<usize>>);

impl Device for Counter {
    type Replica = Tensor;

    fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        *self.0.lock().unwrap() += 1;
        Host.upload(tensor)
    }
}

/// Both readers may upload, and both get the one replica that is kept.
fn two_lazy_uploads(threads: &Threads) -> usize {
    let uploads = Arc::new(Mutex::new(0));
    let local = DeviceLocal::new([Counter(uploads.clone())], Replication::Lazy, scalar(1));
    let get = |local: &DeviceLocal<Counter>| local.get_on(0).unwrap();
    let (ours, theirs) = threads.race(&Arc::new(local.unwrap()), get, get);
    assert!(Arc::ptr_eq(&ours, &theirs));
    assert_eq!(value(&ours), 1);
    *uploads.lock().unwrap()
}
