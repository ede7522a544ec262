//! Tensors that share a bucket, and buckets that outgrow their lists.

use tensorhold::{DependencyMap, Group, TensorId};

use crate::common::scalar;
use crate::support::groups_on;

/// More than a bucket's list holds.
const MANY: usize = 40;

#[test]
fn a_tensor_keeps_its_triples_as_its_bucket_spills_and_empties() {
    let (tensor, map) = (scalar(0), DependencyMap::new());
    let groups = groups_on(&tensor, MANY);
    for _ in 0..2 {
        for (element, group) in groups.iter().enumerate() {
            assert!(map.add(group, element) && !map.add(group, element));
            assert_eq!(
                map.dependants_of_members(group),
                Vec::from_iter(0..=element)
            );
        }
        for (element, group) in groups.iter().enumerate() {
            let removed = map.remove_group(group);
            assert_eq!(removed.elements, [element]);
            assert!(!map.contains_group(group));
            assert_eq!(map.contains_members(group), element + 1 < MANY);
            assert_eq!(removed.freed.is_empty(), element + 1 < MANY);
        }
        assert!(map.is_empty());
    }
}

#[test]
#[cfg_attr(miri, ignore = "it needs more tensors than there are buckets")]
fn tensors_that_share_a_bucket_are_freed_separately() {
    let ids: Vec<TensorId> = (0..20_000).map(|_| scalar(0).id()).collect();
    let groups = Vec::from_iter(ids.iter().map(|&id| Group::from_ids([id])));
    let map = DependencyMap::new();
    for (element, group) in groups.iter().enumerate() {
        map.add(group, element);
        // Some buckets spill.
        for extra in (element % 97 == 0).then_some(0..MANY).into_iter().flatten() {
            map.add(group, ids.len() + extra);
        }
    }
    for (element, group) in groups.iter().enumerate() {
        let removed = map.remove_members(group);
        assert_eq!(removed.elements[0], element);
        assert_eq!(
            removed.elements.len(),
            if element % 97 == 0 { 1 + MANY } else { 1 }
        );
        assert_eq!(removed.freed, [ids[element]]);
    }
    assert!(map.is_empty());
}
