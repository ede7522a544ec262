//! Writes to names that exist. Every side is given a `&str` and a tensor.

use std::collections::HashMap;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tensorhold::{Holder, Tensor};
use tensorhold_benches::race::Race;
use tensorhold_benches::report::Report;
use tensorhold_benches::workloads::{Hasher, holder, model, papaya};

type Model = [(String, Tensor)];

/// Times `set` on random names, `batch` to a step.
pub fn sets(race: Race, model: &Model, batch: usize, set: impl Fn(&str, Tensor) + Sync) -> f64 {
    race.run(|_| {
        let (mut random, set) = (fastrand::Rng::new(), &set);
        move || {
            for _ in 0..batch {
                let (name, tensor) = &model[random.usize(..model.len())];
                set(name, tensor.clone());
            }
            batch
        }
    })
}

pub fn run(report: &Report) {
    set_all(report);
    for (label, names) in [("1,000", 1000), ("100,000", 100_000)] {
        let work = format!("One `set` among {label}");
        if !report.wants(&work) {
            continue;
        }
        let model = &model(names);
        let (ours, papaya) = (holder(model), papaya(2 * model.len(), model.clone()));
        let shared = model
            .iter()
            .map(|(name, tensor)| (Arc::<str>::from(&**name), tensor.clone()));
        let swapped = ArcSwap::from_pointee(HashMap::<_, _, Hasher>::from_iter(shared));
        let swap = |name: &str, tensor: Tensor| {
            swapped.rcu(|map| {
                let mut map = HashMap::clone(map);
                *map.get_mut(name).unwrap() = tensor.clone();
                map
            });
        };
        report.compare(
            &work,
            &[
                ("ours", &|race| {
                    sets(race, model, 100, |name, w| drop(ours.set(name, w).unwrap()))
                }),
                ("papaya", &|race| {
                    sets(race, model, 100, |name, w| {
                        _ = papaya.pin().insert(name.into(), w)
                    })
                }),
                ("`ArcSwap<HashMap>`", &|race| sets(race, model, 1, swap)),
            ],
        );
    }
}

fn set_all(report: &Report) {
    let model = &model(1000);
    let (ours, papaya) = (holder(model), papaya(2 * model.len(), model.clone()));
    let batch = || {
        ours.set_all(model.iter().map(|(name, tensor)| (name, tensor.clone())))
            .unwrap();
        1
    };
    let inserts = || {
        let pinned = papaya.pin();
        for (name, tensor) in model {
            pinned.insert(name.clone(), tensor.clone());
        }
        1
    };
    report.compare(
        "`set_all` of 1,000",
        &[
            ("ours", &|race| race.run(|_| batch)),
            ("papaya, not atomic", &|race| race.run(|_| inserts)),
        ],
    );
}
