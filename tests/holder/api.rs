//! The everyday calls, written as a user writes them.

use tensorhold::ndarray::{ArrayViewD, array};
use tensorhold::{
    ConcurrentHolder, DType, Device, DeviceLocal, Error, Holder, Host, Reader, Replication, Result,
    Snapshot, SupplierHolder, Tensor, TensorId,
};

use crate::common::{number, scalar};
use crate::fixtures::{contents, holder_of, listing};

#[test]
fn a_tensor_describes_itself() -> Result<()> {
    let array = array![[1.0_f32, 2.0, 3.0]];
    let w = Tensor::from(array);
    let id: TensorId = w.id();
    let view: ArrayViewD<f32> = w.view::<f32>()?;

    assert_eq!([id, id], [w.id(); 2]);
    assert_eq!(w.shape(), [1, 3]);
    assert_eq!((w.dtype(), w.nbytes(), view.sum()), (DType::F32, 12, 6.0));
    Ok(())
}

#[test]
fn a_holder_is_written_and_read() -> Result<()> {
    let (w, other) = (scalar(1), holder_of(&[("w", 2)]));
    let step = |old: &Tensor| scalar(10 * number(old));

    let holder = ConcurrentHolder::new();
    holder.set("w", w)?;
    assert_eq!(holder.get("w")?, scalar(1));
    assert_eq!(holder.try_get("w")?, Some(scalar(1)));
    holder.rename("w", "v")?;
    holder.remove("v")?;
    assert!(holder.is_empty());
    holder.init_from(&other)?;
    holder.update("w", |old: &Tensor| Ok(step(old)))?;
    assert_eq!(contents(&holder), "w=20");

    let (w, b) = (scalar(3), scalar(4));
    holder.set_all([("w", w), ("b", b)])?;
    let snapshot = holder.snapshot();
    let lent: &Tensor = snapshot.get("w")?;
    assert_eq!((number(lent), snapshot.len()), (3, 2));
    let collected: Snapshot = snapshot.iter().map(|(n, t)| (n, t.clone())).collect();
    assert_eq!(listing(&collected.clone()), "b=4 w=3");

    let mut reader = holder.reader();
    let lent: &Tensor = reader.get("w")?;
    assert_eq!(number(lent), 3);
    let current: &Snapshot = reader.current();
    assert_eq!(listing(current), "b=4 w=3");
    Ok(())
}

#[test]
fn a_supplier_holder_takes_over_contents_and_devices() -> Result<()> {
    fn tensor() -> Tensor {
        scalar(2)
    }

    let holder = ConcurrentHolder::with_devices([Host, Host], Replication::Lazy);
    holder.set_all([("w", scalar(1)), ("b", scalar(0))])?;
    let replica: std::sync::Arc<Tensor> = holder.get_on(1, "w")?;
    assert_eq!(holder.snapshot().get_on(1, "w")?.id(), replica.id());

    let overlay = SupplierHolder::new(holder);
    assert_eq!(overlay.get_on(1, "w")?.id(), replica.id());
    overlay.set_supplier("w", || Ok(tensor()));
    assert_eq!(overlay.device_count(), 2);
    assert_eq!(contents(&overlay), "b=0 w=2");
    Ok(())
}

#[test]
fn a_user_defines_a_device_with_a_replica_type_of_its_own() -> Result<()> {
    struct Scaling(i64);
    struct Scaled(i64);

    impl Device for Scaling {
        type Replica = Scaled;

        fn upload(&self, tensor: &Tensor) -> Result<Self::Replica> {
            Ok(Scaled(self.0 * number(tensor)))
        }
    }

    let holder = ConcurrentHolder::with_devices((1..=3).map(Scaling), Replication::Eager);
    holder.set("w", scalar(5))?;
    assert_eq!(holder.get_on(0, "w")?.0, 5);
    assert_eq!(holder.get_on(2, "w")?.0, 15);
    Ok(())
}

#[test]
fn both_holders_work_as_trait_objects_on_other_threads() -> Result<()> {
    fn shared<T: Send + Sync>() {}
    shared::<(Tensor, Snapshot, Reader<'_>, DeviceLocal, Error)>();

    let holders: [Box<dyn Holder>; 2] = [
        Box::new(ConcurrentHolder::default()),
        Box::new(SupplierHolder::new(ConcurrentHolder::new())),
    ];
    for holder in holders {
        std::thread::scope(|scope| scope.spawn(|| holder.set("w", scalar(1))).join().unwrap())?;
        assert!(holder.contains("w"));
        assert_eq!((holder.len(), holder.names()), (1, vec!["w".into()]));
    }
    Ok(())
}

#[test]
fn a_holder_and_its_reader_describe_themselves() {
    let holder = holder_of(&[("w", 1), ("b", 2)]);
    assert_eq!(
        format!("{holder:?}"),
        "ConcurrentHolder { len: 2, devices: 1 }"
    );
    assert_eq!(format!("{:?}", holder.reader()), "Reader { .. }");
}
