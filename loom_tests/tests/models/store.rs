//! The embedding store. No model of two threads has a bound.

use tensorhold_loom_tests::{Model, Scene};
use tensorhold_reference::Pick;
use tensorhold_reference::store::Op::{self, *};
use tensorhold_reference::store::{Call, Commit, Real, TableSetup, Value};

/// Ids of one shard. The first is 0, which is also what a vacant entry of an index holds.
const ZERO: u8 = 0;
const A: u8 = 1;
const B: u8 = 2;
const C: u8 = 3;

fn push(key: u8, ids: &[u8], value: u8) -> Op {
    Op::push(key, ids, Value(Pick(value)))
}

/// Each id gets a value of its own, so that reading another's row shows.
fn first_rows(ids: &[u8]) -> Op {
    let rows = ids.iter().map(|&id| (Pick(id), Value(Pick(10 + id))));
    Op::call(0, Call::Push(rows.collect()))
}

/// Twice this gradient makes a step fail, after it has linked its rows.
fn overflow(id: u8) -> Commit {
    let call = Call::Push(vec![(Pick(id), Value::HUGE); 2]);
    let (key, calls) = (Pick(0), vec![(Pick(0), call)]);
    Commit { key, calls }
}

/// A step makes room in the index for every id that it is given, even to remove.
fn room_for(ids: u8) -> Op {
    Op::call(0, Call::Remove((4..4 + ids).map(Pick).collect()))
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

/// A step in each scene, against a reader of what it changes.
fn reads() -> Vec<Model> {
    let hold = |hand| Hold(Pick(hand));
    let with_rows = |setup| scene(setup).after([first_rows(&[A, B]), room_for(2), Step]);
    let two_rows = with_rows(TableSetup::default());
    let updating = two_rows.after([push(0, &[A], 2)]);
    // The held snapshot has to walk past one version of `A`, or past two, of which the next step frees one.
    let one_newer = two_rows.after([hold(0), push(0, &[A], 2), Step]);
    let two_newer = one_newer.after([push(0, &[A], 3), Step]);
    // The same, where the second was kept for a snapshot that has now gone.
    let released = one_newer.after([hold(1), push(0, &[A], 3), Step, Step, Release(Pick(1))]);
    let full = with_rows(TableSetup {
        max_rows: Some(Pick(1)),
        ..Default::default()
    });
    let idle = with_rows(TableSetup {
        evict_idle: Some(Pick(0)),
        ..Default::default()
    });
    // The next step frees the tombstone of `A`, and the row that it still links to.
    let removed = two_rows.after([first_rows(&[C]), Step, remove(A), Step]);
    // The same, where a snapshot that has now gone kept both.
    let removed_behind = two_rows.after([
        first_rows(&[C]),
        Step,
        hold(1),
        remove(A),
        Step,
        Step,
        Release(Pick(1)),
    ]);
    // The next step undoes a failed one, and has the same number.
    let failed = two_rows.after([hold(0), Train(overflow(A)), Discard]);

    let step = |name, scene: &Scene<Real>, commits: &[Op], read| {
        scene.after(commits.to_vec()).pair(name, &Step, &read)
    };
    vec![
        step("update_against_read", &updating, &[], get(A)),
        step(
            "update_against_a_writers_read",
            &updating,
            &[],
            WriterGet(Pick(A)),
        ),
        step(
            "first_row_against_the_list_of_ids",
            &scene(TableSetup::default()),
            &[push(0, &[A], 1)],
            Ids,
        ),
        step(
            "new_id_against_read_of_zero",
            &two_rows,
            &[push(0, &[C], 2)],
            get(ZERO),
        ),
        updating.after([push(0, &[B], 2)]).race(
            "update_against_reads_of_two_rows",
            [&[Step], &[hold(0), get_held(A), get_held(B)]],
        ),
        // Slots.
        step(
            "reuse_of_another_ids_slot_against_read",
            &two_rows,
            &[push(0, &[B], 2), Step, push(0, &[A], 3)],
            get(A),
        ),
        step(
            "reuse_for_another_id_against_a_walk",
            &two_newer,
            &[push(0, &[B], 3)],
            get_held(A),
        ),
        step(
            "reuse_for_the_same_id_against_a_walk",
            &two_newer,
            &[push(0, &[A], 4)],
            get_held(A),
        ),
        step(
            "reuse_after_a_release_against_a_walk",
            &released,
            &[push(0, &[B], 3)],
            get_held(A),
        ),
        step(
            "reuse_after_a_failure_against_read",
            &failed,
            &[push(0, &[B], 2)],
            get_held(A),
        ),
        // One slot has a version of `A`, of `B` and of `A` again, all with one step's number.
        failed.after([Op::Commit(overflow(B))]).race(
            "reuse_there_and_back_against_read",
            [&[Step, Discard, push(0, &[A], 2), Step], &[get_held(A)]],
        ),
        step(
            "failure_against_read",
            &two_rows,
            &[Op::Commit(overflow(A))],
            get(A),
        ),
        one_newer.after([push(0, &[B], 3)]).race(
            "reuse_against_the_last_read",
            [&[Step], &[get_held(A), Release(Pick(0))]],
        ),
        updating.race(
            "update_and_reuse_against_read",
            [&[Step, push(0, &[B], 3), Step], &[get(A)]],
        ),
        // Indexes. In the second, the old one comes to point at a slot that has been reused.
        step("growth_against_read", &updating, &[room_for(8)], get(A)),
        (one_newer.after([push(0, &[A], 3), room_for(8)])).race(
            "growth_and_reuse_against_a_walk",
            [&[Step, push(0, &[B], 4), Step], &[get_held(A)]],
        ),
        // Tombstones.
        step(
            "release_of_a_tombstone_against_read",
            &removed_behind,
            &[remove(B), push(0, &[C], 3)],
            get(A),
        ),
        step(
            "removal_and_growth_against_the_list_of_ids",
            &two_rows,
            &[remove(A), room_for(8)],
            Ids,
        ),
        step(
            "removal_behind_a_newer_row_against_a_walk",
            &one_newer,
            &[remove(A), Step],
            get_held(A),
        ),
        step("idle_eviction_against_read", &idle, &[], get(A)),
        step(
            "eviction_for_room_against_read",
            &full,
            &[push(0, &[C], 2)],
            get(A),
        ),
        step(
            "reuse_of_a_tombstone_against_read",
            &removed,
            &[remove(B), push(0, &[C], 3)],
            get(A),
        ),
        step(
            "return_of_a_removed_id_against_a_walk",
            &two_rows,
            &[hold(0), remove(A), Step, push(0, &[A], 2)],
            get_held(A),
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
        ("discard_gradients", DiscardGradients),
        ("add_table", AddTable),
        ("set_rate", SetRate(Pick(0), Pick(1))),
    ];
    let assign = |value| Op::call(0, Call::Assign(vec![(Pick(A), Value(Pick(value)))]));
    let editing = pending.after([assign(1)]);
    // It succeeds once the rate has been lowered.
    let failing = (scene(TableSetup::default()))
        .after([
            SetRate(Pick(0), Pick(2)),
            Op::push(0, &[B], Value::HUGE),
            assign(1),
        ])
        .inspected_by([SetRate(Pick(0), Pick(1)), Step, Read(None)]);
    let in_second = Op::Commit(Commit {
        key: Pick(0),
        calls: vec![(Pick(1), Call::Push(vec![(Pick(A), Value(Pick(2)))]))],
    });

    let mut models =
        (pending.inspected_by([AddTable, Step, Read(None)])).matrix(&writes, &[("read", get(A))]);
    models.extend([
        pending.pair("commits_of_one_key", &assign(1), &assign(2)),
        failing.pair("failed_step_against_commit", &Step, &assign(2)),
        failing.pair("failed_step_against_discard", &Step, &Discard),
        editing.pair(
            "step_against_discard_gradients_beside_an_edit",
            &Step,
            &DiscardGradients,
        ),
        editing.pair(
            "edit_against_discard_gradients",
            &assign(2),
            &DiscardGradients,
        ),
        failing.pair(
            "failed_step_against_discard_gradients",
            &Step,
            &DiscardGradients,
        ),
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
        .after([push(0, &[A, B], 3), room_for(8)]);
    models.push(busy.race(
        "step_commit_and_read",
        [&[Step], &[push(1, &[A], 2)], &[get(A)]],
    ));
    models.extend(busy.freeze_each(&[
        ("step", Step),
        ("commit", push(1, &[A], 2)),
        ("discard", Discard),
        ("discard_gradients", DiscardGradients),
        ("add_table", AddTable),
        ("set_rate", SetRate(Pick(0), Pick(1))),
        ("read", get(A)),
        ("walk", get_held(A)),
    ]));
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
