//! Each type in a plain `loom::model`: every outcome is found, in few executions.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicUsize, Ordering};
use tensorhold::embedding::{
    Bags, EmbeddingStore, Init, Optimizer, StoreFolder, StoreFollower, TableConfig,
};
use tensorhold::ndarray::{Array2, arr0};
use tensorhold::*;

fn scalar(number: u8) -> Tensor {
    arr0(number).into()
}

fn number(tensor: &Tensor) -> u8 {
    tensor.view::<u8>().unwrap()[[]]
}

/// Requires `model` to have exactly these outcomes, in at most so many executions.
#[track_caller]
fn check<O: Ord + std::fmt::Debug + Send + 'static, const N: usize>(
    expected: [O; N],
    most: usize,
    model: impl Fn() -> O + Send + Sync + 'static,
) {
    let outcomes = Arc::new(Mutex::new(Vec::new()));
    let seen = outcomes.clone();
    loom::model(move || {
        let outcome = model();
        seen.lock().unwrap().push(outcome);
    });
    let outcomes = std::mem::take(&mut *outcomes.lock().unwrap());
    assert!(outcomes.len() <= most, "{} executions", outcomes.len());
    assert_eq!(BTreeSet::from_iter(outcomes), expected.into());
}

/// Runs `first` against `second`, and returns what they share with their results.
fn race<S: Send + Sync + 'static, A, B: 'static>(
    shared: S,
    first: impl FnOnce(&S) -> A,
    second: impl FnOnce(&S) -> B + 'static,
) -> (Arc<S>, A, B) {
    let shared = Arc::new(shared);
    let theirs = shared.clone();
    let rival = loom::thread::spawn(move || second(&theirs));
    let ours = first(&shared);
    (shared, ours, rival.join().unwrap())
}

/// The executions that loom takes for two threads with so many steps each, on an atomic of its own.
fn executions_of(steps: usize) -> usize {
    let executions = Arc::new(Mutex::new(0));
    let count = executions.clone();
    loom::model(move || {
        *count.lock().unwrap() += 1;
        let add = move |atomic: &AtomicUsize| {
            (0..steps).for_each(|_| _ = atomic.fetch_add(1, Ordering::AcqRel))
        };
        race(AtomicUsize::new(0), add, add);
    });
    *executions.lock().unwrap()
}

fn holder() -> ConcurrentHolder {
    [("a", scalar(0)), ("b", scalar(0))].into_iter().collect()
}

#[test]
fn each_write_of_a_holder_costs_one_step() {
    check([0, 1, 2, 3], executions_of(3), || {
        let write = |holder: &ConcurrentHolder| {
            holder.set("a", scalar(1)).unwrap();
            holder
                .set_all([("a", scalar(2)), ("b", scalar(2))])
                .unwrap();
            holder.set("a", scalar(3)).unwrap();
        };
        let read = |holder: &ConcurrentHolder| {
            holder.len();
            holder.snapshot();
            number(&holder.get("a").unwrap())
        };
        race(holder(), write, read).2
    });
}

#[test]
fn a_reader_sees_a_write_or_not() {
    check([0, 1], 5, || {
        let read = |holder: &ConcurrentHolder| number(holder.reader().get("a").unwrap());
        race(holder(), |holder| drop(holder.set("a", scalar(1))), read).2
    });
}

#[test]
fn the_closure_of_an_update_may_run_again_and_use_loom() {
    check([(2, 2), (2, 3)], 100, || {
        let update = |(holder, calls): &(ConcurrentHolder, AtomicUsize)| {
            let step = |old: &Tensor| {
                calls.fetch_add(1, Ordering::Relaxed);
                Ok(scalar(number(old) + 1))
            };
            holder.update("a", step).unwrap();
        };
        let (shared, ..) = race((holder(), AtomicUsize::new(0)), update, update);
        (
            number(&shared.0.get("a").unwrap()),
            shared.1.load(Ordering::Relaxed),
        )
    });
}

#[test]
fn operations_on_different_containers_do_not_interleave() {
    check([()], 1, || {
        let write =
            |holder: &ConcurrentHolder| (0..5).for_each(|n| drop(holder.set("a", scalar(n))));
        race(
            [holder(), holder()],
            |holders| write(&holders[0]),
            move |holders| write(&holders[1]),
        );
    });
}

struct Plain(UnsafeCell<()>);

// SAFETY: it holds nothing, and loom checks the accesses.
unsafe impl Sync for Plain {}

/// One thread writes plain memory and then sets a flag in a holder. Another reads that memory if
/// `may_read` likes the flag.
fn hand_over(may_read: fn(u8) -> bool) {
    loom::model(move || {
        let write = |(holder, plain): &(ConcurrentHolder, Plain)| {
            plain.0.with_mut(|_| ());
            holder.set("a", scalar(1)).unwrap();
        };
        let read = move |(holder, plain): &(ConcurrentHolder, Plain)| {
            may_read(number(&holder.get("a").unwrap())).then(|| plain.0.with(|_| ()))
        };
        race((holder(), Plain(UnsafeCell::new(()))), write, read);
    });
}

#[test]
fn a_write_publishes_the_users_own_memory() {
    hand_over(|flag| flag == 1);
}

#[test]
#[should_panic = "Causality violation"]
fn a_race_on_the_users_own_memory_is_found() {
    hand_over(|_| true);
}

#[test]
fn suppliers_on_two_threads_do_not_nest() {
    check([(1, 1)], 20, || {
        let (overlay, turns) = (SupplierHolder::new(holder()), Arc::new(AtomicUsize::new(0)));
        overlay.set_cached_supplier("c", move || {
            turns.fetch_add(1, Ordering::Relaxed);
            Ok(scalar(1))
        });
        let get = |overlay: &SupplierHolder| number(&overlay.get("c").unwrap());
        let (_, first, second) = race(overlay, get, get);
        (first, second)
    });
}

#[test]
fn a_device_local_loses_an_update_only_by_get_and_set() {
    let outcomes = |add: fn(&DeviceLocal)| {
        move || {
            let local = DeviceLocal::new([Host], Replication::Lazy, scalar(0)).unwrap();
            number(&race(local, add, add).0.get_on(0).unwrap())
        }
    };
    check(
        [1, 2],
        executions_of(2),
        outcomes(|local| drop(local.set(scalar(number(&local.get()) + 1)))),
    );
    check(
        [2],
        20,
        outcomes(|local| drop(local.update(|old| Ok(scalar(number(old) + 1))))),
    );
}

fn add_one(table: &AveragingProxy, key: u64) -> Result<()> {
    let mut writer = table.writer(key)?;
    writer.writeable(0)?[0] += 1.0;
    writer.commit()
}

#[test]
fn two_threads_commit_and_collapse_a_proxy() {
    check([2], 3000, || {
        let table = AveragingProxy::new(Array2::<f32>::zeros((2, 1))).with_rule(Combine::Sum);
        let train = |key| {
            move |table: &AveragingProxy| {
                add_one(table, key)
                    .and_then(|()| table.collapse())
                    .map(drop)
                    .unwrap()
            }
        };
        race(table, train(0), train(1)).0.snapshot().row(0).unwrap()[0] as u8
    });
}

#[test]
fn a_rounds_workers_run_on_the_models_thread() {
    check([0, 4], 20, || {
        let table = AveragingProxy::new(Array2::<f32>::zeros((3000, 64))).with_rule(Combine::Sum);
        let train = |table: &AveragingProxy| {
            let (round, workers) = (
                Round::new(4).unwrap().with_threads(2).unwrap(),
                AtomicUsize::new(0),
            );
            let work = |_, [table]: &mut [Writer<'_>; 1]| {
                workers.fetch_add(1, Ordering::Relaxed);
                (0..3000).try_for_each(|row| table.writeable(row).map(|row| row[0] += 1.0))
            };
            round.run([table], work).unwrap();
        };
        race(table, train, |table| {
            table.snapshot().row(2999).unwrap()[0] as u8
        })
        .2
    });
}

#[test]
fn either_consumer_frees_a_tensor() {
    check([(0, 2), (1, 1), (2, 0)], executions_of(2), || {
        let (tensors, map) = ([scalar(0), scalar(1)], DependencyMap::new());
        let groups = [Group::new(&tensors), Group::new(&tensors)];
        groups.iter().for_each(|group| _ = map.add(group, ()));
        let finish = |n: usize| {
            move |(map, groups): &(DependencyMap<()>, [Group; 2])| {
                map.remove_group(&groups[n]).freed.len()
            }
        };
        let (_, first, second) = race((map, groups), finish(0), finish(1));
        (first, second)
    });
}

#[test]
fn a_proxy_of_variables_sees_its_backing_change() {
    check([None, Some(1), Some(2)], 50, || {
        let space = Arc::new(VariableSpace::new());
        let proxy = VariableProxy::new(space.clone());
        let write = |proxy: &VariableProxy| {
            space.put(1, scalar(1)).unwrap();
            proxy.put(1, scalar(2)).unwrap();
        };
        race(proxy, write, |proxy| {
            proxy
                .try_get(1)
                .map(|found| number(found.tensor().unwrap()))
        })
        .2
    });
}

/// A step on 2,000 `ids` would go to rayon.
fn train(store: &EmbeddingStore, key: u64, ids: usize) -> Result<()> {
    let (items, mut writer, ids) = (store.table("items")?, store.writer(key), vec![7; ids]);
    let bags = Bags::new(&ids, &[0])?.mean();
    let gradients = writer.pool(&items, &bags)?.mapv(|_| -1.0);
    writer.push_pooled(&items, &bags, gradients.view())?;
    writer.commit()?;
    store.step().map(drop)
}

#[test]
fn two_threads_that_step_a_store_can_find_it_busy() {
    check([(false, 2), (true, 1), (true, 2)], 3000, || {
        let store = EmbeddingStore::new(1);
        let config = TableConfig::new(64)
            .init(Init::Zeros)
            .optimizer(Optimizer::sgd(1.0));
        let items = store.add_table("items", config).unwrap();
        let (store, first, second) = race(
            store,
            |store| train(store, 0, 1),
            |store| train(store, 1, 1),
        );
        let was_busy = matches!(first.and(second), Err(Error::Busy { .. }));
        (
            was_busy,
            store.snapshot().lookup(&items, &[7]).unwrap()[[0, 0]].round() as u8,
        )
    });
}

#[test]
fn a_large_step_stays_on_the_models_thread_and_a_snapshot_has_all_of_it() {
    check([(0, 0), (1, 1)], 60, || {
        let store = EmbeddingStore::new(1);
        let items = store.add_table("items", TableConfig::new(64)).unwrap();
        let read = move |store: &EmbeddingStore| {
            let snapshot = store.snapshot();
            (snapshot.step(), snapshot.len(&items))
        };
        race(store, |store| train(store, 0, 2000).unwrap(), read).2
    });
}

#[test]
fn long_runs_leave_a_threads_stack_room_for_the_users_own_frames() {
    let mut model = loom::model::Builder::new();
    model.max_branches = 10_000;
    model.check(|| {
        let ours = std::hint::black_box([0_u8; 2048]);
        let (holder, map, space, pool) = (
            holder(),
            DependencyMap::new(),
            VariableSpace::new(),
            BufferPool::new(1000),
        );
        let table = AveragingProxy::new(Array2::<f32>::zeros((2, 1)));
        for n in 0..40 {
            let tensor = scalar(n);
            holder
                .set_all((0..20).map(|name| (format!("{n}.{name}"), tensor.clone())))
                .unwrap();
            (0..5).for_each(|_| _ = map.add(&Group::new([&tensor]), n));
            space.put(i64::from(n), tensor).unwrap();
            pool.give(scalar(n));
            add_one(&table, 0).and_then(|()| table.collapse()).unwrap();
        }
        assert_eq!(
            (holder.len(), space.len(), std::hint::black_box(ours)[0]),
            (802, 40, 0)
        );
    });
}

#[test]
fn everything_works_outside_a_model_too() {
    let (holder, store) = (holder(), EmbeddingStore::new(1));
    store.add_table("items", TableConfig::new(64)).unwrap();
    let add = || (0..100).for_each(|_| drop(holder.update("a", |old| Ok(scalar(number(old) + 1)))));
    std::thread::scope(|scope| drop([scope.spawn(add), scope.spawn(add)]));
    train(&store, 0, 2000).unwrap();
    assert_eq!(
        (number(&holder.get("a").unwrap()), store.snapshot().step()),
        (200, 1)
    );
}

#[test]
fn a_store_is_restored_and_followed() {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("followed");
    check([(false, true), (true, false)], 10, move || {
        let _ = std::fs::remove_dir_all(&path);
        let (mut folder, store) = (StoreFolder::open(&path).unwrap(), EmbeddingStore::new(1));
        let follower = Arc::new(StoreFollower::open(&path).unwrap());
        store.add_table("items", TableConfig::new(64)).unwrap();
        train(&store, 0, 2).unwrap();
        folder.save(&store.snapshot()).unwrap();
        assert_eq!(
            EmbeddingStore::restore(&path).unwrap().step().unwrap().step,
            2
        );

        let theirs = follower.clone();
        let rival = loom::thread::spawn(move || theirs.poll().unwrap());
        (follower.poll().unwrap(), rival.join().unwrap())
    });
}
