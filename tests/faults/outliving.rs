//! Values that outlive their container, and handles that are never dropped.

use std::sync::atomic::{AtomicPtr, Ordering};

use tensorhold::ndarray::{Array2, array};
use tensorhold::{
    AveragingProxy, BufferPool, ConcurrentHolder, DeviceLocal, Error, Holder, Replication, Result,
    Round, Stash, Tensor, TensorList, VariableSpace, Variables,
};

use crate::common::scalar;
use crate::saboteur::Saboteur;

#[test]
fn a_snapshot_keeps_its_devices_and_a_replica_keeps_only_itself() -> Result<()> {
    let saboteur = Saboteur::default();
    let holder = ConcurrentHolder::with_devices([saboteur.device()], Replication::Lazy);
    holder.set_all([("a", scalar(1)), ("b", scalar(2))])?;
    let (replica, snapshot) = (holder.get_on(0, "a")?, holder.reader().current().clone());

    drop(holder);
    assert_eq!(snapshot.get_on(0, "b")?.0, 2);
    assert_eq!(saboteur.alive(), 3);

    drop(snapshot);
    assert_eq!((replica.0, saboteur.alive()), (1, 1));

    drop(replica);
    assert_eq!(saboteur.alive(), 0);
    Ok(())
}

#[test]
fn a_tensor_and_a_replica_outlive_their_device_local() -> Result<()> {
    let saboteur = Saboteur::default();
    let local = DeviceLocal::new(
        [saboteur.device(), saboteur.device()],
        Replication::Eager,
        scalar(1),
    )?;
    let (tensor, replica) = (local.get(), local.get_on(1)?);
    drop(local);
    assert_eq!((tensor, replica.0, saboteur.alive()), (scalar(1), 1, 1));
    Ok(())
}

#[test]
fn the_current_and_the_spare_version_outlive_their_table() -> Result<()> {
    let table = AveragingProxy::new(array![[1.0_f32]]);
    let spare = Tensor::from(table.snapshot());
    let outcome = Round::new(1)?.run([&table], |_, [writer]| {
        writer.writeable(0).map(|row| row[0] = 2.0)
    })?;
    drop(table);
    assert_eq!(spare, Tensor::from(array![[1.0_f32]]));
    assert_eq!(outcome.snapshots[0].as_slice(), [2.0]);
    Ok(())
}

#[test]
fn a_tensor_outlives_every_container_and_is_then_its_owners_alone() -> Result<()> {
    let (tensor, pool) = (scalar(7), BufferPool::new(64));
    let (space, stash) = (VariableSpace::new(), Stash::new());
    space.put(1, tensor.clone())?;
    stash.store(1, "kept", tensor.clone());
    let list = space.track_list(TensorList::new());
    list.write(0, tensor)?;

    drop((space, stash));
    let tensor = list.read(0)?;
    drop(list);

    assert_eq!(tensor, scalar(7));
    assert!(pool.give(tensor), "a pool takes only the last handle");
    Ok(())
}

/// `mem::forget`, but the value stays reachable from `grave`, so that leak checkers pass over it.
fn forget<T>(value: T, grave: &'static AtomicPtr<()>) {
    grave.store(Box::into_raw(Box::new(value)).cast(), Ordering::SeqCst);
}

#[test]
fn a_forgotten_writer_keeps_its_key_and_stops_only_rounds() -> Result<()> {
    static GRAVE: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());
    let table = AveragingProxy::new(Array2::<f32>::zeros((1, 1)));
    let mut writer = table.writer(0)?;
    writer.writeable(0)?[0] = 100.0;
    forget(writer, &GRAVE);

    for _ in 0..3 {
        let mut writer = table.writer(1)?;
        writer.writeable(0)?[0] += 1.0;
        writer.commit()?;
        assert!(table.collapse()?);
    }
    table.grow(array![[5.0]].view())?;

    assert_eq!(table.snapshot().as_slice(), [3.0, 5.0]);
    assert!(matches!(
        table.writer(0),
        Err(Error::KeyInUse { key: 0, .. })
    ));
    assert!(matches!(
        Round::new(1)?.run([&table], |_, _| Ok(())),
        Err(Error::Busy { .. })
    ));
    Ok(())
}

#[test]
fn a_forgotten_reader_keeps_one_version_and_no_later_one() -> Result<()> {
    static GRAVE: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());
    let saboteur = Saboteur::default();
    let holder = ConcurrentHolder::with_devices([saboteur.device()], Replication::Eager);
    holder.set("w", scalar(0))?;
    let mut reader = holder.reader();
    reader.current();
    forget(reader, &GRAVE);

    (1..10).try_for_each(|step| holder.set("w", scalar(step)).map(drop))?;
    drop(holder);
    assert_eq!(saboteur.alive(), 2, "the device and the first replica");
    Ok(())
}
