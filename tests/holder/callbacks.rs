//! Steps, suppliers, devices and destructors that panic or call back into the holder.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Weak};

use tensorhold::{ConcurrentHolder, Device, Holder, Replication, Result, SupplierHolder, Tensor};

use crate::common::{increment, number, scalar};
use crate::fixtures::{Calls, Probe, contents, holder_of};

/// Panics without printing.
fn unwind() -> ! {
    resume_unwind(Box::new(()))
}

fn panics<T>(call: impl FnOnce() -> T) -> bool {
    catch_unwind(AssertUnwindSafe(call)).is_err()
}

/// A device whose replica of a scalar calls a hook, with its number, when it is dropped.
struct Notifying(Arc<dyn Fn(i64) + Send + Sync>);

struct Notice(Notifying, i64);

impl Device for Notifying {
    type Replica = Notice;

    fn upload(&self, tensor: &Tensor) -> Result<Notice> {
        Ok(Notice(Self(self.0.clone()), number(tensor)))
    }
}

impl Drop for Notice {
    fn drop(&mut self) {
        (self.0.0)(self.1);
    }
}

fn notifying(hook: impl Fn(i64) + Send + Sync + 'static) -> ConcurrentHolder<Notifying> {
    ConcurrentHolder::with_devices([Notifying(Arc::new(hook))], Replication::Eager)
}

#[test]
fn a_panicking_step_changes_nothing() -> Result<()> {
    let holder = holder_of(&[("w", 1)]);
    assert!(panics(|| holder.update("w", |_| unwind())));
    assert!(panics(|| holder.update_all(&["w"], |_| unwind())));
    assert_eq!(holder.update("w", increment)?, scalar(2));
    Ok(())
}

#[test]
fn a_panicking_upload_can_be_retried() -> Result<()> {
    let probe = Probe::calling(|earlier| {
        if earlier == 0 {
            unwind();
        }
    });
    let holder = ConcurrentHolder::with_devices([probe], Replication::Lazy);
    holder.set("w", scalar(1))?;
    assert!(panics(|| holder.get_on(0, "w")));
    assert_eq!(*holder.get_on(0, "w")?, 1);
    Ok(())
}

#[test]
fn panicking_suppliers_do_not_use_up_the_nesting_limit() -> Result<()> {
    let holder = SupplierHolder::new(ConcurrentHolder::new());
    holder.set_cached_supplier("w", || unwind());
    assert!((0..200).all(|_| panics(|| holder.get("w"))));
    holder.set_supplier("w", || Ok(scalar(1)));
    assert_eq!(holder.get("w")?, scalar(1));
    Ok(())
}

#[test]
fn an_eager_upload_may_use_the_holder_and_sees_the_old_version() -> Result<()> {
    let holder = Arc::new_cyclic(|weak: &Weak<ConcurrentHolder<Probe>>| {
        let weak = weak.clone();
        let probe = Probe::calling(move |earlier| {
            if earlier == 1 {
                weak.upgrade().unwrap().rename("w", "previous").unwrap();
            }
        });
        ConcurrentHolder::with_devices([probe], Replication::Eager)
    });
    holder.set("w", scalar(1))?;
    assert_eq!(holder.set("w", scalar(2))?, None);
    assert_eq!(contents(&*holder), "previous=1 w=2");
    Ok(())
}

#[test]
fn the_destructor_of_a_replica_may_write_to_the_holder() -> Result<()> {
    let holder = Arc::new_cyclic(|weak: &Weak<ConcurrentHolder<Notifying>>| {
        let weak = weak.clone();
        notifying(move |dropped| {
            if let Some(holder) = weak.upgrade() {
                holder.remove(&(dropped + 1).to_string()).unwrap();
            }
        })
    });
    holder.set_all([1, 2, 3, 5].map(|n| (n.to_string(), scalar(n))))?;
    holder.set("1", scalar(10))?;
    assert_eq!(contents(&*holder), "1=10 5=5");
    Ok(())
}

#[test]
fn a_panicking_destructor_leaves_the_write_done_and_leaks_no_replica() -> Result<()> {
    let drops = Calls::default();
    let counter = drops.clone();
    let holder = notifying(move |_| {
        if counter.record() == 0 {
            unwind();
        }
    });
    holder.set_all((0..100).map(|n| (n.to_string(), scalar(n))))?;

    assert!(panics(|| holder.init_from(&holder_of(&[("w", 1)]))));

    assert_eq!((contents(&holder), drops.count()), ("w=1".into(), 100));
    drop(holder);
    assert_eq!(drops.count(), 101);
    Ok(())
}
