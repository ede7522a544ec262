//! When destructors run, in what order, and whose.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use tensorhold::{ConcurrentHolder, Device, DeviceLocal, Holder, Replication, Result, Tensor};

use crate::common::scalar;
use crate::interrupt::interrupting;
use crate::saboteur::Saboteur;

/// A batch calls no code of ours once it is announced, but it allocates. So a reader refreshes at
/// each of its allocations in turn.
#[test]
fn an_idle_reader_that_refreshed_during_a_batch_keeps_only_what_it_saw() {
    static COUNTDOWN: AtomicUsize = AtomicUsize::new(0);
    static MEETING: Barrier = Barrier::new(2);
    fn let_the_reader_refresh() {
        MEETING.wait();
        MEETING.wait();
    }
    fn count_down() {
        if COUNTDOWN.fetch_sub(1, SeqCst) == 0 {
            let_the_reader_refresh();
        }
    }

    // Says whether the reader saw the batch.
    let trial = |allocation| {
        let saboteur = Saboteur::default();
        let holder = ConcurrentHolder::with_devices([saboteur.device()], Replication::Eager);
        let mut reader = holder.reader();
        COUNTDOWN.store(allocation, SeqCst);
        let seen = thread::scope(|scope| {
            let refresh = scope.spawn(|| {
                MEETING.wait();
                let seen = reader.current().len();
                MEETING.wait();
                seen
            });
            let batch = ["a", "b", "c"].map(|name| (name, scalar(1)));
            let stored = interrupting(count_down, || holder.set_all(batch));
            if COUNTDOWN.load(SeqCst) <= allocation {
                let_the_reader_refresh(); // The batch ended first.
            }
            stored.map(|()| refresh.join().unwrap()).unwrap()
        });
        holder.init_from(&ConcurrentHolder::new()).unwrap();
        let replicas = saboteur.alive() - 1;
        assert_eq!(replicas, seen, "refreshed at allocation {allocation}");
        seen > 0
    };
    assert!((0..).position(trial).unwrap() > 0);
}

/// A device or a replica that logs its drop.
struct Logged(&'static str, Arc<Mutex<Vec<&'static str>>>);

impl Device for Logged {
    type Replica = Self;

    fn upload(&self, _: &Tensor) -> Result<Self> {
        Ok(Self("replica", self.1.clone()))
    }
}

impl Drop for Logged {
    fn drop(&mut self) {
        self.1.lock().unwrap().push(self.0);
    }
}

fn order_of_drops<C>(make: impl FnOnce(Logged) -> Result<C>) -> Vec<&'static str> {
    let log = Arc::new(Mutex::default());
    drop(make(Logged("device", log.clone())).unwrap());
    log.lock().unwrap().clone()
}

#[test]
fn a_device_local_drops_replicas_before_devices() {
    let local = |device| DeviceLocal::new([device], Replication::Eager, scalar(1));
    assert_eq!(order_of_drops(local), ["replica", "device"]);
}

#[test]
fn a_holder_and_a_snapshot_drop_replicas_before_devices() {
    let holder = |device| {
        let holder = ConcurrentHolder::with_devices([device], Replication::Eager);
        holder.set("w", scalar(1)).map(|_| holder)
    };
    assert_eq!(order_of_drops(holder), ["replica", "device"]);
    let snapshot = |device| holder(device).map(|holder| holder.snapshot());
    assert_eq!(order_of_drops(snapshot), ["replica", "device"]);
}

#[test]
fn no_operation_runs_a_closure_deferred_on_crossbeams_default_collector() -> Result<()> {
    static RAN: AtomicBool = AtomicBool::new(false);
    static RAN_INSIDE: AtomicBool = AtomicBool::new(false);
    let (holder, ours) = (ConcurrentHolder::new(), thread::current().id());

    let guard = crossbeam_epoch::pin();
    guard.defer(move || {
        // Other tests' rayon threads use that collector, and may be the ones to run this.
        RAN_INSIDE.store(thread::current().id() == ours, SeqCst);
        RAN.store(true, SeqCst);
    });
    guard.flush();
    drop(guard);

    // A collector tries to advance once in 128 pins, and needs two advances.
    for step in 0..1000 {
        holder.set("w", scalar(step))?;
        holder.get("w")?;
    }
    assert!(!RAN_INSIDE.load(SeqCst));

    // The closure was waiting for any user of that collector.
    while !RAN.load(SeqCst) {
        crossbeam_epoch::pin().flush();
    }
    Ok(())
}
