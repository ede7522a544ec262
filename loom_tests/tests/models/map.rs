//! A write to the map against a get, in each shape that the trie can have.

use tensorhold::{ConcurrentHolder, Holder};
use tensorhold_loom_tests::{Model, colliding_name, neighbouring_names};

use crate::{holder_with, scalar, set_w, value};

fn get(holder: &ConcurrentHolder, name: &str) -> Option<i32> {
    holder.try_get(name).unwrap().as_ref().map(value)
}

fn set_against_get(others: Vec<String>) {
    Model::unbounded(2).check([1, 2], move |threads| {
        let holder = holder_with(&others);
        let (_, seen) = threads.race(&holder, set_w, |holder| holder.get("w").unwrap());
        assert_eq!(get(&holder, "w"), Some(2));
        assert!(others.iter().all(|name| get(&holder, name) == Some(1)));
        value(&seen)
    });
}

#[test]
fn set_against_get_of_the_only_name() {
    set_against_get(Vec::new());
}

#[test]
fn set_against_get_below_branches() {
    set_against_get(neighbouring_names::<2>("w").into());
}

#[test]
fn set_against_get_in_a_bucket() {
    set_against_get(vec![colliding_name("w")]);
}

/// The reader's leaf lives on while the nodes above it are replaced. The length shows that the
/// removal came both before and after.
fn removal_against_get_of(other: String) {
    Model::bounded(2, 3).check([(Some(1), 1), (Some(1), 2)], move |threads| {
        let (holder, other) = (holder_with(std::slice::from_ref(&other)), other.clone());
        let remove = |holder: &ConcurrentHolder| holder.remove("w").unwrap();
        let read = move |holder: &ConcurrentHolder| (get(holder, &other), holder.len());
        let (removed, seen) = threads.race(&holder, remove, read);
        assert_eq!(removed.as_ref().map(value), Some(1));
        seen
    });
}

#[test]
fn removal_of_a_branch_against_get_of_the_name_that_stays() {
    let [neighbour] = neighbouring_names("w");
    removal_against_get_of(neighbour);
}

#[test]
fn removal_of_a_bucket_against_get_of_the_name_that_stays() {
    removal_against_get_of(colliding_name("w"));
}

#[test]
fn update_against_get() {
    Model::bounded(2, 3).check([Some(1), Some(2)], |threads| {
        let (updated, seen) = threads.race(
            &holder_with(&[]),
            |holder| holder.update("w", |old| Ok(scalar(value(old) + 1))),
            |holder| get(holder, "w"),
        );
        assert_eq!(value(&updated.unwrap()), 2);
        seen
    });
}
