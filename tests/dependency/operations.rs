//! Each operation, on one thread.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use tensorhold::{DependencyMap, Group, TensorId};

use crate::support::ids;

/// Three tensors. `left` has "x" and "y" on the first two, `right` has "z" and "y" on the last two.
fn overlapping() -> (DependencyMap<&'static str>, [Group; 2], [TensorId; 3]) {
    let [a, b, c] = ids();
    let (left, right) = (Group::from_ids([a, b]), Group::from_ids([b, c]));
    let map = DependencyMap::new();
    for (group, element) in [(&left, "x"), (&right, "z"), (&left, "y"), (&right, "y")] {
        assert!(map.add(group, element));
    }
    (map, [left, right], [a, b, c])
}

#[test]
fn add_puts_a_triple_on_each_member_and_a_repeat_changes_nothing() {
    let (map, group) = (DependencyMap::new(), Group::from_ids(ids::<3>()));
    assert!(map.add(&group, String::from("x")));
    assert!(!map.add(&group, String::from("x")));
    for &member in group.members() {
        assert_eq!(map.dependants_of_members(&Group::from_ids([member])), ["x"]);
    }
    assert_eq!(map.remove_group(&group).elements, ["x"]);
    assert!(map.is_empty());
}

#[test]
fn add_restores_the_triples_that_are_missing() {
    let (map, [left, _], [a, ..]) = overlapping();
    map.remove_members(&Group::from_ids([a]));
    assert!(map.add(&left, "x"));
    assert_eq!(map.dependants_of_group(&left), ["x", "y"]);
    assert_eq!(map.dependants_of_members(&Group::from_ids([a])), ["x"]);
}

#[test]
fn dependants_of_a_group_are_its_own_and_those_of_members_are_anyones() {
    let (map, [left, right], [.., c]) = overlapping();
    assert_eq!(map.dependants_of_group(&left), ["x", "y"]);
    assert_eq!(map.dependants_of_group(&right), ["z", "y"]);
    assert_eq!(map.dependants_of_members(&left), ["x", "z", "y"]);
    assert_eq!(map.dependants_of_members(&Group::from_ids([c])), ["z", "y"]);
}

#[test]
fn contains_asks_whether_some_member_has_a_triple() {
    let (map, [left, _], [a, ..]) = overlapping();
    let [unused] = ids();
    let stranger = Group::from_ids([a, unused]);
    assert!(map.contains_members(&stranger) && !map.contains_group(&stranger));
    map.remove_members(&stranger);
    assert!(!map.contains_members(&stranger));
    assert!(map.contains_group(&left));
}

#[test]
fn remove_group_leaves_other_groups_their_triples() {
    let (map, [left, right], [a, b, c]) = overlapping();
    let removed = map.remove_group(&left);
    assert_eq!((removed.elements, removed.freed), (vec!["x", "y"], vec![a]));
    assert_eq!(map.dependants_of_members(&left), ["z", "y"]);
    assert!(map.remove_group(&left).freed.is_empty());
    assert_eq!(map.remove_group(&right).freed, [b, c]);
}

#[test]
fn a_predicate_removes_exactly_what_is_reported() {
    let (map, [left, right], [a, ..]) = overlapping();
    assert!(map.remove_group_if(&left, |_| false).elements.is_empty());
    let removed = map.remove_group_if(&left, |&element| element == "y");
    assert_eq!((removed.elements, removed.freed), (vec!["y"], vec![]));
    assert_eq!(map.dependants_of_group(&left), ["x"]);
    assert_eq!(map.dependants_of_group(&right), ["z", "y"]);
    assert_eq!(map.remove_group_if(&left, |_| true).freed, [a]);
}

#[test]
fn a_predicate_is_asked_once_about_each_of_the_groups_own_elements() {
    let (map, [left, _], _) = overlapping();
    let mut asked = Vec::new();
    map.remove_group_if(&left, |&element| {
        asked.push(element);
        true
    });
    assert_eq!(asked, ["x", "y"]);
}

#[test]
fn remove_members_takes_other_groups_triples_on_those_tensors_only() {
    let (map, [left, right], [a, b, c]) = overlapping();
    let removed = map.remove_members(&left);
    assert_eq!(removed.elements, ["x", "z", "y"]);
    assert_eq!(removed.freed, [a, b]);
    let rest = map.remove_group(&right);
    assert_eq!((rest.elements, rest.freed), (vec!["z", "y"], vec![c]));
}

#[test]
fn an_unknown_group_gives_empty_answers_and_leaves_no_trace() {
    let (map, group) = (DependencyMap::<u8>::new(), Group::from_ids(ids::<2>()));
    assert!(map.dependants_of_group(&group).is_empty());
    assert!(map.dependants_of_members(&group).is_empty());
    assert!(!map.contains_group(&group) && !map.contains_members(&group));
    for removed in [
        map.remove_group(&group),
        map.remove_group_if(&group, |_| true),
        map.remove_members(&group),
    ] {
        assert!(removed.elements.is_empty() && removed.freed.is_empty());
    }
    assert!(map.is_empty());
}

#[test]
fn the_map_is_empty_exactly_when_no_triple_is_left() {
    let map = DependencyMap::default();
    for id in ids::<500>() {
        let group = Group::from_ids([id]);
        map.add(&group, 1);
        assert!(!map.is_empty());
        map.remove_group_if(&group, |_| true);
        assert!(map.is_empty());
    }
}

#[test]
fn clear_removes_everything_and_the_map_works_on() {
    let (map, group) = (DependencyMap::new(), Group::from_ids(ids::<500>()));
    map.add(&group, 1);
    map.clear();
    assert!(map.is_empty() && !map.contains_members(&group));
    assert!(map.add(&group, 1));
    assert_eq!(map.remove_group(&group).freed, group.members());
}

#[test]
fn elements_come_in_the_order_they_were_added() {
    let (map, group) = (DependencyMap::new(), Group::from_ids(ids::<2>()));
    let elements: Vec<_> = (0..200).map(|n| n * 77 % 200).collect();
    for &element in &elements {
        map.add(&group, element);
    }
    assert_eq!(map.dependants_of_group(&group), elements);
    assert_eq!(map.dependants_of_members(&group), elements);
    let (odd, even): (Vec<usize>, Vec<usize>) = elements.iter().partition(|&n| n % 2 == 1);
    assert_eq!(map.remove_group_if(&group, |n| n % 2 == 1).elements, odd);
    assert_eq!(map.remove_group(&group).elements, even);
}

#[test]
fn elements_whose_hashes_collide_stay_apart() {
    #[derive(Clone, Debug, PartialEq, Eq)]
    struct Colliding(u8);

    impl Hash for Colliding {
        fn hash<H: Hasher>(&self, _: &mut H) {}
    }

    let (map, group) = (DependencyMap::new(), Group::from_ids(ids::<2>()));
    let recorded = [3, 1, 3, 4, 2, 1].map(|n| map.add(&group, Colliding(n)));
    assert_eq!(recorded, [true, true, false, true, true, false]);
    assert_eq!(map.dependants_of_group(&group), [3, 1, 4, 2].map(Colliding));

    let most = map.remove_group_if(&group, |element| element.0 != 4);
    assert_eq!(most.elements, [3, 1, 2].map(Colliding));
    assert!(most.freed.is_empty());
    assert!(
        map.remove_group_if(&group, |e| e.0 == 3)
            .elements
            .is_empty()
    );
    assert_eq!(map.remove_group_if(&group, |_| true).freed, group.members());
}

#[test]
fn a_map_that_is_dropped_drops_its_elements() {
    // The second is too many for a list.
    for count in [3, 100] {
        let (map, census) = (DependencyMap::new(), Arc::new(()));
        let group = Group::from_ids(ids::<1>());
        (0..count).for_each(|number| assert!(map.add(&group, (number, census.clone()))));
        drop(map);
        assert_eq!(Arc::strong_count(&census), 1);
    }
}
