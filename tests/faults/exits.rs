//! Threads that end while a container lives on, or take one with them.

use std::cell::RefCell;
use std::sync::Arc;
use std::thread;

use tensorhold::ndarray::Array2;
use tensorhold::{
    AveragingProxy, ConcurrentHolder, DependencyMap, DeviceLocal, Group, Holder, Replication,
    Result, SupplierHolder,
};

use crate::common::{increment, number, scalar};
use crate::saboteur::Saboteur;

struct AtExit(Option<Box<dyn FnOnce()>>);

impl Drop for AtExit {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|call| call());
    }
}

/// Has a new thread run `work` three times: while it lives, and from the destructors of locals made
/// before and after that. One of those outlasts the locals that `work` itself set up.
fn in_life_and_at_exit(work: impl Fn() + Send + Sync + 'static) {
    thread_local! {
        static EARLY: RefCell<AtExit> = const { RefCell::new(AtExit(None)) };
        static LATE: RefCell<AtExit> = const { RefCell::new(AtExit(None)) };
    }
    let [early, alive, late] = [(); 3].map({
        let work = Arc::new(work);
        move |()| work.clone()
    });
    let thread = thread::spawn(move || {
        EARLY.set(AtExit(Some(Box::new(move || early()))));
        alive();
        LATE.set(AtExit(Some(Box::new(move || late()))));
    });
    thread.join().unwrap();
}

#[test]
fn a_thread_locals_destructor_may_use_a_holder_and_its_suppliers() -> Result<()> {
    let holder = Arc::new(SupplierHolder::new(ConcurrentHolder::new()));
    holder.set("count", scalar(0))?;
    holder.set_supplier("step", || Ok(scalar(10)));
    let shared = holder.clone();
    in_life_and_at_exit(move || {
        let step = number(shared.resolve().unwrap().get("step").unwrap());
        shared
            .update("count", |old| Ok(scalar(number(old) + step)))
            .unwrap();
    });
    assert_eq!(holder.get("count")?, scalar(30));
    Ok(())
}

#[test]
fn a_thread_locals_destructor_may_use_a_table_and_a_device_local() -> Result<()> {
    let saboteur = Saboteur::default();
    let local = Arc::new(DeviceLocal::new(
        [saboteur.device()],
        Replication::Eager,
        scalar(0),
    )?);
    let table = Arc::new(AveragingProxy::new(Array2::<f32>::zeros((1, 1))));
    let shared = (local.clone(), table.clone());
    in_life_and_at_exit(move || {
        let (local, table) = &shared;
        local.update(increment).unwrap();
        let mut writer = table.writer(0).unwrap();
        writer.writeable(0).unwrap()[0] += 1.0;
        writer.commit().unwrap();
        table.collapse().unwrap();
    });
    assert_eq!(
        (local.get_on(0)?.0, table.snapshot().as_slice()),
        (3, &[3.0][..])
    );
    assert_eq!(saboteur.alive(), 2, "the device and the newest replica");
    Ok(())
}

#[test]
fn containers_may_be_dropped_by_a_thread_locals_destructor() {
    let (saboteur, element) = (Saboteur::default(), Arc::new(()));
    let holder = ConcurrentHolder::with_devices([saboteur.device()], Replication::Eager);
    let (map, lent) = (DependencyMap::new(), element.clone());
    in_life_and_at_exit(move || {
        let name = holder.len().to_string();
        holder.set(&name, scalar(0)).unwrap();
        map.add(&Group::new([&holder.get(&name).unwrap()]), lent.clone());
    });
    assert_eq!((saboteur.alive(), Arc::strong_count(&element)), (0, 1));
}

#[test]
fn threads_that_have_exited_keep_no_value_alive() -> Result<()> {
    let saboteur = Saboteur::default();
    let holder = ConcurrentHolder::with_devices([saboteur.device()], Replication::Eager);
    holder.set("w", scalar(0))?;
    for _ in 0..50 {
        let visit = || {
            holder
                .reader()
                .get("w")
                .and_then(|_| holder.update("w", increment))
        };
        thread::scope(|scope| scope.spawn(visit).join().unwrap())?;
        assert_eq!(saboteur.alive(), 2, "the device and the newest replica");
    }
    assert_eq!(holder.get_on(0, "w")?.0, 50);
    Ok(())
}

#[test]
fn a_writer_may_outlive_the_thread_that_opened_it() -> Result<()> {
    let table = AveragingProxy::new(Array2::<f32>::zeros((1, 1)));
    let mut writer = thread::scope(|scope| scope.spawn(|| table.writer(0)).join().unwrap())?;
    writer.writeable(0)?[0] = 4.0;
    writer.commit()?;
    table.collapse()?;
    assert_eq!(table.snapshot().as_slice(), [4.0]);
    Ok(())
}
