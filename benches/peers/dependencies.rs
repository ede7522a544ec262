//! Each thread adds a network's operations, asks about each, and removes each. The networks share
//! their weights. An operation is one group through all three steps.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use dashmap::DashMap;
use papaya::{Compute, Operation};
use tensorhold::{DependencyMap, Group, Tensor, TensorId};
use tensorhold_benches::race::Race;
use tensorhold_benches::report::Report;
use tensorhold_benches::workloads::{Hasher, graph, papaya, tensor};

const OPERATIONS: usize = 1000;

/// The job. A peer has no access to a group's id, so it is given a number that stands for it.
pub trait Tracker: Sync {
    fn add(&self, group: &Group, number: usize, element: usize);
    fn dependants(&self, group: &Group, number: usize) -> Vec<usize>;
    /// The elements, and the tensors that are now free.
    fn remove(&self, group: &Group, number: usize) -> (Vec<usize>, Vec<TensorId>);
}

impl Tracker for DependencyMap<usize> {
    fn add(&self, group: &Group, _: usize, element: usize) {
        self.add(group, element);
    }

    fn dependants(&self, group: &Group, _: usize) -> Vec<usize> {
        self.dependants_of_group(group)
    }

    fn remove(&self, group: &Group, _: usize) -> (Vec<usize>, Vec<TensorId>) {
        let removed = self.remove_group(group);
        (removed.elements, removed.freed)
    }
}

/// A group's number, and an element.
type Pair = (usize, usize);

/// Adds to `found` the elements that group `number` has in `pairs`.
fn collect<'a>(found: &mut Vec<usize>, pairs: impl IntoIterator<Item = &'a Pair>, number: usize) {
    for &(group, element) in pairs {
        if group == number && !found.contains(&element) {
            found.push(element);
        }
    }
}

/// Papaya's values never change, so each write copies a tensor's list. On lists as short as these,
/// that beats any set.
impl Tracker for papaya::HashMap<TensorId, Vec<Pair>, Hasher> {
    fn add(&self, group: &Group, number: usize, element: usize) {
        let (pinned, pair) = (self.pin(), (number, element));
        for &member in group.members() {
            pinned.compute(member, |old| {
                match old.map_or(&[][..], |(_, pairs)| pairs) {
                    pairs if pairs.contains(&pair) => Operation::Abort(()),
                    pairs => Operation::Insert([pairs, &[pair]].concat()),
                }
            });
        }
    }

    fn dependants(&self, group: &Group, number: usize) -> Vec<usize> {
        let (pinned, mut found) = (self.pin(), Vec::new());
        for member in group.members() {
            collect(&mut found, pinned.get(member).into_iter().flatten(), number);
        }
        found
    }

    fn remove(&self, group: &Group, number: usize) -> (Vec<usize>, Vec<TensorId>) {
        let (pinned, mut found, mut freed) = (self.pin(), Vec::new(), Vec::new());
        for &member in group.members() {
            let outcome = pinned.compute(member, |old| {
                let Some((_, pairs)) = old else {
                    return Operation::Abort(());
                };
                let rest = Vec::from_iter(pairs.iter().copied().filter(|pair| pair.0 != number));
                if rest.is_empty() {
                    Operation::Remove
                } else {
                    Operation::Insert(rest)
                }
            });
            freed.extend(matches!(outcome, Compute::Removed(..)).then_some(member));
            if let Compute::Removed(_, pairs)
            | Compute::Updated {
                old: (_, pairs), ..
            } = outcome
            {
                collect(&mut found, pairs, number);
            }
        }
        (found, freed)
    }
}

impl Tracker for DashMap<TensorId, Vec<Pair>, Hasher> {
    fn add(&self, group: &Group, number: usize, element: usize) {
        for &member in group.members() {
            let mut pairs = self.entry(member).or_default();
            if !pairs.contains(&(number, element)) {
                pairs.push((number, element));
            }
        }
    }

    fn dependants(&self, group: &Group, number: usize) -> Vec<usize> {
        let mut found = Vec::new();
        for pairs in group.members().iter().filter_map(|member| self.get(member)) {
            collect(&mut found, &*pairs, number);
        }
        found
    }

    fn remove(&self, group: &Group, number: usize) -> (Vec<usize>, Vec<TensorId>) {
        let mut found = Vec::new();
        let mut empty = |_: &TensorId, pairs: &mut Vec<Pair>| {
            collect(&mut found, &*pairs, number);
            pairs.retain(|pair| pair.0 != number);
            pairs.is_empty()
        };
        let members = group.members().iter();
        let freed = members
            .filter_map(|member| Some(self.remove_if_mut(member, &mut empty)?.0))
            .collect();
        (found, freed)
    }
}

type Locked = Mutex<HashMap<TensorId, HashSet<Pair, Hasher>, Hasher>>;

impl Tracker for Locked {
    fn add(&self, group: &Group, number: usize, element: usize) {
        let mut map = self.lock().unwrap();
        for &member in group.members() {
            map.entry(member).or_default().insert((number, element));
        }
    }

    fn dependants(&self, group: &Group, number: usize) -> Vec<usize> {
        let (map, mut found) = (self.lock().unwrap(), Vec::new());
        for member in group.members() {
            collect(&mut found, map.get(member).into_iter().flatten(), number);
        }
        found
    }

    fn remove(&self, group: &Group, number: usize) -> (Vec<usize>, Vec<TensorId>) {
        let (mut map, mut found, mut freed) = (self.lock().unwrap(), Vec::new(), Vec::new());
        for &member in group.members() {
            let Entry::Occupied(mut pairs) = map.entry(member) else {
                continue;
            };
            collect(&mut found, pairs.get(), number);
            pairs.get_mut().retain(|pair| pair.0 != number);
            if pairs.get().is_empty() {
                freed.push(pairs.remove_entry().0);
            }
        }
        (found, freed)
    }
}

fn weights() -> Vec<Tensor> {
    (0..OPERATIONS / 2).map(|_| tensor()).collect()
}

pub fn sample(race: Race, tracker: &impl Tracker) -> f64 {
    // Ids are never reused in real work, and a key that keeps coming back would leave papaya a long
    // run of tombstones. So a step seldom meets the tensors of an earlier one.
    let weights = Vec::from_iter((0..16).map(|_| weights()));
    race.run(|thread| {
        let (graphs, mut steps) = (
            Vec::from_iter(weights.iter().map(|weights| graph(OPERATIONS, weights))),
            0..,
        );
        move || {
            let groups = &graphs[steps.next().unwrap() % graphs.len()];
            let numbered = || groups.iter().zip(thread * OPERATIONS..);
            numbered().for_each(|(group, n)| tracker.add(group, n, n));
            numbered().for_each(|(group, n)| assert_eq!(tracker.dependants(group, n), [n]));
            let mut freed = 0;
            for (group, n) in numbered() {
                let removed = tracker.remove(group, n);
                assert_eq!(removed.0, [n]);
                freed += removed.1.len();
            }
            assert!(freed >= OPERATIONS, "every result has had its last reader");
            OPERATIONS
        }
    })
}

pub fn run(report: &Report) {
    let (ours, locked) = (DependencyMap::new(), Locked::default());
    let (papaya, dashmap) = (papaya(1 << 14, []), DashMap::default());
    report.compare(
        "Dependencies: add, query and remove",
        &[
            ("ours", &|race| sample(race, &ours)),
            ("papaya", &|race| sample(race, &papaya)),
            ("dashmap", &|race| sample(race, &dashmap)),
            ("`Mutex<HashMap>` of sets", &|race| sample(race, &locked)),
        ],
    );
}
