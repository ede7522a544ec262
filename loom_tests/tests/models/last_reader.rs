//! A container is dropped while another thread reads, and then drops, what it took from it.
//!
//! Either thread may be the one that frees what they share. The harness sees to it that one does,
//! and only after the other's reads.

use std::sync::Arc;

use tensorhold::ndarray::Array2;
use tensorhold::{
    AveragingProxy, ConcurrentHolder, Holder, Stash, SupplierHolder, TensorList, VariableProxy,
    VariableSpace, Variables,
};
use tensorhold_loom_tests::Model;

use crate::{scalar, value};

pub fn models() -> Vec<Model> {
    vec![
        model("holder", "snapshot", holder_and_snapshot, |snapshot| {
            value(snapshot.get("w").unwrap())
        }),
        model("holder", "upload", holder_and_snapshot, |snapshot| {
            value(&snapshot.get_on(0, "w").unwrap())
        }),
        model(
            "supplier",
            "resolved_snapshot",
            overlay_and_snapshot,
            |snapshot| value(snapshot.get("w").unwrap()),
        ),
        model("table", "snapshot", table_and_snapshot, |snapshot| {
            snapshot.row(0).unwrap()[0] as u8
        }),
        model("variables", "clone", || with_clone(space()), read_variable),
        model("variables", "proxy", space_and_proxy, read_variable),
        model("stash", "clone", stash_and_clone, |stash| {
            value(&stash.get(0, "w").unwrap())
        }),
        model("list", "clone", list_and_clone, |list| {
            value(&list.read(0).unwrap())
        }),
    ]
}

/// `make` gives the container and what is taken from it, in which `read` must find a 1.
fn model<C: 'static, T: Send + 'static>(
    component: &str,
    taken: &str,
    make: fn() -> (C, T),
    read: fn(&T) -> u8,
) -> Model {
    let name = format!("{component}::drop_against_the_last_{taken}");
    Model::new(&name, 2, [1], move |threads| {
        let (container, taken) = make();
        let reader = threads.spawn(move || read(&taken));
        drop(container);
        reader.join().unwrap()
    })
}

fn with_clone<C: Clone>(container: C) -> (C, C) {
    (container.clone(), container)
}

fn holder_and_snapshot() -> (ConcurrentHolder, tensorhold::Snapshot) {
    let holder = ConcurrentHolder::new();
    holder.set("w", scalar(1)).unwrap();
    let snapshot = holder.snapshot();
    (holder, snapshot)
}

fn overlay_and_snapshot() -> (SupplierHolder, tensorhold::Snapshot) {
    let overlay = SupplierHolder::new(ConcurrentHolder::new());
    overlay.set_cached_supplier("w", || Ok(scalar(1)));
    let snapshot = overlay.resolve().unwrap();
    (overlay, snapshot)
}

fn table_and_snapshot() -> (AveragingProxy, tensorhold::TableSnapshot<f32>) {
    let table = AveragingProxy::new(Array2::ones((1, 1)));
    let snapshot = table.snapshot();
    (table, snapshot)
}

fn space() -> VariableSpace {
    let space = VariableSpace::new();
    space.put(1, scalar(1)).unwrap();
    space
}

fn space_and_proxy() -> (Arc<VariableSpace>, VariableProxy) {
    let space = Arc::new(space());
    (space.clone(), VariableProxy::new(space))
}

fn read_variable(variables: &impl Variables) -> u8 {
    value(variables.get(1).unwrap().tensor().unwrap())
}

fn stash_and_clone() -> (Stash, Stash) {
    let stash = Stash::new();
    stash.store(0, "w", scalar(1));
    with_clone(stash)
}

fn list_and_clone() -> (TensorList, TensorList) {
    let list = TensorList::new();
    list.write(0, scalar(1)).unwrap();
    with_clone(list)
}
