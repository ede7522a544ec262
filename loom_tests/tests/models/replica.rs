//! A lazy upload against a write, and against another upload.

use std::sync::{Arc, Mutex};

use tensorhold::{Device, DeviceLocal, Host, Replication, Result, Tensor};
use tensorhold_loom_tests::Model;

use crate::{holder_with, scalar, set_w, value};

#[test]
fn holder_set_against_lazy_get_on() {
    Model::unbounded(2).check([1, 2], |threads| {
        let holder = holder_with(&[]);
        let (_, replica) = threads.race(&holder, set_w, |holder| holder.get_on(0, "w").unwrap());
        // A late upload of the old tensor must not become the new one's replica.
        assert_eq!(value(&holder.get_on(0, "w").unwrap()), 2);
        value(&replica)
    });
}

#[test]
fn device_local_set_against_lazy_get_on() {
    Model::unbounded(2).check([1, 2], |threads| {
        let local = Arc::new(DeviceLocal::new([Host], Replication::Lazy, scalar(1)).unwrap());
        let (displaced, replica) = threads.race(
            &local,
            |local| local.set(scalar(2)).unwrap(),
            |local| local.get_on(0).unwrap(),
        );
        assert_eq!(value(&displaced), 1);
        assert_eq!(value(&local.get_on(0).unwrap()), 2);
        value(&replica)
    });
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

#[test]
fn two_lazy_uploads_keep_one_replica() {
    Model::unbounded(2).check([1, 2], |threads| {
        let uploads = Arc::new(Mutex::new(0));
        let local = DeviceLocal::new([Counter(uploads.clone())], Replication::Lazy, scalar(1));
        let get = |local: &DeviceLocal<Counter>| local.get_on(0).unwrap();
        let (ours, theirs) = threads.race(&Arc::new(local.unwrap()), get, get);
        assert!(Arc::ptr_eq(&ours, &theirs));
        assert_eq!(value(&ours), 1);
        *uploads.lock().unwrap()
    });
}
