//! The trie against an ordered map, and the root protocol step by step.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use proptest::prelude::*;

use super::key::Query;
use super::node::{BITS, Node, View, digit};
use super::{Acquired, Counted, Edits, Entry, HasPart, Map, Memo, Name, Trie};

/// A key that chooses its hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct FixedHashKey {
    hash: u64,
    twin: u8,
}

impl Query<FixedHashKey> for FixedHashKey {
    fn key_hash(&self) -> u64 {
        self.hash
    }

    fn matches(&self, key: &FixedHashKey) -> bool {
        self == key
    }
}

/// Keys that collide fully, or part at the top, the middle or the bottom of the hash.
fn key() -> impl Strategy<Value = FixedHashKey> {
    (0..3_u64, 0..3_u64, 0..18_u64, 0..3_u8).prop_map(|(top, middle, bottom, twin)| FixedHashKey {
        hash: top << 62 | middle << 31 | bottom,
        twin,
    })
}

/// Checks that no node below `node` is spare or misplaced, and returns the hashes there.
fn hashes_below<K, V>(node: &Node<K, V>) -> Vec<u64> {
    let branch = match node.view() {
        View::Branch(branch) => branch,
        View::Entries(entries) => return entries.iter().map(Entry::hash).collect(),
    };
    assert!(branch.children.iter().flatten().count() >= 2);
    let mut all = Vec::new();
    for (index, child) in branch.children.iter().enumerate() {
        for hash in child.iter().flat_map(hashes_below) {
            assert_eq!(digit(hash, branch.shift), index);
            assert_eq!((hash ^ branch.prefix) >> branch.shift >> BITS, 0);
            all.push(hash);
        }
    }
    all
}

fn assert_same(trie: &Trie<FixedHashKey, u32>, model: &BTreeMap<FixedHashKey, u32>) {
    let entries: Vec<_> = trie.iter().map(|e| (*e.key(), *e.value())).collect();
    assert!(entries.is_sorted_by_key(|(key, _)| key.hash));
    assert_eq!(entries.len(), model.len());
    assert_eq!(&BTreeMap::from_iter(entries), model);
    assert_eq!(trie.len(), model.len());
    assert_eq!(trie.root.iter().flat_map(hashes_below).count(), model.len());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: if cfg!(miri) { 2 } else { 64 },
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn edits_agree_with_an_ordered_map_and_leave_snapshots_alone(
        steps in prop::collection::vec(
            (prop::collection::vec(key(), 0..24), prop::collection::vec((key(), any::<u32>()), 0..8), 0..4),
            0..24,
        ),
    ) {
        let (map, mut model, mut history) = (Map::new(Trie::new(), ()), BTreeMap::new(), Vec::new());
        for (removed, stored, way) in steps {
            let entries = || stored.iter().map(|&(key, value)| Entry::new(key, value));
            match way {
                0 => map.update(|trie, ()| {
                    trie.apply(&Edits::new(removed.iter().map(|&key| Entry::new(key, 0)), entries()));
                }),
                1 => map.update(|trie, ()| {
                    removed.iter().for_each(|key| drop(trie.remove(key)));
                    entries().for_each(|entry| trie.put(entry));
                }),
                _ => {
                    removed.iter().for_each(|key| drop(map.update_at(key.hash, |trie| trie.remove(key))));
                    entries().for_each(|entry| map.update_at(entry.key_hash(), |trie| trie.put(entry.clone())));
                }
            }
            model.retain(|key, _| !removed.contains(key));
            model.extend(stored.iter().copied());

            for key in removed.iter().chain(model.keys()) {
                prop_assert_eq!(map.get(key).map(|entry| *entry.value()), model.get(key).copied());
                prop_assert_eq!(map.snapshot().get(key).copied(), model.get(key).copied());
            }
            prop_assert_eq!(map.len(), model.len());
            history.push((map.snapshot(), model.clone()));
        }
        for (snapshot, model) in &history {
            assert_same(snapshot, model);
        }
    }
}

#[test]
fn a_replaced_value_is_dropped_at_once_although_a_thread_is_pinned() {
    let (map, value) = (Map::new(Trie::new(), ()), Arc::new(()));
    map.update(|trie, ()| trie.insert(1_u64, value.clone()));
    map.update(|trie, ()| trie.insert(2_u64, Arc::new(())));

    let _parked_reader = crate::sync::pin();
    let held = map.get(&1);
    map.update(|trie, ()| trie.insert(1, Arc::new(())));
    assert_eq!(Arc::strong_count(&value), 2);
    drop(held);
    assert_eq!(Arc::strong_count(&value), 1);

    map.update(|trie, ()| trie.insert(3, value.clone()));
    drop(map);
    assert_eq!(Arc::strong_count(&value), 1);
}

#[test]
fn an_update_that_loses_the_race_runs_again_on_the_winners_state() {
    let map = Map::new(Trie::new(), 0);
    let mut seen = Vec::new();
    map.update(|trie, total| {
        if seen.is_empty() {
            map.update(|trie, total| (trie.insert(1_u64, ()), *total += 10));
        }
        seen.push((trie.len(), *total));
        trie.insert(2, ());
    });
    assert_eq!((seen, map.len()), (vec![(0, 0), (1, 10)], 2));
}

#[test]
fn an_update_that_changes_nothing_installs_nothing() {
    let map = Map::<u64, (), u8>::new(Trie::new(), 0);
    let version = map.version();
    map.update(|trie, _| trie.remove(&1));
    let refused = map.try_update(|trie, _| {
        trie.insert(1, ());
        Err::<(), _>("refused")
    });
    assert_eq!(refused, Err("refused"));
    assert!(map.is_current(&version));
    map.update(|_, total| *total += 1);
    assert!(!map.is_current(&version));
}

#[test]
fn a_writer_that_meets_a_stalled_batch_completes_it_first_and_readers_ignore_it() {
    let map = Arc::new(Map::new(Trie::new(), ()));
    let (rival, runs) = (Arc::downgrade(&map), Arc::new(AtomicUsize::new(0)));
    let counted_runs = runs.clone();
    let met = map.batch(move |trie| {
        if counted_runs.fetch_add(1, Relaxed) == 0 {
            // The owner stalls here, having announced the batch.
            let rival = Weak::upgrade(&rival).unwrap();
            assert!(rival.version().is_announcement());
            assert_eq!(rival.len(), 0);
            rival.update(|trie, ()| {
                assert_eq!(trie.len(), 2);
                trie.insert(1_u64, "rival");
            });
        }
        trie.insert(1, "batch");
        trie.insert(2, "batch");
    });
    assert_eq!((met.len(), runs.load(Relaxed)), (0, 2));
    assert!(!map.version().is_announcement());
    assert_eq!(
        [1, 2].map(|key| *map.get(&key).unwrap().value()),
        ["rival", "batch"]
    );
}

#[test]
fn a_drop_that_panics_takes_no_other_value_with_it() {
    struct Value(bool, #[expect(dead_code)] Arc<()>);

    impl Drop for Value {
        fn drop(&mut self) {
            assert!(!self.0, "this drop panics");
        }
    }

    let alive = Arc::new(());
    let entries = (0..100_u64).map(|key| Entry::new(key, Value(key == 20, alive.clone())));
    let map = Map::new(entries.collect(), ());
    let clear = AssertUnwindSafe(|| map.update(|trie, ()| *trie = Trie::new()));
    assert!(catch_unwind(clear).is_err());
    assert_eq!((map.len(), Arc::strong_count(&alive)), (0, 1));
}

#[test]
fn numbers_come_in_order_and_the_first_is_the_lowest() {
    let numbers = [u64::MAX, 3, 1 << 40, 17, 16];
    let mut trie: Trie<_, _> = numbers.map(|key| Entry::new(key, ())).into_iter().collect();
    for lowest in [3, 16, 17, 1 << 40, u64::MAX] {
        assert!(!trie.is_empty());
        assert_eq!(trie.first().map(Entry::key), Some(&lowest));
        assert!(trie.iter().map(Entry::key).is_sorted());
        trie.remove(&lowest);
    }
    assert!(trie.is_empty() && trie.first().is_none());
}

#[test]
fn an_entry_is_itself_in_every_version_and_is_not_its_equal() {
    let (entry, equal) = (Entry::new(1_u64, ()), Entry::new(1, ()));
    let (edits, mut trie) = (Edits::new([], [entry.clone()]), Trie::new());
    assert!(edits.entries().map(|listed| listed.is(&entry)).eq([true]));
    trie.apply(&edits);
    trie.insert(2, ());
    assert!(trie.entry(&1).unwrap().is(&entry) && !entry.is(&equal));
}

#[test]
fn an_inner_trie_exists_while_it_has_entries_and_is_not_copied_unless_changed() {
    let mut outer = Trie::<u64, Trie<u64, ()>>::new();
    outer.edit(1, |inner| inner.insert(5, ()));
    outer.edit(1, |inner| inner.insert(6, ()));
    let before = outer.clone();
    assert_eq!(
        [1, 2].map(|key| outer.edit(key, |inner| inner.len())),
        [2, 0]
    );
    assert!(outer.is(&before));
    outer.edit(1, |inner| *inner = Trie::new());
    assert!(outer.is_empty() && !outer.is(&before));
}

#[test]
fn a_splice_runs_its_change_again_only_if_its_own_key_changed() {
    for (rival, expected) in [(1, &[None, Some("rival")][..]), (2, &[None])] {
        let (map, mut seen) = (Map::new(Trie::new(), ()), Vec::new());
        map.update_at(1, |trie| {
            if seen.is_empty() {
                map.update_at(rival, |trie| trie.insert(rival, "rival"));
            }
            seen.push(trie.get(&1).copied());
            trie.insert(1_u64, "ours");
        });
        assert_eq!((&seen[..], map.len()), (expected, rival as usize));
    }
}

#[test]
fn splices_leave_every_value_one_owner_whether_or_not_a_snapshot_shares_the_path() {
    let (map, value) = (Map::new(Trie::new(), ()), Arc::new(()));
    let fill =
        || (0..300_u64).for_each(|key| map.update_at(key, |trie| trie.insert(key, value.clone())));
    fill();
    fill();
    assert_eq!(Arc::strong_count(&value), 301);
    let snapshot = map.snapshot();
    fill();
    assert_eq!(Arc::strong_count(&value), 601);
    (0..300).for_each(|key| drop(map.update_at(key, |trie| trie.remove(&key))));
    assert_eq!(
        (Arc::strong_count(&value), snapshot.iter().count()),
        (301, 300)
    );
    drop(snapshot);
    assert_eq!((Arc::strong_count(&value), map.len()), (1, 0));
}

#[test]
#[should_panic = "a key with another hash"]
fn a_splice_refuses_a_key_that_belongs_elsewhere() {
    Map::new(Trie::new(), ()).update_at(1, |trie| trie.insert(2_u64, ()));
}

#[test]
fn a_memo_answers_for_the_text_and_the_version_that_it_is_asked_about() {
    // Some names are too long to be kept in place.
    let names = Vec::from_iter((0..100).map(|n| format!("{n:0n$}", n = n + 1)));
    let mut memo = Memo::new();
    for version in [0, 1000] {
        let entries = names
            .iter()
            .zip(version..)
            .map(|(name, value)| Entry::new(Name::from(&**name), value));
        memo.set_trie(entries.collect());
        let (mut buffer, mut scattered) = (String::with_capacity(200), Vec::new());
        for (name, value) in
            names
                .iter()
                .zip(version..)
                .cycle()
                .take(if cfg!(miri) { 300 } else { 3000 })
        {
            name.clone_into(&mut buffer);
            scattered.push(name.clone());
            for asked in [name, &buffer, &scattered[scattered.len() - 1]] {
                assert_eq!(memo.get(asked), Some(&value));
            }
            assert_eq!(memo.get(&buffer[..0]), None);
        }
    }
    memo.set_trie(Trie::new());
    assert_eq!(memo.get(&names[0]), None);
}

/// A value whose part is the whole of it.
struct Whole(Counted<u8>);

#[allow(unsafe_code)]
// SAFETY: the handle is the value's one field.
unsafe impl HasPart for Whole {
    type Part = u8;

    unsafe fn part<'a>(value: *const Self) -> Option<&'a Counted<u8>> {
        // SAFETY: the caller keeps the bytes allocated.
        Some(unsafe { &(*value).0 })
    }
}

#[test]
fn a_part_is_found_by_a_short_name_alone_and_has_a_reference_of_its_own() {
    let (short, long) = ("s".repeat(56), "l".repeat(57));
    let entries =
        [&short, &long].map(|name| Entry::new(Name::from(&**name), Whole(Counted::new(7))));
    let map = Map::new(entries.into_iter().collect(), ());
    assert!(matches!(map.get_part(&long), Some(Acquired::Whole(_))));
    assert!(map.get_part("absent").is_none());

    let Some(Acquired::Part(part)) = map.get_part(&short) else {
        panic!("a short name has a part")
    };
    assert_eq!(part.clone().try_unwrap().ok(), None);
    drop(map);
    assert_eq!(part.try_unwrap().ok(), Some(7));
}

#[test]
fn an_entry_finds_its_own_key_among_those_with_its_hash() {
    let entry = |twin| Entry::new(FixedHashKey { hash: 7, twin }, twin);
    let trie: Trie<_, _> = [entry(0), entry(1)].into_iter().collect();
    let found = [0, 1, 2].map(|twin| trie.get(&entry(twin)).copied());
    assert_eq!(found, [Some(0), Some(1), None]);
}

#[test]
fn a_handle_is_unique_while_it_has_no_clone() {
    let handle = Counted::new(7);
    let clone = handle.clone();
    assert!(!handle.is_unique());
    drop(clone);
    assert!(handle.is_unique());
}
