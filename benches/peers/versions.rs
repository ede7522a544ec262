//! Reads of 100 names that must agree, while one more thread publishes all 1,000 without a pause.

use std::collections::HashMap;
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};
use std::{mem, thread};

use arc_swap::ArcSwap;
use tensorhold::{Holder, Tensor};
use tensorhold_benches::race::Race;
use tensorhold_benches::report::Report;
use tensorhold_benches::workloads::{Hasher, holder, model, shuffled};

/// Shared names make a new map cheap to build.
type Map = HashMap<Arc<str>, Tensor, Hasher>;

/// What is reported about a read.
#[derive(Clone, Copy)]
enum Measure {
    Mean,
    /// The time that 999 reads in 1,000 beat.
    Tail,
}

/// A reader's times, which join the others' when it ends.
struct Times<'a>(Vec<Duration>, &'a Mutex<Vec<Duration>>);

impl Drop for Times<'_> {
    fn drop(&mut self) {
        self.1.lock().unwrap().append(&mut self.0);
    }
}

fn sample<R: FnMut()>(
    race: Race,
    measure: Measure,
    publish: impl Fn(usize) + Sync,
    reader: impl Fn(usize) -> R + Sync,
) -> f64 {
    // Long enough for many versions, and for a tail.
    let race = Race {
        length: race
            .length
            .max(race.length.min(Duration::from_millis(4)) * 8),
        ..race
    };
    let (done, all) = (AtomicBool::new(false), Mutex::new(Vec::new()));
    let mean = thread::scope(|scope| {
        // ORDERING: Relaxed, since no data crosses.
        scope.spawn(|| (0..).take_while(|_| !done.load(Relaxed)).for_each(&publish));
        let mean = race.run(|thread| {
            let (mut read, mut times) = (reader(thread), Times(Vec::with_capacity(1 << 16), &all));
            move || {
                let (times, start) = (&mut times, Instant::now());
                read();
                times.0.push(start.elapsed());
                1
            }
        });
        done.store(true, Relaxed);
        mean
    });
    let mut all = all.into_inner().unwrap();
    let tail = all.len() * 999 / 1000;
    match measure {
        Measure::Mean => mean,
        Measure::Tail => all.select_nth_unstable(tail).1.as_secs_f64() * 1e9,
    }
}

pub fn run(report: &Report) {
    let models = &[model(1000), model(1000)];
    let shared = |(name, tensor): &(String, Tensor)| (Arc::<str>::from(&**name), tensor.clone());
    let maps = &models
        .each_ref()
        .map(|model| Map::from_iter(model.iter().map(shared)));
    let names = |thread| {
        Vec::from_iter(
            shuffled(&models[0], thread)
                .iter()
                .take(100)
                .map(|(name, _)| &**name),
        )
    };
    let look =
        |map: &Map, names: &[&str]| names.iter().for_each(|&name| _ = black_box(map[name].id()));

    let ours = &holder(&models[0]);
    let publish_ours = |step: usize| {
        let tensors = models[step % 2].iter();
        ours.set_all(tensors.map(|(name, tensor)| (name, tensor.clone())))
            .unwrap();
    };
    let read_ours = |thread| {
        let (names, mut reader) = (names(thread), ours.reader());
        move || {
            let version = reader.current();
            names
                .iter()
                .for_each(|name| _ = black_box(version.get(name).unwrap().id()));
        }
    };

    let locked = &RwLock::new(maps[0].clone());
    let write_in_place = |step: usize| {
        let mut map = locked.write().unwrap();
        for (name, tensor) in &models[step % 2] {
            *map.get_mut(&**name).unwrap() = tensor.clone();
        }
    };
    let write_aside = |step: usize| {
        let new = maps[step % 2].clone();
        let old = mem::replace(&mut *locked.write().unwrap(), new);
        drop(old);
    };
    let read_locked = |thread| {
        let names = names(thread);
        move || look(&locked.read().unwrap(), &names)
    };

    let swapped = &ArcSwap::from_pointee(maps[0].clone());
    let swap = |step: usize| swapped.store(Arc::new(maps[step % 2].clone()));
    let read_swapped = |thread| {
        let names = names(thread);
        move || look(&swapped.load(), &names)
    };

    for (what, measure) in [("mean", Measure::Mean), ("p99.9", Measure::Tail)] {
        report.compare(
            &format!("Consistent read beside a writer, {what}"),
            &[
                ("ours", &|race| {
                    sample(race, measure, publish_ours, read_ours)
                }),
                ("`RwLock<HashMap>`", &|race| {
                    sample(race, measure, write_in_place, read_locked)
                }),
                ("`RwLock`, map built aside", &|race| {
                    sample(race, measure, write_aside, read_locked)
                }),
                ("`ArcSwap<HashMap>`", &|race| {
                    sample(race, measure, swap, read_swapped)
                }),
            ],
        );
    }
}
