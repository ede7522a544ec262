//! Trains one table as `store.py` does: `store-interop OPTIMIZER POOLING INPUT OUTPUT`.

use std::error::Error;

use tensorhold::embedding::{Bags, EmbeddingStore, Optimizer, TableConfig};
use tensorhold::ndarray::{Array3, ArrayView2, ArrayView3, s};
use tensorhold::{Snapshot, Tensor, checkpoint};

const WRITERS: usize = 3;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [optimizer, pooling, input, output] = &arguments[..] else {
        return Err("expected OPTIMIZER POOLING INPUT OUTPUT".into());
    };
    let input = checkpoint::load(input)?;
    let floats = |name| input.get(name)?.view::<f32>();
    let integers = |name| input.get(name)?.view::<u64>();
    let initial: ArrayView2<'_, f32> = floats("initial")?.into_dimensionality()?;
    let targets: ArrayView3<'_, f32> = floats("targets")?.into_dimensionality()?;
    let (rates, weights) = (floats("rates")?, floats("weights")?);
    let (names, rows, bounds) = (integers("names")?, integers("rows")?, integers("offsets")?);

    let optimizer = match optimizer.as_str() {
        "sgd" => Optimizer::sgd(0.0),
        "adagrad" => Optimizer::adagrad(0.0),
        "adagrad-accumulator" => Optimizer::adagrad(0.0)
            .initial_accumulator(0.1)
            .epsilon(1e-3),
        "adam" => Optimizer::adam(0.0),
        "adam-betas" => Optimizer::adam(0.0).betas(0.5, 0.9).epsilon(1e-3),
        "rowwise" => Optimizer::rowwise_adagrad(0.0),
        other => return Err(format!("no optimiser is named {other}").into()),
    };
    let store = EmbeddingStore::new(0);
    let table = store.add_table(
        "table",
        TableConfig::new(initial.ncols()).optimizer(optimizer),
    )?;
    let names = Vec::from_iter(names.iter().copied());
    let mut writer = store.writer(0);
    writer.assign(&table, &names, initial)?;
    writer.commit()?;
    store.step()?;

    let (mut outputs, share) = (Array3::zeros(targets.dim()), targets.dim().1 / WRITERS);
    for (step, &rate) in rates.iter().enumerate() {
        for key in 0..WRITERS {
            let ours = key * share..(key + 1) * share;
            let bound = |bag| bounds[[step, bag]] as usize;
            let positions = bound(ours.start)..bound(ours.end);
            let ids = Vec::from_iter(positions.clone().map(|at| names[rows[[step, at]] as usize]));
            let weights = Vec::from_iter(positions.map(|at| weights[[step, at]]));
            let offsets = Vec::from_iter(ours.clone().map(|bag| bound(bag) - bound(ours.start)));
            let bags = match (pooling.as_str(), Bags::new(&ids, &offsets)?) {
                ("mean", bags) => bags.mean(),
                ("weighted", bags) => bags.weighted(&weights)?,
                (_, bags) => bags,
            };

            let mut writer = store.writer(key as u64);
            let mut out = outputs.slice_mut(s![step, ours.clone(), ..]);
            let targets = targets.slice(s![step, ours, ..]);
            if pooling == "none" {
                writer.lookup_into(&table, &ids, out.view_mut())?;
                writer.push(&table, &ids, (&out - &targets).view())?;
            } else {
                writer.pool_into(&table, &bags, out.view_mut())?;
                writer.push_pooled(&table, &bags, (&out - &targets).view())?;
            }
            writer.commit()?;
        }
        store.set_learning_rate(&table, rate)?;
        store.step()?;
    }

    let rows = store.snapshot().lookup(&table, &names)?;
    let results = [("outputs", Tensor::from(outputs)), ("rows", rows.into())];
    Ok(checkpoint::save(&Snapshot::from_iter(results), output)?)
}
