//! A reader against a step that updates, removes or reuses what it reads.

use super::*;

/// A step in each scene, against a reader of what it changes.
pub fn reads() -> Vec<Model> {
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
pub fn shortcuts() -> Vec<Model> {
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
