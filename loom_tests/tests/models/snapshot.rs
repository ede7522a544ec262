//! A write against a snapshot and against a reader.

use tensorhold::Holder;
use tensorhold_loom_tests::{Model, neighbouring_names};

use crate::{holder_with, scalar, set_w, value};

#[test]
fn set_against_a_snapshot_that_outlives_the_holder() {
    let others = neighbouring_names::<1>("w");
    Model::unbounded(2).check([1, 2], move |threads| {
        let (_, (snapshot, seen)) = threads.race(&holder_with(&others), set_w, |holder| {
            let snapshot = holder.snapshot();
            let seen = value(snapshot.get("w").unwrap());
            (snapshot, seen)
        });
        assert_eq!(value(snapshot.get("w").unwrap()), seen);
        seen
    });
}

#[test]
fn set_all_against_snapshot() {
    let others = neighbouring_names::<1>("w");
    Model::bounded(2, 3).check([[1, 1], [2, 2]], move |threads| {
        let both = [("w", scalar(2)), (&others[0], scalar(2))];
        let ((), snapshot) = threads.race(
            &holder_with(&others),
            |holder| holder.set_all(both).unwrap(),
            |holder| holder.snapshot(),
        );
        ["w", &others[0]].map(|name| value(snapshot.get(name).unwrap()))
    });
}

#[test]
fn set_against_a_reader() {
    let others = neighbouring_names::<1>("w");
    Model::unbounded(2).check([1, 2], move |threads| {
        let (_, seen) = threads.race(&holder_with(&others), set_w, |holder| {
            holder.reader().get("w").unwrap().clone()
        });
        value(&seen)
    });
}

#[test]
fn set_against_a_reader_that_never_goes_back() {
    Model::bounded(2, 3).check([[1, 1], [1, 2], [2, 2]], |threads| {
        let (_, seen) = threads.race(&holder_with(&[]), set_w, |holder| {
            let mut reader = holder.reader();
            [(); 2].map(|()| value(reader.get("w").unwrap()))
        });
        seen
    });
}
