//! For each operation and each `n`, the `n`-th callback panics, fails, or writes to the container.
//!
//! The operation must then have taken effect wholly or not at all, the container must still work,
//! and every replica, supplier, device and rule must be dropped exactly once.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tensorhold::ndarray::Array2;
use tensorhold::{
    AveragingProxy, Combine, ConcurrentHolder, DeviceLocal, FlowPath, Holder, Replication, Result,
    Round, Snapshot, SupplierHolder, Tensor,
};

use crate::common::{increment, number, scalar};
use crate::saboteur::{Callback, Counting, Fault, Saboteur};

trait Container: Send + Sync + 'static {
    /// Reads everything, by every route.
    fn contents(&self) -> String;

    /// Writes without changing the contents, so that an interrupted operation has to start again.
    fn disturb(&self);
}

type Operation<C> = fn(&C, &Saboteur) -> Result<()>;

fn sweep<C: Container>(make: impl Fn(&Saboteur) -> C, operations: &[(&str, Operation<C>)]) {
    for &(name, operation) in operations {
        let saboteur = Saboteur::default();
        let before = make(&saboteur).contents();
        let undisturbed = make(&saboteur);
        operation(&undisturbed, &saboteur).unwrap();
        let after = undisturbed.contents();

        let trial = |n, kind| {
            let (saboteur, case) = (
                Saboteur::default(),
                format!("{name}, {kind} at callback {n}"),
            );
            let container = Arc::new(make(&saboteur));
            let caller = Arc::downgrade(&container);
            saboteur.arm(
                n,
                match kind {
                    "panic" => Fault::Panic,
                    "error" => Fault::Fail,
                    _ => Fault::Run(Box::new(move || caller.upgrade().unwrap().disturb())),
                },
            );
            let outcome = catch_unwind(AssertUnwindSafe(|| operation(&container, &saboteur)));
            let struck = saboteur.disarm()?;

            let failed = kind == "error" && struck == Callback::Fallible;
            let succeeded = outcome.ok().map(|result| result.is_ok());
            assert_eq!(succeeded, (kind != "panic").then_some(!failed), "{case}");
            if failed || (kind == "panic" && struck != Callback::Destructor) {
                assert_eq!(container.contents(), before, "{case}");
                operation(&container, &saboteur).unwrap();
            }
            assert_eq!(container.contents(), after, "{case}");
            container.disturb();
            drop(container);
            assert_eq!(saboteur.alive(), 0, "{case}");
            Some(())
        };
        for kind in ["panic", "error", "write"] {
            let trials = (0..).map_while(|n| trial(n, kind)).count();
            assert!(trials > 0, "{name} runs no callback");
            println!("{name}, {kind}: {trials} trials");
        }
    }
}

/// Each destructor in turn panics while the container is dropped. The others must still run.
fn sweep_drop<C: Container>(make: impl Fn(&Saboteur) -> C) {
    let trial = |n| {
        let saboteur = Saboteur::default();
        let container = make(&saboteur);
        container.contents();
        saboteur.arm(n, Fault::Panic);
        let outcome = catch_unwind(AssertUnwindSafe(|| drop(container)));
        assert_eq!(saboteur.alive(), 0, "destructor {n}");
        assert_eq!(outcome.is_err(), saboteur.disarm().is_some());
        outcome.err()
    };
    assert!((0..).map_while(trial).count() > 0);
}

impl Container for SupplierHolder<Counting> {
    fn contents(&self) -> String {
        let show = |name: &String| {
            let numbers = [0, 1].map(|device| self.get_on(device, name).unwrap().0);
            assert_eq!(numbers, [number(&self.get(name).unwrap()); 2]);
            format!("{name}={} {}; ", numbers[0], self.is_supplied(name))
        };
        assert_eq!(self.len(), self.names().len());
        self.names().iter().map(show).collect()
    }

    fn disturb(&self) {
        self.set("passing", scalar(0)).unwrap();
        self.remove("passing").unwrap();
    }
}

fn supplier(saboteur: &Saboteur, number: i64) -> impl Fn() -> Result<Tensor> + use<> {
    let token = saboteur.token();
    move || token.saboteur().fallible().map(|()| scalar(number))
}

/// More names than a node of the map has room for.
fn holder(saboteur: &Saboteur, replication: Replication) -> SupplierHolder<Counting> {
    let holder =
        ConcurrentHolder::with_devices([saboteur.device(), saboteur.device()], replication);
    holder
        .set_all(('a'..='q').map(|name| (name.to_string(), scalar(name as i64))))
        .unwrap();
    let holder = SupplierHolder::new(holder);
    holder.set_supplier("supplied", supplier(saboteur, 1));
    holder.set_cached_supplier("cached", supplier(saboteur, 2));
    holder
}

#[test]
fn writes_to_a_holder() {
    sweep::<SupplierHolder<_>>(
        |saboteur| holder(saboteur, Replication::Eager),
        &[
            ("set", |holder, _| holder.set("a", scalar(5)).map(drop)),
            ("set_if_absent", |holder, _| {
                holder.set_if_absent("new", scalar(5)).map(drop)
            }),
            ("set_all", |holder, saboteur| {
                let tensors = ["a", "new", "b"].map(|name| (name, scalar(5)));
                holder.set_all(tensors.into_iter().inspect(|_| saboteur.infallible()))
            }),
            ("update", |holder, saboteur| {
                holder
                    .update("a", |old| saboteur.fallible().and(increment(old)))
                    .map(drop)
            }),
            ("update_all", |holder, saboteur| {
                let step = |old: &Tensor| saboteur.fallible().and(increment(old));
                holder
                    .update_all(&["a", "b"], |old| old.iter().map(step).collect())
                    .map(drop)
            }),
            ("rename over a tensor", |holder, _| holder.rename("a", "b")),
            ("rename over a supplier", |holder, _| {
                holder.rename("a", "cached")
            }),
            ("remove a tensor", |holder, _| holder.remove("a").map(drop)),
            ("remove a supplier", |holder, _| {
                holder.remove("supplied").map(drop)
            }),
            ("set_supplier", |holder, saboteur| {
                holder.set_supplier("a", supplier(saboteur, 5));
                Ok(())
            }),
            ("restore", |holder, _| {
                holder.restore(&Snapshot::from_iter([("a", scalar(5)), ("z", scalar(6))]))
            }),
            ("init_from", |holder, saboteur| {
                let source = SupplierHolder::new(ConcurrentHolder::new());
                source.set_supplier("a", supplier(saboteur, 5));
                source.set_cached_supplier("z", supplier(saboteur, 6));
                holder.init_from(&source)
            }),
        ],
    );
}

#[test]
fn reads_of_a_holder() {
    sweep::<SupplierHolder<_>>(
        |saboteur| holder(saboteur, Replication::Lazy),
        &[
            ("get_on a tensor", |holder, _| {
                holder.get_on(1, "a").map(drop)
            }),
            ("get_on a supplier", |holder, _| {
                holder.get_on(1, "supplied").map(drop)
            }),
            ("get_on a cached supplier", |holder, _| {
                holder.get_on(1, "cached").map(drop)
            }),
            ("resolve", |holder, _| holder.resolve().map(drop)),
        ],
    );
}

impl Container for DeviceLocal<Counting> {
    fn contents(&self) -> String {
        let replicas = [0, 1].map(|device| self.get_on(device).unwrap().0);
        format!("{} {replicas:?}", number(&self.get()))
    }

    fn disturb(&self) {
        self.set(self.get()).unwrap();
    }
}

fn local(saboteur: &Saboteur, replication: Replication) -> DeviceLocal<Counting> {
    DeviceLocal::new(
        [saboteur.device(), saboteur.device()],
        replication,
        scalar(1),
    )
    .unwrap()
}

#[test]
fn a_device_local() {
    sweep::<DeviceLocal<_>>(
        |saboteur| local(saboteur, Replication::Eager),
        &[
            ("set", |local, _| local.set(scalar(5)).map(drop)),
            ("update", |local, saboteur| {
                local
                    .update(|old| saboteur.fallible().and(increment(old)))
                    .map(drop)
            }),
        ],
    );
    sweep::<DeviceLocal<_>>(
        |saboteur| local(saboteur, Replication::Lazy),
        &[("get_on", |local, _| local.get_on(1).map(drop))],
    );
}

impl Container for AveragingProxy {
    fn contents(&self) -> String {
        let (rows, copies) = (self.snapshot(), self.pending_copies());
        let seen = |key| self.writer(key).unwrap().readable(0).unwrap().to_vec();
        format!("{:?} {copies} {:?}", rows.as_slice(), [0, 1].map(seen))
    }

    fn disturb(&self) {
        drop(self.writer(9)); // Refused during a round.
    }
}

/// Sums by a custom rule, and has a spare buffer for the next collapse to write into.
fn table(saboteur: &Saboteur) -> AveragingProxy {
    let token = saboteur.token();
    let rule = Combine::custom(move |row: &[f32], copies: &[&[f32]], out: &mut [f32]| {
        out[0] = f32::NAN; // A panic leaves this in the buffer.
        token.saboteur().infallible();
        out[0] = row[0] + copies.iter().map(|copy| copy[0] - row[0]).sum::<f32>();
    });
    let table = AveragingProxy::new(Array2::zeros((3, 1))).with_rule(rule);
    add_to_all_rows(&table, saboteur, 0).unwrap();
    table.collapse().unwrap();
    table
}

fn add_to_all_rows(table: &AveragingProxy, saboteur: &Saboteur, key: u64) -> Result<()> {
    let mut writer = table.writer(key)?;
    let mut rows = writer.rows((0..3).inspect(|_| saboteur.infallible()))?;
    rows.distinct_mut().for_each(|(_, row)| row[0] += 1.0);
    writer.commit()
}

#[test]
fn a_table() {
    let with_copies = |saboteur: &Saboteur| {
        let table = table(saboteur);
        (0..2).for_each(|key| add_to_all_rows(&table, saboteur, key).unwrap());
        table
    };
    sweep::<AveragingProxy>(
        with_copies,
        &[
            ("write", |table, saboteur| {
                add_to_all_rows(table, saboteur, 0)
            }),
            ("collapse", |table, _| table.collapse().map(drop)),
        ],
    );
    sweep(
        table,
        &[("round", |table, saboteur| {
            let outcome = Round::new(3)?.run([table], |_, [writer]| {
                (0..3).try_for_each(|row| writer.writeable(row).map(|row| row[0] += 1.0))?;
                saboteur.fallible().map(|()| saboteur.token())
            });
            outcome.map(drop)
        })],
    );
}

impl Container for FlowPath {
    fn contents(&self) -> String {
        format!("{:?} {:?}", self.node(1), self.frame(1))
    }

    fn disturb(&self) {
        self.update_frame(2, |frame| frame.cycles += 1);
    }
}

#[test]
fn a_flow_path() {
    sweep::<FlowPath>(
        |_| FlowPath::new(),
        &[("update_node", |flow, saboteur| {
            flow.update_node(1, |node| {
                node.branch += 1;
                saboteur.infallible();
            });
            Ok(())
        })],
    );
}

#[test]
fn dropping_a_container() {
    for replication in [Replication::Lazy, Replication::Eager] {
        sweep_drop(|saboteur| holder(saboteur, replication));
        sweep_drop(|saboteur| local(saboteur, replication));
    }
    sweep_drop(table);
}
