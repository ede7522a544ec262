//! Changes of a table's settings, against readers and steps.

use super::*;

/// New settings, loads and dropped tables, against a reader and against the step that takes them up.
pub fn settings() -> Vec<Model> {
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
    // The failure comes before the new method, so it leaves its rows in the maps that are then copied.
    let after_a_failure = updating
        .after([Train(overflow(B)), Discard, to(Method::Adam)])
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
        after_a_failure.pair("new_method_after_a_failure_against_read", &Step, &get(B)),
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
