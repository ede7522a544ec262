//! A store refuses whatever it could not save, at the call that would add it.

use tensorhold::ndarray::{ArrayD, arr0};
use tensorhold::{Snapshot, Tensor};

use crate::common::message;
use crate::support::*;

fn zeros(shape: &[usize]) -> Tensor {
    ArrayD::<f32>::zeros(shape).into()
}

fn one(name: &str, tensor: Tensor) -> Snapshot {
    Snapshot::from_iter([(name, tensor)])
}

#[test]
fn a_table_past_the_last_that_can_be_saved_is_refused() {
    let (store, _) = store_with(counters(1));
    for number in 1..4096 {
        store.add_table(&number.to_string(), counters(1)).unwrap();
    }
    let said = message(store.add_table("last", counters(1)));
    assert!(
        said.contains("`last` cannot be added, since the store has 4096 tables"),
        "{said}"
    );
    assert_eq!(store.snapshot().tables().len(), 4096);
}

#[test]
fn a_long_name_is_refused() {
    let (store, _) = store_with(counters(1));
    let longest = "é".repeat(512);
    store.add_table(&longest, counters(1)).unwrap();
    let said = message(store.add_table(&(longest + "x"), counters(1)));
    assert!(said.ends_with("é...` has 1025"), "{said}");
}

#[test]
fn dense_weights_that_cannot_be_saved_are_refused_and_the_commits_stay() {
    let (store, table) = store_with(counters(1));
    push(&store, &table, &[1], -1.0);
    let scalar = zeros(&[]);
    let many = (0..100_001).map(|number| (number.to_string(), scalar.clone()));
    for (dense, expected) in [
        (
            one("w", arr0(String::new()).into()),
            "`w` could not be saved, since it is text",
        ),
        (one("__metadata__", zeros(&[])), "reserves that name"),
        (one("w", zeros(&[1; 1025])), "it has 1025 axes"),
        (
            one("w", zeros(&[0, usize::MAX / 4])),
            "too large for any file",
        ),
        (
            one(&"w".repeat((8 << 20) + 1), zeros(&[])),
            "names and shapes",
        ),
        (many.collect(), "there are 100001"),
    ] {
        let said = message(store.step_with(dense));
        assert!(
            said.starts_with("invalid dense weights: ") && said.contains(expected),
            "{said}"
        );
    }
    let report = store.step().unwrap();
    assert_eq!((report.step, report.admitted), (1, 1));
    assert!(store.snapshot().dense().is_none());
}

#[cfg(feature = "checkpoint")]
#[test]
fn names_and_shapes_at_the_limits_are_saved_and_restored() {
    use tensorhold::embedding::{EmbeddingStore, StoreFolder};

    let (store, _) = store_with(counters(1));
    let name = "\0".repeat(1024);
    store.add_table(&name, counters(1)).unwrap();
    let dense = Snapshot::from_iter([
        (&*name, zeros(&[1; 1024])),
        ("", zeros(&[0, usize::MAX / 8])),
    ]);
    store.step_with(dense.clone()).unwrap();

    let folder = tempfile::tempdir().unwrap();
    StoreFolder::open(folder.path())
        .unwrap()
        .save(&store.snapshot())
        .unwrap();
    let restored = EmbeddingStore::restore(folder.path()).unwrap();
    assert_eq!(restored.table(&name).unwrap().dim(), 1);
    assert_eq!(restored.snapshot().dense(), Some(&dense));
}
