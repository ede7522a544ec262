//! `DeviceLocal`.

use std::sync::{Arc, Mutex};

use tensorhold::ndarray::Array2;
use tensorhold::{AveragingProxy, Device, DeviceLocal, Host, Replication, Result, Tensor};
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
        )
        .of_two_writes(),
        Model::new("device_local::two_refreshes", 2, [1, 2], two_refreshes).of_two_writes(),
        Model::new(
            "device_local::refresh_against_the_next_set",
            2,
            [1, 2],
            refresh_against_set,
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

/// Uploads zeros only, so any later replica must come from a refresh. It counts those.
struct RefreshCounter(Arc<Mutex<usize>>);

impl Device for RefreshCounter {
    type Replica = [f32; 4];

    fn upload(&self, tensor: &Tensor) -> Result<[f32; 4]> {
        assert_eq!(tensor.view::<f32>()?.sum(), 0.0, "a whole table was sent");
        Ok([0.0; 4])
    }

    fn refresh(&self, earlier: &[f32; 4], tensor: &Tensor, rows: &[usize]) -> Result<[f32; 4]> {
        *self.0.lock().unwrap() += 1;
        let (mut replica, table) = (*earlier, tensor.view()?);
        rows.iter().for_each(|&row| replica[row] = table[[row, 0]]);
        Ok(replica)
    }
}

/// A table's second version, which has the first one's replica as its base, and the third version.
fn second_version(refreshes: &Arc<Mutex<usize>>) -> (Arc<DeviceLocal<RefreshCounter>>, Tensor) {
    let table = AveragingProxy::new(Array2::zeros((4, 1)));
    let device = RefreshCounter(refreshes.clone());
    let local = DeviceLocal::new([device], Replication::Lazy, table.snapshot().into()).unwrap();
    local.get_on(0).unwrap();
    let [second, third] = [0, 1].map(|row| {
        let mut writer = table.writer(0).unwrap();
        writer.writeable(row).unwrap().fill(1.0_f32);
        writer.commit().unwrap();
        table.collapse().unwrap();
        table.snapshot().into()
    });
    local.set(second).unwrap();
    (Arc::new(local), third)
}

/// The reader that comes second finds the base or the replica, and never neither.
fn two_refreshes(threads: &Threads) -> usize {
    let refreshes = Arc::default();
    let get = |local: &DeviceLocal<RefreshCounter>| local.get_on(0).unwrap();
    let (ours, theirs) = threads.race(&second_version(&refreshes).0, get, get);
    assert!(Arc::ptr_eq(&ours, &theirs) && *ours == [1.0, 0.0, 0.0, 0.0]);
    *refreshes.lock().unwrap()
}

/// So does the set of the next version.
fn refresh_against_set(threads: &Threads) -> usize {
    let refreshes = Arc::default();
    let (local, third) = second_version(&refreshes);
    let get = |local: &DeviceLocal<RefreshCounter>| local.get_on(0).unwrap();
    threads.race(&local, get, move |local| drop(local.set(third).unwrap()));
    assert_eq!(*get(&local), [1.0, 1.0, 0.0, 0.0]);
    *refreshes.lock().unwrap()
}
