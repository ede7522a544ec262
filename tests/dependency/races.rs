//! Threads that add and remove at once.

use std::sync::Barrier;

use tensorhold::{DependencyMap, Group, Removed, TensorId};

use crate::common::{in_parallel, scalar};
use crate::support::{groups_on, ids};

/// All the elements and all the freed tensors in `removals`, each sorted and with any repeats.
fn reported(removals: impl IntoIterator<Item = Removed<usize>>) -> (Vec<usize>, Vec<TensorId>) {
    let (mut elements, mut freed) = (Vec::new(), Vec::new());
    for removed in removals {
        elements.extend(removed.elements);
        freed.extend(removed.freed);
    }
    elements.sort_unstable();
    freed.sort_unstable();
    (elements, freed)
}

#[test]
fn two_groups_that_finish_at_the_same_moment_free_their_shared_tensor_once() {
    let (map, tensors) = (DependencyMap::new(), ids::<1000>());
    let pairs = tensors.map(|tensor| [(); 2].map(|()| Group::from_ids([tensor])));
    for group in pairs.as_flattened() {
        map.add(group, 0);
    }
    let together = Barrier::new(2);
    let removals = in_parallel(2, |side| {
        let finish = |pair: &[Group; 2]| {
            together.wait();
            map.remove_group(&pair[side])
        };
        pairs.iter().map(finish).collect::<Vec<_>>()
    });
    assert_eq!(reported(removals.concat()).1, tensors);
    assert!(map.is_empty());
}

#[test]
fn removers_of_every_kind_report_each_triple_and_each_tensor_once() {
    let (map, tensors) = (DependencyMap::new(), ids::<1000>());
    let groups = tensors.map(|tensor| Group::from_ids([tensor]));
    for element in 0..4000 {
        map.add(&groups[element / 4], element);
    }
    let removals = in_parallel(4, |thread| {
        let remove = |group| match thread {
            0 => map.remove_group(group),
            1 => map.remove_members(group),
            _ => map.remove_group_if(group, |element| element % 2 == thread % 2),
        };
        groups.iter().map(remove).collect::<Vec<_>>()
    });
    let (elements, freed) = reported(removals.concat());
    assert!(elements.into_iter().eq(0..4000));
    assert_eq!(freed, tensors);
}

#[test]
fn one_of_several_threads_records_each_triple() {
    let (map, group) = (DependencyMap::new(), Group::from_ids(ids::<1>()));
    let recorded = in_parallel(4, |_| (0..500).filter(|&n| map.add(&group, n)).count());
    assert_eq!(recorded.iter().sum::<usize>(), 500);
    assert!(map.dependants_of_group(&group).into_iter().eq(0..500));
}

#[test]
fn a_tensor_with_a_lasting_consumer_is_never_freed_by_passing_ones() {
    let (map, tensor) = (DependencyMap::new(), scalar(0));
    let lasting = Group::new([&tensor]);
    map.add(&lasting, usize::MAX);
    in_parallel(8, |thread| {
        for group in groups_on(&tensor, 300) {
            assert!(map.add(&group, thread));
            assert!(map.contains_group(&lasting) && !map.is_empty());
            assert_eq!(reported([map.remove_group(&group)]), (vec![thread], vec![]));
        }
    });
    assert_eq!(map.remove_group(&lasting).freed, [tensor.id()]);
}
