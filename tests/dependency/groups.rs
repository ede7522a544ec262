//! What makes a group, and the calls as users write them.

use tensorhold::{BufferPool, DependencyMap, Group, Removed, TensorId};

use crate::common::scalar;
use crate::support::ids;

#[test]
#[allow(unused_variables)] // The predicate is as a user first writes it.
fn the_everyday_calls_need_no_annotations() {
    let (a, b, element) = (scalar(1), scalar(2), "add");
    let (map, group) = (DependencyMap::new(), Group::new([&a, &b]));
    map.add(&group, element);
    assert_eq!(map.dependants_of_group(&group), ["add"]);
    assert_eq!(map.dependants_of_members(&group), ["add"]);
    assert!(map.contains_group(&group) && map.contains_members(&group));
    let removed = map.remove_group_if(&group, |element| true);
    let (elements, freed): (Vec<&str>, Vec<TensorId>) = (removed.elements, removed.freed);
    assert_eq!((elements, freed), (vec!["add"], vec![a.id(), b.id()]));
    assert_eq!(map.remove_group(&group), map.remove_members(&group));
    map.clear();
    assert!(map.is_empty());
}

const _: () = {
    const fn shared<T: Send + Sync>() {}
    shared::<(DependencyMap<String>, Group, Removed<String>)>();
};

#[test]
fn members_are_sorted_and_repeats_count_once() {
    let tensors = [scalar(1), scalar(1)];
    let [a, b] = &tensors;
    let group = Group::new([b, a, b, &a.clone()]);
    assert_eq!(group.members(), [a.id(), b.id()]);
    assert_eq!(Group::new(&tensors).members(), group.members());

    let map = DependencyMap::new();
    map.add(&group, 1);
    assert_eq!(map.remove_group(&group).freed, [a.id(), b.id()]);
}

#[test]
fn a_memberless_group_records_nothing_and_says_so() {
    let (map, group) = (DependencyMap::new(), Group::new([]));
    assert!(!map.add(&group, 1));
    assert!(map.is_empty() && !map.contains_members(&group));
    let removed = map.remove_members(&group);
    assert!(removed.elements.is_empty() && removed.freed.is_empty());
}

#[test]
fn groups_with_the_same_members_are_distinct_and_a_clone_is_not() {
    let [a, b] = ids();
    let [first, twin] = [(); 2].map(|()| Group::from_ids([a, b]));
    let map = DependencyMap::new();
    map.add(&first, 1);
    for other in [twin, Group::from_ids([a])] {
        assert_ne!(first, other);
        assert!(!map.contains_group(&other));
        assert!(map.remove_group(&other).elements.is_empty());
    }
    assert_eq!(map.remove_group(&first.clone()).freed, [a, b]);
}

#[test]
fn membership_is_fixed_when_the_group_is_made() {
    let mut list = vec![scalar(1), scalar(2)];
    let (map, group) = (DependencyMap::new(), Group::new(&list));
    let original = [list[0].id(), list[1].id()];
    map.add(&group, 1);
    list[0] = scalar(3);
    assert_eq!(map.remove_group(&group).freed, original);
    assert!(map.is_empty());
}

#[test]
fn neither_a_group_nor_the_map_holds_a_tensor() {
    let tensor = scalar(1);
    let (map, group) = (DependencyMap::new(), Group::new([&tensor]));
    map.add(&group, 1);
    assert!(BufferPool::default().give(tensor));
    assert!(map.contains_group(&group));
}

#[test]
fn a_map_describes_how_many_tensors_it_tracks() {
    let map = DependencyMap::new();
    map.add(&Group::new([&scalar(1), &scalar(2)]), "add");
    assert_eq!(format!("{map:?}"), "DependencyMap { tensors: 2 }");
}

#[test]
fn two_groups_may_add_equal_elements_to_one_tensor() {
    let (map, members) = (DependencyMap::new(), ids::<1>());
    let [first, second] = [(); 2].map(|()| Group::from_ids(members));
    assert!(map.add(&first, "same") && map.add(&second, "same"));
    assert!(map.remove_group(&first).freed.is_empty());
    assert_eq!(map.remove_group(&second).freed, members);
}
