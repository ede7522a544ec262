//! Reads of the newest tensor, while nobody writes.

use std::collections::HashMap;
use std::hint::black_box;
use std::sync::RwLock;

use dashmap::DashMap;
use tensorhold::{Holder, Tensor};
use tensorhold_benches::race::Race;
use tensorhold_benches::report::Report;
use tensorhold_benches::workloads::{Hasher, holder, model, papaya, shuffled};

const NAMES: usize = 1000;

/// Gives `read` every name.
pub fn each<R>(names: &[&str], mut read: impl FnMut(&str) -> R) -> usize {
    for name in names {
        black_box(read(black_box(name)));
    }
    names.len()
}

/// Times a `read` that needs no handle.
fn plain<'a, R>(
    race: Race,
    names: impl Fn(usize) -> Vec<&'a str> + Sync,
    read: impl Fn(&str) -> R + Sync,
) -> f64 {
    race.run(|thread| {
        let (names, read) = (names(thread), &read);
        move || each(&names, read)
    })
}

pub fn run(report: &Report) {
    let model = &model(NAMES);
    let ours = &holder(model);
    let papaya = &papaya(2 * NAMES, model.clone());
    let dashmap = &DashMap::<_, _, Hasher>::from_iter(model.clone());
    let scc_index = &scc::HashIndex::<_, _, Hasher>::from_iter(model.clone());
    let scc_map = &scc::HashMap::<_, _, Hasher>::from_iter(model.clone());
    let locked = &RwLock::new(HashMap::<_, _, Hasher>::from_iter(model.clone()));

    for (which, distinct) in [("1,000 names", NAMES), ("one hot name", 1)] {
        let names = |thread| {
            let order = shuffled(&model[..distinct], thread).into_iter();
            Vec::from_iter(order.cycle().take(NAMES).map(|(name, _)| name.as_str()))
        };
        // A borrowed read takes the tensor's id, so that it has to reach the tensor.
        let reader = |thread| {
            let (names, mut reader) = (names(thread), ours.reader());
            move || each(&names, |name| reader.get(name).unwrap().id())
        };
        // A guard lasts for 1,000 reads, since one that never ends would free nothing.
        let pinned = |thread| {
            let names = names(thread);
            move || {
                let pinned = papaya.pin();
                each(&names, |name| pinned.get(name).unwrap().id())
            }
        };
        let guarded = |thread| {
            let names = names(thread);
            move || {
                let guard = scc::Guard::new();
                each(&names, |name| scc_index.peek(name, &guard).unwrap().id())
            }
        };
        report.compare(
            &format!("`Reader::get`, {which}"),
            &[
                ("ours", &|race| race.run(reader)),
                ("papaya", &|race| race.run(pinned)),
                ("dashmap", &|race| {
                    plain(race, names, |name| dashmap.get(name).unwrap().id())
                }),
                ("scc `HashIndex`", &|race| race.run(guarded)),
                ("scc `HashMap`", &|race| {
                    plain(race, names, |name| scc_map.read_sync(name, |_, w| w.id()))
                }),
                ("`RwLock<HashMap>`", &|race| {
                    plain(race, names, |name| locked.read().unwrap()[name].id())
                }),
            ],
        );

        let clone = |_: &String, tensor: &Tensor| tensor.clone();
        report.compare(
            &format!("Owned `get`, {which}"),
            &[
                ("ours", &|race| {
                    plain(race, names, |name| ours.get(name).unwrap())
                }),
                ("papaya", &|race| {
                    plain(race, names, |name| papaya.pin().get(name).unwrap().clone())
                }),
                ("dashmap", &|race| {
                    plain(race, names, |name| dashmap.get(name).unwrap().clone())
                }),
                ("scc `HashIndex`", &|race| {
                    plain(race, names, |name| scc_index.peek_with(name, clone))
                }),
                ("scc `HashMap`", &|race| {
                    plain(race, names, |name| scc_map.read_sync(name, clone))
                }),
                ("`RwLock<HashMap>`", &|race| {
                    plain(race, names, |name| locked.read().unwrap()[name].clone())
                }),
            ],
        );
    }

    // A reader remembers where a name's text was, which is no help if other text keeps taking its place.
    let names = &Vec::from_iter(shuffled(model, 0).iter().map(|(name, _)| name.as_str()));
    let (reader, pinned) = (
        |_| {
            let (mut reader, mut buffer) = (ours.reader(), String::new());
            move || {
                each(names, |name| {
                    reader.get(copied(name, &mut buffer)).unwrap().id()
                })
            }
        },
        |_| {
            let mut buffer = String::new();
            move || {
                let pinned = papaya.pin();
                each(names, |name| {
                    pinned.get(copied(name, &mut buffer)).unwrap().id()
                })
            }
        },
    );
    report.compare_on(
        1,
        "`Reader::get`, names written into one buffer",
        &[
            ("ours", &|race| race.run(reader)),
            ("papaya", &|race| race.run(pinned)),
        ],
    );
}

fn copied<'a>(name: &str, buffer: &'a mut String) -> &'a str {
    name.clone_into(buffer);
    buffer
}
