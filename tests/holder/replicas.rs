//! When a holder uploads, and what happens if that fails, stalls or races.

use std::sync::{Arc, Barrier};
use std::thread;

use tensorhold::{ConcurrentHolder, DeviceLocal, Holder, Host, Replication, Result, Snapshot};

use crate::common::{in_parallel, increment, message, scalar};
use crate::fixtures::{Probe, contents, holder_of};

/// A holder of `w=1` whose device 1 is `probe`.
fn watched(probe: &Probe, replication: Replication) -> Result<ConcurrentHolder<Probe>> {
    let holder = ConcurrentHolder::with_devices([Probe::default(), probe.clone()], replication);
    holder.set("w", scalar(1))?;
    Ok(holder)
}

#[test]
fn a_host_replica_has_memory_of_its_own() -> Result<()> {
    let holder = ConcurrentHolder::with_devices([Host, Host], Replication::Eager);
    holder.set("w", scalar(1))?;
    let (source, first, second) = (
        holder.get("w")?,
        holder.get_on(0, "w")?,
        holder.get_on(1, "w")?,
    );
    for (one, other) in [(&source, &first), (&source, &second), (&first, &second)] {
        assert_eq!(*one, **other);
        assert_ne!(one.view::<i64>()?.as_ptr(), other.view::<i64>()?.as_ptr());
    }
    Ok(())
}

#[test]
fn a_lazy_device_uploads_once_and_only_when_asked() -> Result<()> {
    let probe = Probe::default();
    let holder = watched(&probe, Replication::Lazy)?;
    holder.update("w", increment)?;
    holder.get("w")?;
    holder.get_on(0, "w")?;
    assert_eq!(probe.uploads.count(), 0);

    let replica = holder.snapshot().get_on(1, "w")?;
    assert!(Arc::ptr_eq(&replica, &holder.get_on(1, "w")?));
    assert_eq!(probe.uploads.count(), 1);
    Ok(())
}

#[test]
fn an_eager_device_uploads_at_the_write_and_never_again() -> Result<()> {
    let probe = Probe::default();
    let holder = watched(&probe, Replication::Eager)?;
    assert_eq!(probe.uploads.count(), 1);
    holder.set_if_absent("w", scalar(2))?;
    assert_eq!((*holder.get_on(1, "w")?, probe.uploads.count()), (1, 1));
    Ok(())
}

#[test]
fn a_restore_uploads_only_the_tensors_that_it_changes() -> Result<()> {
    for replication in [Replication::Eager, Replication::Lazy] {
        let probe = Probe::default();
        let holder = watched(&probe, replication)?;
        let frozen = holder.get_on(1, "w")?;
        let saved = Snapshot::from_iter([("w", holder.get("w")?), ("b", scalar(2))]);
        holder.restore(&saved)?;
        assert!(Arc::ptr_eq(&frozen, &holder.get_on(1, "w")?));
        assert_eq!((*holder.get_on(1, "b")?, probe.uploads.count()), (2, 2));
        assert_eq!(holder.snapshot(), saved);
    }
    Ok(())
}

#[test]
fn a_get_by_device_number_is_never_missing_or_stale() -> Result<()> {
    let holder = watched(&Probe::default(), Replication::Lazy)?;
    let first = holder.snapshot();
    for (device, value) in [(0, 2), (1, 3), (1, 4), (0, 5)] {
        holder.set("w", scalar(value))?;
        assert_eq!(*holder.get_on(device, "w")?, value);
    }
    assert_eq!((*first.get_on(1, "w")?, *holder.get_on(1, "w")?), (1, 5));
    Ok(())
}

#[test]
fn replicas_move_with_a_rename() -> Result<()> {
    let holder = watched(&Probe::default(), Replication::Lazy)?;
    let replica = holder.get_on(1, "w")?;
    holder.rename("w", "v")?;
    assert!(Arc::ptr_eq(&replica, &holder.get_on(1, "v")?));
    Ok(())
}

#[test]
fn a_device_out_of_range_is_an_error() -> Result<()> {
    let holder = watched(&Probe::default(), Replication::Lazy)?;
    let local = DeviceLocal::new([Host, Host], Replication::Lazy, scalar(1))?;
    let refusal = "there is no device 2: the number of devices is 2";
    assert_eq!(message(holder.get_on(2, "w")), refusal);
    assert_eq!(message(holder.snapshot().get_on(2, "w")), refusal);
    assert_eq!(message(local.get_on(2)), refusal);
    Ok(())
}

#[test]
fn a_failed_eager_upload_publishes_nothing() -> Result<()> {
    let probe = Probe::default();
    let holder = watched(&probe, Replication::Eager)?;
    probe.set_full(true);

    for (name, said) in [
        ("w", message(holder.set("w", scalar(2)))),
        ("v", message(holder.set_if_absent("v", scalar(2)))),
        ("w", message(holder.update("w", increment))),
        (
            "w",
            message(holder.update_all(&["w"], |_| Ok(vec![scalar(2)]))),
        ),
        ("v", message(holder.init_from(&holder_of(&[("v", 2)])))),
    ] {
        assert_eq!(
            said,
            format!("cannot upload `{name}` to device 1: out of memory")
        );
    }
    assert_eq!(contents(&holder), "w=1");
    assert_eq!((*holder.get_on(0, "w")?, *holder.get_on(1, "w")?), (1, 1));
    Ok(())
}

#[test]
fn one_failed_upload_refuses_a_whole_batch() -> Result<()> {
    let holder = watched(&Probe::default(), Replication::Eager)?;
    let flag = tensorhold::ndarray::arr0(true).into();
    assert_eq!(
        message(holder.set_all([("w", scalar(2)), ("flag", flag)])),
        "cannot upload `flag` to device 0: the tensor holds bool elements, not i64"
    );
    assert_eq!(contents(&holder), "w=1");
    Ok(())
}

#[test]
fn a_failed_lazy_upload_can_be_retried() -> Result<()> {
    let probe = Probe::default();
    probe.set_full(true);
    let holder = watched(&probe, Replication::Lazy)?;
    let refusal = "cannot upload `w` to device 1: out of memory";
    assert_eq!(message(holder.get_on(1, "w")), refusal);
    assert_eq!(*holder.get_on(0, "w")?, 1);

    probe.set_full(false);
    assert_eq!(*holder.get_on(1, "w")?, 1);
    Ok(())
}

#[test]
fn racing_lazy_uploads_all_return_the_one_replica_that_is_kept() -> Result<()> {
    let all_uploading = Barrier::new(4);
    let probe = Probe::calling(move |_| _ = all_uploading.wait());
    let holder = watched(&probe, Replication::Lazy)?;

    let replicas = in_parallel(4, |_| holder.get_on(1, "w").unwrap());

    let kept = holder.get_on(1, "w")?;
    assert!(replicas.iter().all(|replica| Arc::ptr_eq(replica, &kept)));
    assert_eq!(probe.uploads.count(), 4);
    Ok(())
}

#[test]
fn a_stalled_upload_blocks_nobody_and_cannot_outdate_a_newer_version() -> Result<()> {
    let gate = Arc::new(Barrier::new(2));
    let device_gate = gate.clone();
    let probe = Probe::calling(move |earlier| {
        if earlier == 0 {
            device_gate.wait();
            device_gate.wait();
        }
    });
    let holder = watched(&probe, Replication::Lazy)?;

    thread::scope(|scope| -> Result<()> {
        let stalled = scope.spawn(|| holder.get_on(1, "w"));
        gate.wait();
        let (read, written) = (holder.get_on(1, "w"), holder.set("w", scalar(2)));
        gate.wait();
        assert_eq!(written?, Some(scalar(1)));
        assert_eq!((*read?, *stalled.join().unwrap()?), (1, 1));
        Ok(())
    })?;
    assert_eq!(*holder.get_on(1, "w")?, 2);
    Ok(())
}
