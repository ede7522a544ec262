//! The embedding store. No model of two threads has a bound.

use std::cell::RefCell;
use std::sync::Arc;

use tensorhold::embedding;
use tensorhold_loom_tests::{Model, Scene, Threads};
use tensorhold_reference::store::Op::{self, *};
use tensorhold_reference::store::{self, Call, Commit, Method, Real, Setup, TableSetup, Value};
use tensorhold_reference::{Outcome, Pick, Reference, Subject, allowed_outcomes};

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

/// A step in each scene, against a reader of what it changes.
fn reads() -> Vec<Model> {
    let with_rows = |setup| scene(setup).after([first_rows(&[A, B]), Step]);
    let two_rows = with_rows(TableSetup::default());
    let one_row = scene(TableSetup::default()).after([first_rows(&[A]), Step]);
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
        // The lookup may load one link from before the step, and one from after.
        step(
            "update_against_a_read_without_headers",
            &two_rows,
            &[push(0, &[A, B], 2)],
            open(&[B, A]),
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
        // Indexes. In the last, the old segment comes to point at a slot that has been reused.
        step(
            "growth_against_read",
            &one_row,
            &[push(0, &[A, B], 2)],
            get(A),
        ),
        step(
            "split_against_read",
            &two_rows,
            &[push(0, &[A, C, D], 2)],
            get(A),
        ),
        (one_newer.after([push(0, &[A, C, D], 3)])).race(
            "growth_and_reuse_against_a_walk",
            [&[Step, push(0, &[B], 4), Step], &[get_held(A)]],
        ),
        // Tombstones.
        step("removal_against_read", &two_rows, &[remove(A)], get(A)),
        step(
            "release_of_a_tombstone_against_read",
            &removed_behind,
            &[remove(B), push(0, &[C], 3)],
            get(A),
        ),
        step(
            "removal_and_growth_against_the_list_of_ids",
            &two_rows,
            &[remove(A), push(0, &[C, D], 2)],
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

/// Steps that add and drop the shortcuts of a lease, against a walk that looks for one.
fn shortcuts() -> Vec<Model> {
    // Hand `n` has step `n + 1`, and each sees another version of `A`. Hands 0 and 1 see the same versions of the `others`.
    let four_held = |others: &[u8]| {
        let all = [&[A], others].concat();
        let first = [first_rows(&all), Step, hold(0), push(0, &[A], 2), Step];
        let later = (1..4).flat_map(|hand| [hold(hand), push(0, &all, 2 + hand), Step]);
        (scene(TableSetup::default()).after(first).after(later)).after([Step])
    };
    // The next step gives hand 0 a shortcut for `A`.
    let adding = |others| four_held(others).after([Release(Pick(1))]);
    // Hand 1 has had one, which hand 0 may take too. The next step drops it, and gives its slot to `B`.
    let ending = four_held(&[])
        .after([Release(Pick(2)), Step, Release(Pick(3)), Step])
        .after([Release(Pick(1)), push(0, &[B], 2)]);
    let newer = Get(Some(Pick(2)), Pick(A));
    vec![
        adding(&[]).pair("shortcut_against_a_walk", &Step, &get_held(A)),
        adding(&[]).pair("shortcut_against_a_newer_leases_walk", &Step, &newer),
        adding(&[ZERO]).pair("shortcut_against_a_walk_of_zero", &Step, &get_held(ZERO)),
        ending.pair(
            "shortcuts_end_and_reuse_against_a_walk",
            &Step,
            &get_held(A),
        ),
    ]
}

/// New settings, loads and dropped tables, against a reader and against the step that takes them up.
fn settings() -> Vec<Model> {
    let to = |method| {
        Reconfigure(
            Pick(0),
            TableSetup {
                method,
                ..Default::default()
            },
        )
    };
    let (cut, freeze) = (Adjust(Pick(0), Some(Pick(0))), Adjust(Pick(0), None));
    let adagrad = TableSetup {
        method: Method::Adagrad,
        ..Default::default()
    };
    let two_rows = scene(adagrad.clone()).after([first_rows(&[A, B]), Step]);
    let updating = two_rows.after([push(0, &[A], 2)]);
    let by_frequency = scene(TableSetup {
        max_rows: Some(Pick(1)),
        by_frequency: true,
        ..Default::default()
    })
    .after([first_rows(&[A, B, B]), Step, push(0, &[C], 2)]);
    let keeping = Op::call(0, Call::AssignKeepingState(vec![(Pick(A), Value(Pick(3)))]));
    let in_second = Op::Commit(Commit {
        key: Pick(0),
        calls: vec![(Pick(1), Call::Push(vec![(Pick(A), Value(Pick(2)))]))],
    });
    let second = scene(TableSetup::default()).after([AddTable, in_second.clone(), Step]);
    // The state that a step has started afresh, or has kept, shows in the next update.
    let afterwards = [Step, push(0, &[A], 3), Step, Read(None)];
    let copying = updating
        .after([to(Method::Adam)])
        .inspected_by(afterwards.clone());
    vec![
        copying.pair("new_method_against_read", &Step, &get(A)),
        copying.after([hold(0)]).race(
            "new_method_and_reuse_against_an_old_read",
            [
                &[Step, push(0, &[B], 3), Step],
                &[get_held(A), Release(Pick(0))],
            ],
        ),
        (copying.after([Train(overflow(B)), Discard])).pair(
            "new_method_after_a_failure_against_read",
            &Step,
            &get(B),
        ),
        copying.pair(
            "step_against_going_back_to_the_old_method",
            &Step,
            &Reconfigure(Pick(0), adagrad),
        ),
        (updating.inspected_by(afterwards.clone())).pair(
            "step_against_restart",
            &Step,
            &RestartOptimizer(Pick(0)),
        ),
        updating
            .after([RestartOptimizer(Pick(0))])
            .pair("restart_against_read", &Step, &get(A)),
        updating
            .after([cut])
            .pair("compaction_against_read", &Step, &get(B)),
        updating.race("freezing_against_read", [&[freeze, Step], &[get(A)]]),
        by_frequency.pair("eviction_by_frequency_against_read", &Step, &get(A)),
        (two_rows.after([keeping]).inspected_by(afterwards)).pair(
            "load_against_read",
            &Load,
            &get(A),
        ),
        second.race(
            "drop_against_read",
            [&[DropTable, Step], &[GetSecond(Pick(A))]],
        ),
        second.after([in_second]).race(
            "step_against_drop_and_add",
            [&[Step], &[DropTable, AddTable]],
        ),
    ]
}

/// A writer's lookup leaves a plan, which another thread's step may make stale before the writer's own step uses it.
fn plans() -> Vec<Model> {
    let finish = Finish(Value(Pick(4)), None);
    let two_rows = scene(TableSetup::default()).after([first_rows(&[A, B]), Step]);
    let against_a_lookup = |name, commit| {
        (two_rows.after([commit]))
            .inspected_by([finish.clone(), Step, Read(None)])
            .pair(name, &Step, &open(&[A]))
    };
    vec![
        against_a_lookup("plan_against_an_update", push(1, &[A], 2)),
        against_a_lookup("plan_against_a_removal", remove(A)),
        against_a_lookup("plan_against_a_split", push(1, &[C, D], 2)),
        (two_rows.after([open(&[A]), push(1, &[A], 2)])).pair(
            "planned_push_against_step",
            &Step,
            &finish,
        ),
    ]
}

thread_local! {
    /// What starts the second thread of a step, while a model wants one. All of loom's threads share it.
    static HELPER: RefCell<Option<Threads>> = const { RefCell::new(None) };
}

struct LoomThreads;

impl embedding::Threads for LoomThreads {
    fn count(&self) -> usize {
        1 + usize::from(HELPER.with_borrow(Option::is_some))
    }

    fn run(&self, work: &(dyn Fn() + Sync)) {
        let threads = HELPER.with_borrow(Clone::clone);
        threads.expect("there are two threads").side_by_side(work);
    }
}

/// Two threads that fill the slots of one step, after its `history`, and against any `read`.
fn shared_step(name: &str, history: &[Op], read: Option<Op>) -> Model {
    let (history, afterwards) = (history.to_vec(), [Step, Read(None), Read(Some(Pick(0)))]);
    let mut start = store::Model::new(&Setup::default());
    history.iter().for_each(|op| drop(start.apply(op)));
    let programs = Vec::from_iter([Step].into_iter().chain(read.clone()).map(|op| vec![op]));
    let allowed = allowed_outcomes(&start, &programs, &afterwards);

    Model::new(
        &format!("store::{name}"),
        programs.len() + 1,
        allowed,
        move |threads| {
            HELPER.take();
            let real = Arc::new(Real::with_threads(&Setup::default(), LoomThreads));
            history.iter().for_each(|op| drop(real.apply(op)));
            let reader = read.clone().map(|read| {
                let real = real.clone();
                threads.spawn(move || vec![real.apply(&read)])
            });
            HELPER.set(Some(threads.clone()));
            let mut answers = vec![vec![real.apply(&Step)]];
            HELPER.take();
            answers.extend(reader.map(|reader| reader.join().unwrap()));
            let afterwards = Vec::from_iter(afterwards.iter().map(|op| real.apply(op)));
            Arc::into_inner(real)
                .expect("the threads have ended")
                .finish();
            Outcome {
                answers,
                afterwards,
            }
        },
    )
}

/// A step on two threads. It frees a version of `A` that hand 0 walks past, and one of the threads reuses that slot.
fn reusing() -> [Op; 8] {
    [
        first_rows(&[A, B]),
        Step,
        hold(0),
        push(0, &[A], 2),
        Step,
        push(0, &[A], 3),
        Step,
        push(0, &[A, B], 4),
    ]
}

fn side_by_side() -> Vec<Model> {
    let in_both = Op::Commit(Commit {
        key: Pick(0),
        calls: Vec::from_iter(
            Pick::all().map(|table| (table, Call::Push(vec![(Pick(A), Value(Pick(2)))]))),
        ),
    });
    vec![
        shared_step("side_by_side_in_one_table", &reusing(), None).of_two_writes(),
        shared_step("side_by_side_in_two_tables", &[AddTable, in_both], None).of_two_writes(),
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
        [
            reads(),
            shortcuts(),
            settings(),
            plans(),
            side_by_side(),
            writes(),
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
