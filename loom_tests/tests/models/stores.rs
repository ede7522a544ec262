//! The stash, the flow path and the tensor list.

use tensorhold_loom_tests::{Model, Scene};
use tensorhold_reference::{Pick, flow, list, stash};

pub fn models() -> Vec<Model> {
    let stores = [stash(), flow_path(), list()];
    stores.into_iter().flatten().collect()
}

fn stash() -> Vec<Model> {
    use stash::Op::*;
    let (node, name) = (Pick(0), Pick(0));
    let (store, get) = (|value| Store(node, name, Pick(value)), Get(node, name));
    let scene = Scene::<stash::Real>::new("stash", ()).inspected_by([get.clone(), Len]);
    let scene = scene.after([store(1)]);
    let writes = [
        ("store", store(2)),
        ("remove", Remove(node, name)),
        ("clear", Clear),
    ];
    let reads = [
        ("len", Len),
        ("get", get.clone()),
        ("contains", Contains(node, name)),
        ("clone", StoreInClone(node, name, Pick(3))),
    ];

    let mut models = scene.matrix(&writes, &reads[..1]);
    models.push(
        scene
            .pair("update_against_read", &store(2), &get)
            .always_unbounded(),
    );
    models.extend(scene.freeze_each(&[&writes[..], &reads].concat()));
    models
}

fn flow_path() -> Vec<Model> {
    use flow::Op::*;
    let id = Pick(0);
    let scene = Scene::<flow::Real>::new("flow_path", ()).inspected_by([IsActive(id), Cycles(id)]);
    let scene = scene.after([CountCycle(id)]);
    let writes = [
        ("update_frame", CountCycle(id)),
        ("forget_frame", ForgetFrame(id)),
    ];
    let others = [
        ("frame", Cycles(id)),
        ("node", IsActive(id)),
        ("update_node", Toggle(id)),
        ("clone", CountCycleInClone(id)),
    ];

    let mut models = scene.matrix(&writes, &others[..1]);
    models.extend([
        (scene.pair("update_against_read", &Toggle(id), &IsActive(id))).always_unbounded(),
        scene.pair("update_node_against_update_node", &Toggle(id), &Toggle(id)),
    ]);
    models.extend(scene.freeze_each(&[&writes[..], &others].concat()));
    models
}

fn list() -> Vec<Model> {
    use list::Op::*;
    let vector = |len, first| list::Item {
        shape: vec![Pick(len)],
        first: Pick(first),
    };
    let write = |position, len, first| Write(Pick(position), vector(len, first));
    let matrix = list::Item {
        shape: vec![Pick(2), Pick(1)],
        first: Pick(4),
    };
    let empty = Scene::<list::Real>::new("list", ()).inspected_by([Stack, Bytes]);
    let one = empty.after([write(0, 1, 1)]);
    let writes = [
        ("write", write(0, 1, 2)),
        ("remove", Remove(Pick(0))),
        ("unstack", Unstack(matrix, Pick(0))),
    ];
    let others = [
        ("stack", Stack),
        ("read", Read(Pick(0))),
        ("pick", Select(vec![Pick(0)])),
        ("contains", Contains(Pick(0))),
        ("len", Len),
        ("nbytes", Bytes),
        ("next_position", NextPosition),
        ("clone", RemoveFromClone(Pick(0))),
    ];

    let mut models = one.matrix(&writes, &others[..1]);
    models.extend([
        (one.pair("update_against_read", &write(0, 1, 2), &Read(Pick(0)))).always_unbounded(),
        empty.pair(
            "first_writes_of_two_shapes",
            &write(0, 1, 1),
            &write(1, 2, 2),
        ),
        empty.pair("two_next_positions", &NextPosition, &NextPosition),
    ]);
    models.extend(one.freeze_each(&[&writes[..], &others].concat()));
    models
}
