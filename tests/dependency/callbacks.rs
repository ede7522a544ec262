//! Predicates and elements that panic or call back in.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tensorhold::{DependencyMap, Group};

use crate::support::{Call, Hook, Watched, ids, numbers};

const CALLS: [Call; 4] = [Call::Hash, Call::Eq, Call::Clone, Call::Drop];

/// A hook that runs `act` at the next `call` after its flag has been set.
fn once_armed(call: Call, act: impl Fn() + Send + Sync + 'static) -> (Hook, Arc<AtomicBool>) {
    let armed = Arc::new(AtomicBool::new(false));
    let flag = armed.clone();
    let hook = move |seen| {
        if seen == call && flag.swap(false, SeqCst) {
            act();
        }
    };
    (Arc::new(hook), armed)
}

#[test]
fn a_panicking_predicate_removes_nothing() {
    let (map, group) = (DependencyMap::new(), Group::from_ids(ids::<3>()));
    map.add(&group, 1);
    map.add(&group, 2);
    let remove = || map.remove_group_if(&group, |&n| n == 1 || panic!("refused"));
    assert!(catch_unwind(AssertUnwindSafe(remove)).is_err());
    for &member in group.members() {
        let alone = Group::from_ids([member]);
        assert_eq!(map.dependants_of_members(&alone), [1, 2]);
    }
}

#[test]
fn what_a_predicate_removes_itself_is_not_reported_again() {
    let (map, group) = (DependencyMap::new(), Group::from_ids(ids::<2>()));
    map.add(&group, 1);
    let mut freed_inside = Vec::new();
    let outer = map.remove_group_if(&group, |_| {
        freed_inside.extend(map.remove_group(&group).freed);
        true
    });
    assert_eq!(freed_inside, group.members());
    assert!(outer.elements.is_empty() && outer.freed.is_empty());
}

#[test]
fn an_element_added_by_a_predicate_is_judged_too_and_keeps_its_tensors() {
    let (map, group) = (DependencyMap::new(), Group::from_ids(ids::<2>()));
    map.add(&group, 1);
    let removed = map.remove_group_if(&group, |&n| {
        map.add(&group, (n + 1).min(3));
        n < 3
    });
    assert_eq!((removed.elements, removed.freed), (vec![1, 2], vec![]));
    assert_eq!(map.dependants_of_group(&group), [3]);
}

#[test]
fn the_map_survives_a_panic_in_any_method_of_an_element() {
    for call in CALLS {
        let (hook, armed) = once_armed(call, || panic!("refused"));
        let (map, group) = (DependencyMap::new(), Group::from_ids(ids::<2>()));
        map.add(&group, Watched(1, hook.clone()));
        armed.store(true, SeqCst);
        let repeat_and_read = || {
            map.add(&group, Watched(1, hook.clone()));
            map.dependants_of_group(&group);
        };
        assert!(catch_unwind(AssertUnwindSafe(repeat_and_read)).is_err());

        let removed = map.remove_group(&group);
        assert_eq!(numbers(&removed.elements), [1], "{call:?}");
        assert_eq!(removed.freed, group.members(), "{call:?}");
        drop(removed);
        assert_eq!(Arc::strong_count(&hook), 1, "{call:?} leaked an element");
    }
}

#[test]
fn any_method_of_an_element_may_write_to_the_map() {
    for call in CALLS {
        let (map, members) = (Arc::new(DependencyMap::new()), ids::<2>());
        let [group, rival] = [(); 2].map(|()| Group::from_ids(members));
        let inner = Arc::downgrade(&map);
        let (hook, armed) = once_armed(call, move || {
            let map = inner.upgrade().unwrap();
            map.add(&rival, Watched(2, Arc::new(|_| ())));
        });
        map.add(&group, Watched(1, hook.clone()));
        armed.store(true, SeqCst);
        assert!(!map.add(&group, Watched(1, hook)));
        assert_eq!(numbers(&map.remove_group(&group).elements), [1]);

        let rest = map.remove_members(&group);
        assert_eq!(numbers(&rest.elements), [2], "{call:?}");
        assert_eq!(rest.freed, members, "{call:?}");
    }
}

#[test]
fn an_element_is_dropped_with_its_last_triple() {
    let ([a, b], element) = (ids(), Arc::new(1));
    let map = DependencyMap::new();
    map.add(&Group::from_ids([a, b]), element.clone());
    map.remove_members(&Group::from_ids([a]));
    assert_eq!(Arc::strong_count(&element), 2);
    map.remove_members(&Group::from_ids([b]));
    assert_eq!(Arc::strong_count(&element), 1);
}
