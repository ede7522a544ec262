//! Commits, steps and other changes against each other.

use super::*;

/// The pending commits, the right to step, and the cell of the state.
pub fn writes() -> Vec<Model> {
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
