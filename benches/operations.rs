//! Single operations on one thread, under criterion, for following one change at a time.

use std::sync::Arc;

use criterion::{Criterion, criterion_main};
use tensorhold::ndarray::Array2;
use tensorhold::{
    AveragingProxy, BufferPool, DependencyMap, Holder, Tensor, VariableProxy, VariableSpace,
    Variables,
};
use tensorhold_benches::workloads::{graph, holder, model, tensor, zipf};

fn holders(criterion: &mut Criterion) {
    let (model, mut group) = (model(1000), criterion.benchmark_group("holder"));
    let (holder, mut tensors) = (holder(&model), model.iter().cycle());
    let mut next = || tensors.next().map(|(name, tensor)| (name, tensor)).unwrap();

    let mut reader = holder.reader();
    group.bench_function("reader", |b| {
        b.iter(|| reader.get(next().0).map(Tensor::id))
    });
    drop(reader);
    group.bench_function("get", |b| b.iter(|| holder.get(next().0)));
    group.bench_function("snapshot", |b| b.iter(|| holder.snapshot()));
    group.bench_function("set", |b| b.iter(|| holder.set(next().0, next().1.clone())));
    group.bench_function("update", |b| {
        b.iter(|| holder.update(next().0, |old| Ok(old.clone())))
    });
    group.bench_function("rename there and back", |b| {
        b.iter(|| {
            let name = next().0;
            holder
                .rename(name, "aside")
                .and_then(|()| holder.rename("aside", name))
        })
    });
    let all = || model.iter().map(|(name, tensor)| (name, tensor.clone()));
    group.bench_function("set_all of 1,000", |b| b.iter(|| holder.set_all(all())));
}

fn dependencies(criterion: &mut Criterion) {
    let (weights, map) = (
        Vec::from_iter((0..500).map(|_| tensor())),
        DependencyMap::new(),
    );
    let groups = graph(1000, &weights);
    groups.iter().for_each(|group| _ = map.add(group, 0));
    let (mut groups, mut group) = (
        groups.iter().cycle(),
        criterion.benchmark_group("dependencies"),
    );
    group.bench_function("query", |b| {
        b.iter(|| map.dependants_of_group(groups.next().unwrap()))
    });
    group.bench_function("remove and add", |b| {
        b.iter(|| {
            groups
                .next()
                .map(|group| (map.remove_group(group), map.add(group, 0)))
        })
    });
}

fn tables(criterion: &mut Criterion) {
    let table = AveragingProxy::new(Array2::<f32>::ones((100_000, 100)));
    let (rows, mut group) = (zipf(100_000, 1000, 1), criterion.benchmark_group("table"));
    group.bench_function("snapshot", |b| b.iter(|| table.snapshot()));
    group.bench_function("write 1,000 rows, commit and collapse", |b| {
        b.iter(|| {
            let mut writer = table.writer(0)?;
            rows.iter()
                .try_for_each(|&row| writer.writeable(row).map(|row| row[0] += 1.0))?;
            writer.commit().and_then(|()| table.collapse())
        })
    });
}

fn variables(criterion: &mut Criterion) {
    let (space, w) = (Arc::new(VariableSpace::new()), tensor());
    (1..=1000).for_each(|id| _ = space.put(-id, tensor()).unwrap());
    let (proxy, mut group) = (
        VariableProxy::new(space),
        criterion.benchmark_group("variables"),
    );
    group.bench_function("get through a proxy", |b| b.iter(|| proxy.get(-500)));
    group.bench_function("put", |b| b.iter(|| proxy.put(1, w.clone())));
}

fn pools(criterion: &mut Criterion) {
    let pool = BufferPool::new(1 << 20);
    criterion.bench_function("pool/take and give", |b| {
        b.iter(|| {
            pool.take::<f32>(&[16, 16])
                .map(|array| pool.give(array.into()))
        })
    });
}

fn all() {
    let mut criterion = Criterion::default().configure_from_args();
    for component in [holders, dependencies, tables, variables, pools] {
        component(&mut criterion);
    }
}

criterion_main!(all);
