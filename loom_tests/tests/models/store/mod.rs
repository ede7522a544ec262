//! The embedding store. No model of two threads has a bound.

mod plans;
mod reads;
mod settings;
mod shared_steps;
mod writes;

use tensorhold_loom_tests::{Model, Scene};
use tensorhold_reference::Pick;
use tensorhold_reference::store::Op::{self, *};
use tensorhold_reference::store::{self, Call, Commit, Method, Real, Setup, TableSetup, Value};

use self::shared_steps::{reusing, shared_step, side_by_side};

// In a model, a new index has room for one id. The second id rebuilds it with room for three, and the fourth splits it.

/// The id 0, which is also what a vacant entry of an index holds.
const ZERO: u8 = 0;
const A: u8 = 1;
const B: u8 = 2;
const C: u8 = 3;
const D: u8 = 4;

fn push(key: u8, ids: &[u8], value: u8) -> Op {
    Op::push(key, ids, Value(Pick(value)))
}

/// Each id gets a value of its own, so that reading another's row shows.
fn first_rows(ids: &[u8]) -> Op {
    let rows = ids.iter().map(|&id| (Pick(id), Value(Pick(10 + id))));
    Op::call(0, Call::Push(rows.collect()))
}

/// Makes a step fail after it has linked a row: the assignment is linked, and then the gradients overflow.
fn overflow(id: u8) -> Commit {
    let assign = Call::Assign(vec![(Pick(id), Value(Pick(5)))]);
    let push = Call::Push(vec![(Pick(id), Value::HUGE); 2]);
    let (key, calls) = (Pick(0), vec![(Pick(0), assign), (Pick(0), push)]);
    Commit { key, calls }
}

fn hold(hand: u8) -> Op {
    Hold(Pick(hand))
}

fn open(ids: &[u8]) -> Op {
    Open(ids.iter().copied().map(Pick).collect())
}

fn remove(id: u8) -> Op {
    Op::call(0, Call::Remove(vec![Pick(id)]))
}

fn get(id: u8) -> Op {
    Get(None, Pick(id))
}

fn get_held(id: u8) -> Op {
    Get(Some(Pick(0)), Pick(id))
}

fn scene(setup: TableSetup) -> Scene<Real> {
    let afterwards = [Step, Read(None), Read(Some(Pick(0)))];
    let setup = Setup {
        tables: [setup, TableSetup::default()],
        ..Default::default()
    };
    Scene::new("store", setup).inspected_by(afterwards)
}

pub fn models() -> Vec<Model> {
    let mut models = Vec::from_iter(
        [
            reads::reads(),
            reads::shortcuts(),
            settings::settings(),
            plans::plans(),
            side_by_side(),
            writes::writes(),
        ]
        .into_iter()
        .flatten()
        .map(Model::always_unbounded),
    );

    // The next step frees a version, reuses its slot, and splits the index.
    let history = [
        first_rows(&[A, B]),
        Step,
        Hold(Pick(0)),
        push(0, &[A], 2),
        Step,
        push(0, &[A], 3),
        Step,
    ];
    let busy = scene(TableSetup::default())
        .after(history)
        .after([push(0, &[A, B, C, D], 3)]);
    models.push(busy.race(
        "step_commit_and_read",
        [&[Step], &[push(1, &[A], 2)], &[get(A)]],
    ));
    models.push(shared_step(
        "side_by_side_against_a_walk",
        &reusing(),
        Some(get_held(A)),
    ));
    models.extend(busy.freeze_each(&[
        ("step", Step),
        ("commit", push(1, &[A], 2)),
        ("discard", Discard),
        ("discard_gradients", DiscardGradients),
        ("add_table", AddTable),
        ("set_rate", SetRate(Pick(0), Pick(1))),
        (
            "reconfigure",
            Reconfigure(
                Pick(0),
                TableSetup {
                    max_rows: Some(Pick(5)),
                    ..Default::default()
                },
            ),
        ),
        ("restart_optimizer", RestartOptimizer(Pick(0))),
        ("read", get(A)),
        ("walk", get_held(A)),
    ]));
    models.push(
        busy.after([AddTable])
            .freeze("drop_table", &DropTable, &[get(A), Step, AddTable]),
    );
    let copying = busy.after([Reconfigure(
        Pick(0),
        TableSetup {
            method: Method::Adam,
            ..Default::default()
        },
    )]);
    models.push(copying.freeze(
        "step_that_copies",
        &Step,
        &[get(A), get_held(A), Adjust(Pick(0), None)],
    ));
    // The next step undoes a failed one, releases a version and a tombstone, and reuses their slots.
    let history = [
        first_rows(&[A, B, C]),
        Step,
        Hold(Pick(0)),
        push(0, &[A], 2),
        Step,
        Hold(Pick(1)),
        remove(A),
        Step,
        Train(overflow(B)),
        Discard,
        Release(Pick(1)),
    ];
    let tidying = scene(TableSetup::default())
        .after(history)
        .after([remove(B), push(0, &[A, C], 3)]);
    models.push(tidying.freeze(
        "step_that_reclaims",
        &Step,
        &[get(A), get(B), get_held(A), Read(None), Read(Some(Pick(0)))],
    ));
    models.into_iter().map(Model::without_the_epoch).collect()
}
