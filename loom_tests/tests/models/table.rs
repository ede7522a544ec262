//! The averaging proxy.

use tensorhold_loom_tests::{Model, Scene};
use tensorhold_reference::Pick;
use tensorhold_reference::table::Op::{self, *};
use tensorhold_reference::table::{Changes, Real, Rule, Setup};

pub fn models() -> Vec<Model> {
    let empty = Scene::<Real>::new("table", Setup::default());
    let pending = empty.after([Op::add(0, 0, 1)]);
    // Its next version is built in the first one's buffer.
    let with_a_spare = pending.after([Collapse, Op::add(0, 1, 2)]);
    let abandon = Write {
        key: Pick(1),
        changes: Changes(Vec::new()),
        meanwhile: Vec::new(),
        ending: Pick(3),
    };

    let writes = [
        ("commit", Op::add(1, 0, 2)),
        ("collapse", Collapse),
        ("discard", Discard),
        ("grow", Grow(Pick(1))),
    ];
    let reads = [
        ("snapshot", Snapshot),
        ("pending_copies", PendingCopies),
        ("is_written", IsWritten(Pick(0), Pick(0))),
    ];
    let mean = Scene::<Real>::new(
        "table",
        Setup {
            rule: Rule::Mean,
            ..Setup::default()
        },
    );

    // A commit against itself is two claims of one key.
    let mut models = pending.matrix(&writes, &reads[..2]);
    models.extend([
        (with_a_spare.pair("update_against_read", &Collapse, &Snapshot)).always_unbounded(),
        pending.pair(
            "commit_against_collapse_of_its_key",
            &Op::add(0, 0, 2),
            &Collapse,
        ),
        (mean.after([Op::add(0, 0, 2)])).pair(
            "commit_against_collapse_by_mean",
            &Op::add(1, 0, 4),
            &Collapse,
        ),
        empty.pair("commits_of_two_keys", &Op::add(0, 0, 1), &Op::add(1, 0, 2)),
        empty.pair(
            "abandoned_writer_against_its_key",
            &abandon,
            &Op::add(1, 0, 2),
        ),
        with_a_spare.pair("two_collapses_and_one_spare", &Collapse, &Collapse),
        // The first thread may keep its spare only after the second has moved the table on, so
        // that the spare is two versions behind when the inspection's collapse finds it.
        (pending.inspected_by([Op::add(2, 0, 4), Collapse, Snapshot])).race(
            "late_spare_against_a_later_version",
            [&[Grow(Pick(1))], &[Op::add(1, 1, 2), Collapse]],
        ),
        pending.race(
            "collapse_commit_and_snapshot",
            [&[Collapse], &[Op::add(1, 0, 2)], &[Snapshot]],
        ),
    ]);
    models.extend(
        with_a_spare.freeze_each(&[&writes[..], &reads, &[("drop_writer", abandon)]].concat()),
    );
    models
}
