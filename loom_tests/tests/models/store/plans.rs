//! A lookup's plan, which a later step reuses.

use super::*;

/// A writer's lookup leaves a plan, which another thread's step may make stale before the writer's own step uses it.
pub fn plans() -> Vec<Model> {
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
