//! Snapshots, readers, and going back to a snapshot.

use tensorhold::{ConcurrentHolder, Holder, Replication, Result, Snapshot, SupplierHolder};

use crate::common::{increment, scalar};
use crate::fixtures::{Probe, contents, holder_of, listing};

#[test]
fn a_snapshot_ignores_later_writes_and_outlives_its_holder() -> Result<()> {
    let holder = holder_of(&[("a", 1), ("b", 2), ("c", 3)]);
    let snapshot = holder.snapshot();
    holder.update("a", increment)?;
    holder.rename("b", "d")?;
    holder.remove("c")?;
    drop(holder);

    assert_eq!(listing(&snapshot), "a=1 b=2 c=3");
    assert!(snapshot.contains("c") && !snapshot.contains("d"));
    assert_eq!(snapshot.try_get("d"), None);
    assert_eq!(*snapshot.get_on(0, "a")?, scalar(1));
    Ok(())
}

#[test]
fn a_collected_snapshot_keeps_the_last_tensor_of_a_name() {
    let tensors = [("w", 1), ("b", 2), ("w", 3)].map(|(name, n)| (name, scalar(n)));
    let snapshot = Snapshot::from_iter(tensors);
    assert_eq!((snapshot.len(), listing(&snapshot)), (2, "b=2 w=3".into()));
}

#[test]
fn restore_rolls_back_values_and_names() -> Result<()> {
    let holder = holder_of(&[]);
    let empty = holder.snapshot();
    holder.set_all([("a", scalar(1)), ("b", scalar(2))])?;
    let saved = holder.snapshot();
    holder.update("a", increment)?;
    holder.rename("b", "c")?;

    holder.restore(&saved)?;
    assert_eq!(contents(&holder), "a=1 b=2");
    holder.restore(&empty)?;
    assert!(empty.is_empty() && holder.is_empty());
    Ok(())
}

#[test]
fn restore_replicates_to_the_holders_own_devices() -> Result<()> {
    let (source, probe) = (holder_of(&[("a", 1), ("b", 2)]), Probe::default());
    let holder = ConcurrentHolder::with_devices([probe.clone()], Replication::Eager);
    holder.restore(&source.snapshot())?;
    assert_eq!(probe.uploads.count(), 2);
    assert_eq!(*holder.get_on(0, "b")?, 2);
    assert_eq!(holder.resolve()?.get("b")?.id(), source.get("b")?.id());
    Ok(())
}

#[test]
fn a_reader_sees_every_kind_of_write_at_its_next_call() -> Result<()> {
    let holder = holder_of(&[]);
    let mut reader = holder.reader();
    let mut sees = |expected: &str| assert_eq!(listing(reader.current()), expected);

    sees("");
    holder.set("a", scalar(1))?;
    sees("a=1");
    sees("a=1");
    holder.update("a", increment)?;
    sees("a=2");
    holder.set_all([("a", scalar(3)), ("b", scalar(4))])?;
    sees("a=3 b=4");
    holder.rename("a", "c")?;
    sees("b=4 c=3");
    holder.remove("b")?;
    sees("c=3");
    holder.init_from(&holder_of(&[("d", 5)]))?;
    sees("d=5");
    Ok(())
}

#[test]
fn a_reader_notices_writes_however_many_it_missed() -> Result<()> {
    let holder = holder_of(&[("w", 0)]);
    let mut reader = holder.reader();
    for missed in 0..100 {
        for _ in 0..missed {
            holder.update("w", increment)?;
        }
        assert_eq!(reader.get("w")?.id(), holder.get("w")?.id());
    }
    Ok(())
}

#[test]
fn a_snapshot_iterates_compares_and_becomes_an_independent_holder() -> Result<()> {
    let holder = ConcurrentHolder::from_iter([("w", scalar(1)), ("b", scalar(2))]);
    let (snapshot, replica) = (holder.snapshot(), holder.get_on(0, "w")?);
    let mut entries = (&snapshot).into_iter();
    assert_eq!(
        (entries.len(), entries.next_back()),
        (2, Some(("w", &scalar(1))))
    );

    let fork = ConcurrentHolder::from(snapshot.clone());
    assert_eq!(fork.get_on(0, "w")?.id(), replica.id());
    fork.set("b", scalar(2))?;
    assert_eq!(fork.snapshot(), snapshot);
    fork.set("b", scalar(3))?;
    assert_ne!(fork.snapshot(), snapshot);
    assert_eq!(holder.snapshot(), snapshot);
    assert_eq!(SupplierHolder::default().resolve()?, Snapshot::default());
    Ok(())
}
