//! The embedding store. Every model of two threads has no bound.

use tensorhold_loom_tests::{Model, Scene};
use tensorhold_reference::Pick;
use tensorhold_reference::store::Op::{self, *};
use tensorhold_reference::store::{Call, Real, TableSetup, Value};

/// Ids of one shard. The first is 0, which is also what a vacant entry of an index holds.
const ZERO: u8 = 0;
const A: u8 = 1;
const B: u8 = 2;
const C: u8 = 3;

fn push(key: u8, ids: &[u8], value: u8) -> Op {
    Op::push(key, ids, Value(Pick(value)))
}

/// A step with this commit fails, after it has linked its rows.
fn overflow(ids: &[u8]) -> Op {
    Op::push(2, &[ids, ids].concat(), Value::HUGE)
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
    Scene::new("store", [setup, TableSetup::default()]).inspected_by(afterwards)
}

/// Readers against the steps that change what they walk through.
fn reads() -> Vec<Model> {
    let (hold, release) = (Hold(Pick(0)), Release(Pick(0)));
    // The index has room for both ids, so no step grows it.
    let two_rows = scene(TableSetup::default()).after([push(0, &[A, B], 1), Step]);
    let updating = two_rows.after([push(0, &[A], 2)]);
    // `A` has a version for the held snapshot, then one for nobody, which the next step frees.
    let two_newer = two_rows.after([hold.clone(), push(0, &[A], 2), Step, push(0, &[A], 3), Step]);
    let evicting = |setup| scene(setup).after([push(0, &[A], 1), Step]);
    let one_row = evicting(TableSetup {
        max_rows: Some(Pick(0)),
        ..Default::default()
    });
    let idle = evicting(TableSetup {
        evict_idle: Some(Pick(0)),
        ..Default::default()
    });

    vec![
        updating.pair("update_against_read", &Step, &get(A)),
        updating.pair("step_against_a_writers_read", &Step, &WriterGet(Pick(A))),
        (two_rows.after([push(0, &[A, B], 2)])).race(
            "step_against_reads_of_two_rows",
            [&[Step], &[hold.clone(), get_held(A), get_held(B)]],
        ),
        (scene(TableSetup::default()).after([push(0, &[ZERO], 1)])).pair(
            "first_step_against_export",
            &Step,
            &Ids,
        ),
        (two_rows.after([push(0, &[C], 2)])).pair("new_id_against_read_of_zero", &Step, &get(ZERO)),
        // The slot that the index comes to point at last held another id's row, of an old step.
        (two_rows.after([push(0, &[B], 2), Step, push(0, &[A], 3)])).pair(
            "reuse_of_another_ids_slot_against_read",
            &Step,
            &get(A),
        ),
        (updating.after([hold.clone(), Step, push(0, &[B], 3)])).race(
            "reuse_against_the_last_read",
            [&[Step], &[get_held(A), release]],
        ),
        updating.race(
            "two_steps_against_read",
            [&[Step, push(0, &[B], 3), Step], &[get(A)]],
        ),
        (two_newer.after([push(0, &[B], 3)])).pair(
            "reuse_for_another_id_against_a_walk",
            &Step,
            &get_held(A),
        ),
        (two_newer.after([push(0, &[C], 3)])).pair(
            "reuse_for_a_new_id_against_a_walk",
            &Step,
            &get_held(A),
        ),
        (two_newer.after([push(0, &[A], 4)])).pair(
            "reuse_for_the_same_id_against_a_walk",
            &Step,
            &get_held(A),
        ),
        (two_rows.after([
            hold.clone(),
            push(0, &[A], 2),
            Step,
            Hold(Pick(1)),
            push(0, &[A], 3),
            Step,
            Step,
            Release(Pick(1)),
            push(0, &[B], 3),
        ]))
        .pair(
            "release_between_two_versions_against_a_walk",
            &Step,
            &get_held(A),
        ),
        (two_rows.after([overflow(&[A])])).race(
            "failed_step_and_reuse_against_read",
            [&[Step, Discard, push(0, &[B], 2), Step], &[get(A)]],
        ),
        (two_rows.after([push(0, &[A, B, C, 4, 5], 2)])).pair(
            "growth_against_read",
            &Step,
            &get(A),
        ),
        (two_rows.after([
            hold.clone(),
            push(0, &[A], 2),
            Step,
            push(0, &[A, B, C, 4, 5], 3),
        ]))
        .race(
            "growth_and_reuse_against_a_walk",
            [&[Step, push(0, &[B], 4), Step], &[get_held(A)]],
        ),
        idle.pair("idle_eviction_against_read", &Step, &get(A)),
        (one_row.after([push(0, &[B], 2)])).pair("eviction_against_read", &Step, &get(A)),
        (one_row.after([push(0, &[B], 2), Step, push(0, &[C], 3)])).pair(
            "reuse_of_a_tombstone_against_read",
            &Step,
            &get(A),
        ),
        (two_rows.after([hold, remove(A), Step, push(0, &[A], 2)])).pair(
            "return_of_a_removed_id_against_a_walk",
            &Step,
            &get_held(A),
        ),
    ]
}

/// The pending commits, the right to step, and the cell of the state.
fn writes() -> Vec<Model> {
    let pending = scene(TableSetup::default()).after([push(0, &[A], 1)]);
    let writes = [
        ("step", Step),
        ("commit", push(0, &[A], 2)),
        ("discard", Discard),
        ("add_table", AddTable),
        ("set_rate", SetRate(Pick(0), Pick(1))),
    ];
    let assign = |value| Op::call(0, Call::Assign(vec![(Pick(A), Value(Pick(value)))]));
    // It succeeds once the rate has been lowered.
    let failing = (scene(TableSetup::default()))
        .after([
            SetRate(Pick(0), Pick(2)),
            Op::push(0, &[B], Value::HUGE),
            assign(1),
        ])
        .inspected_by([SetRate(Pick(0), Pick(1)), Step, Read(None)]);
    let in_second = Op::Commit(tensorhold_reference::store::Commit {
        key: Pick(0),
        calls: vec![(Pick(1), Call::Push(vec![(Pick(A), Value(Pick(2)))]))],
    });

    let mut models =
        (pending.inspected_by([AddTable, Step, Read(None)])).matrix(&writes, &[("read", get(A))]);
    models.extend([
        pending.pair("commits_of_one_key", &assign(1), &assign(2)),
        failing.pair("failed_step_against_commit", &Step, &assign(2)),
        failing.pair("failed_step_against_discard", &Step, &Discard),
        pending.race(
            "step_against_a_commit_to_a_new_table",
            [&[Step], &[AddTable, in_second]],
        ),
    ]);
    models
}

pub fn models() -> Vec<Model> {
    let mut models = Vec::from_iter(
        [reads(), writes()]
            .into_iter()
            .flatten()
            .map(Model::always_unbounded),
    );

    // The next step frees a version, reuses its slot, and grows the index.
    let history = [
        push(0, &[A, B], 1),
        Step,
        Hold(Pick(0)),
        push(0, &[A], 2),
        Step,
        push(0, &[A], 3),
        Step,
    ];
    let busy = scene(TableSetup::default())
        .after(history)
        .after([push(0, &[A, B, C, 4, 5], 3)]);
    models.push(busy.race(
        "step_commit_and_read",
        [&[Step], &[push(1, &[A], 2)], &[get(A)]],
    ));
    models.extend(busy.freeze_each(&[
        ("step", Step),
        ("commit", push(1, &[A], 2)),
        ("discard", Discard),
        ("add_table", AddTable),
        ("set_rate", SetRate(Pick(0), Pick(1))),
        ("read", get(A)),
        ("walk", get_held(A)),
    ]));
    models
}
