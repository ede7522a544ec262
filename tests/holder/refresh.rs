//! A table's replica follows its collapses by the rows that changed.

use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use tensorhold::Replication::{Eager, Lazy};
use tensorhold::ndarray::Array2;
use tensorhold::{
    AveragingProxy, ConcurrentHolder, Device, DeviceLocal, Error, Holder, Host, Result, Round,
    Tensor,
};

/// Logs the rows of each refresh, or `None` for an upload, and reads no others. It refuses row 13.
#[derive(Clone, Default)]
struct Wire {
    log: Arc<Mutex<Vec<Option<Vec<usize>>>>>,
    meanwhile: Arc<Mutex<Option<Interruption>>>,
}

/// Runs in the middle of the next transfer.
type Interruption = Box<dyn FnOnce() -> Result<()> + Send>;

impl Device for Wire {
    type Replica = Vec<f32>;

    fn upload(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        self.send(None)?;
        Ok(tensor.view()?.iter().copied().collect())
    }

    fn refresh(&self, earlier: &Vec<f32>, tensor: &Tensor, rows: &[usize]) -> Result<Vec<f32>> {
        assert!(rows.is_sorted_by(|a, b| a < b));
        if rows.contains(&13) {
            return Err(Error::other("unlucky"));
        }
        self.send(Some(rows.to_vec()))?;
        let (mut replica, table) = (earlier.clone(), tensor.view()?);
        replica.resize(table.len(), f32::NAN);
        rows.iter().for_each(|&row| replica[row] = table[[row, 0]]);
        Ok(replica)
    }
}

impl Wire {
    fn send(&self, rows: Option<Vec<usize>>) -> Result<()> {
        let interruption = self.meanwhile.lock().unwrap().take();
        interruption.map_or(Ok(()), |interrupt| interrupt())?;
        self.log.lock().unwrap().push(rows);
        Ok(())
    }

    fn sent(&self) -> Vec<Option<Vec<usize>>> {
        std::mem::take(&mut self.log.lock().unwrap())
    }
}

fn table(rows: usize) -> AveragingProxy {
    AveragingProxy::new(Array2::zeros((rows, 1)))
}

fn train(table: &AveragingProxy, rows: &[usize]) -> Result<Tensor> {
    let add = |_, [table]: &mut [tensorhold::Writer<'_>; 1]| {
        rows.iter()
            .try_for_each(|&row| table.writeable(row).map(|row| row[0] += 1.0))
    };
    let [version] = Round::new(2)?.run([table], add)?.snapshots;
    Ok(version.into())
}

#[test]
fn an_eager_holder_sends_the_changed_and_the_new_rows_and_keeps_held_replicas() -> Result<()> {
    let (table, wire) = (table(4), Wire::default());
    let holder = ConcurrentHolder::with_devices([wire.clone()], Eager);
    holder.set("t", table.snapshot().into())?;
    let first = holder.get_on(0, "t")?;
    holder.set("t", train(&table, &[3, 1])?)?;
    holder.set("t", train(&table, &[])?)?;
    table.grow(Array2::ones((2, 1)).view())?;
    holder.set_all([("t", table.snapshot().into())])?;

    assert_eq!(wire.sent(), [None, Some(vec![1, 3]), Some(vec![4, 5])]);
    assert_eq!(*holder.get_on(0, "t")?, [0.0, 1.0, 0.0, 1.0, 1.0, 1.0]);
    assert_eq!(*first, [0.0; 4]);
    Ok(())
}

#[test]
fn a_lazy_get_sends_what_has_changed_since_that_devices_last() -> Result<()> {
    let (table, wires) = (table(10), [Wire::default(), Wire::default()]);
    let local = DeviceLocal::new(wires.clone(), Lazy, table.snapshot().into())?;
    let first = Arc::downgrade(&local.get_on(0)?);
    local.get_on(1)?;
    local.set(train(&table, &[2, 7])?)?;
    local.get_on(1)?;
    local.update(|_| train(&table, &[0, 7, 9]))?;

    assert_eq!(local.get_on(0)?, local.get_on(1)?);
    assert_eq!(wires[0].sent(), [None, Some(vec![0, 2, 7, 9])]);
    assert_eq!(
        wires[1].sent(),
        [None, Some(vec![2, 7]), Some(vec![0, 7, 9])]
    );
    assert!(
        first.upgrade().is_none(),
        "a replica is let go once it has been followed"
    );
    Ok(())
}

#[test]
fn a_skipped_version_or_a_mostly_stale_or_short_replica_means_an_upload() -> Result<()> {
    let (table, wire) = (table(4), Wire::default());
    let local = DeviceLocal::new([wire.clone()], Lazy, table.snapshot().into())?;
    local.get_on(0)?;
    train(&table, &[0])?;
    local.set(train(&table, &[1])?)?;
    let stale = Arc::downgrade(&local.get_on(0)?);
    local.set(train(&table, &[0, 1])?)?;
    assert!(stale.upgrade().is_some());
    local.set(train(&table, &[2])?)?;
    assert!(stale.upgrade().is_none());
    assert_eq!(*local.get_on(0)?, [2.0, 2.0, 1.0, 0.0]);
    table.grow(Array2::ones((5, 1)).view())?;
    local.set(table.snapshot().into())?;
    local.get_on(0)?;
    assert_eq!(wire.sent(), [None, None, None, None]);
    Ok(())
}

#[test]
fn a_failed_refresh_becomes_an_upload() -> Result<()> {
    let (table, wire) = (table(20), Wire::default());
    let local = DeviceLocal::new([wire.clone()], Eager, table.snapshot().into())?;
    local.set(train(&table, &[13])?)?;
    assert_eq!((local.get_on(0)?[13], wire.sent()), (1.0, vec![None, None]));
    Ok(())
}

#[test]
fn a_replica_is_followed_even_if_training_overtook_its_upload() -> Result<()> {
    let (table, wire) = (Arc::new(table(10)), Wire::default());
    let local = Arc::new(DeviceLocal::new(
        [wire.clone()],
        Lazy,
        table.snapshot().into(),
    )?);
    for rows in [[0, 1], [2, 3], [4, 5], [6, 7]] {
        let (table, setter) = (table.clone(), local.clone());
        let overtake = move || {
            rows.iter()
                .try_for_each(|&row| setter.set(train(&table, &[row])?).map(drop))
        };
        *wire.meanwhile.lock().unwrap() = Some(Box::new(overtake));
        local.get_on(0)?;
    }
    assert_eq!(
        wire.sent(),
        [None, Some(vec![0, 1]), Some(vec![2, 3]), Some(vec![4, 5])]
    );
    Ok(())
}

#[test]
fn a_failed_upload_is_tried_again_and_leaves_no_base() -> Result<()> {
    let (table, wire) = (table(4), Wire::default());
    let local = DeviceLocal::new([wire.clone()], Lazy, table.snapshot().into())?;
    *wire.meanwhile.lock().unwrap() = Some(Box::new(|| Err(Error::other("full"))));
    assert!(matches!(local.get_on(0), Err(Error::Upload { .. })));
    local.set(train(&table, &[1])?)?;
    assert_eq!(*local.get_on(0)?, [0.0, 1.0, 0.0, 0.0]);
    assert_eq!(wire.sent(), [None]);
    Ok(())
}

#[test]
fn a_device_with_no_refresh_of_its_own_follows_too() -> Result<()> {
    let table = table(4);
    let local = DeviceLocal::new([Host], Eager, table.snapshot().into())?;
    local.set(train(&table, &[2])?)?;
    assert_eq!(*local.get_on(0)?, table.snapshot().into());
    Ok(())
}

proptest! {
    #[test]
    fn a_replica_always_equals_its_tensor(steps in prop::collection::vec((0..6, 0..13_usize), 1..60)) {
        let (table, holder) = (table(8), ConcurrentHolder::with_devices([Wire::default()], Lazy));
        holder.set("t", table.snapshot().into())?;
        let mut snapshots = vec![holder.snapshot()];
        for (step, number) in steps {
            match step {
                0 | 1 => drop(holder.set("t", train(&table, &[number % table.nrows()])?)?),
                2 if table.nrows() < 13 => {
                    table.grow(Array2::ones((1, 1)).view())?;
                    holder.set("t", table.snapshot().into())?;
                }
                3 if number == 0 => drop(train(&table, &[0])?),
                _ => {
                    snapshots.push(holder.snapshot());
                    for snapshot in [&snapshots[number % snapshots.len()], &holder.snapshot()] {
                        let table = snapshot.get("t")?.view::<f32>()?;
                        prop_assert_eq!(&snapshot.get_on(0, "t")?[..], table.as_slice().unwrap());
                    }
                }
            }
        }
    }
}
