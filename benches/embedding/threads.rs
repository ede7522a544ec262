//! Two threads against one, on the large shapes of `benches/python/workload.py`.

use std::ops::Range;

use fastrand::Rng;
use rayon::prelude::*;
use tensorhold::embedding::{Bags, EmbeddingStore, Optimizer, Table, TableConfig};
use tensorhold::ndarray::{Array2, s};
use tensorhold_benches::report::{heading, row, time};

use crate::Options;
use crate::speed::take_turns;
use crate::workload::{RATE, add_filled, id_of, nanos, pool_of, zipf};

const BATCHES: usize = 64;

/// The distinct values in each column of Criteo's Kaggle data, and the ids in each column's bags in
/// MLPerf's DLRM-DCNv2.
#[rustfmt::skip]
const COLUMNS: [(usize, usize); 26] = [
    (1460, 3), (583, 2), (10_131_227, 1), (2_202_608, 2), (305, 6), (24, 1), (12_517, 1), (633, 1),
    (3, 1), (93_145, 7), (5683, 3), (8_351_593, 8), (3194, 1), (27, 6), (14_992, 9), (5_461_306, 5),
    (10, 1), (5652, 1), (2173, 1), (4, 12), (7_046_547, 100), (18, 27), (15, 10), (286_181, 3),
    (105, 1), (142_572, 1),
];

struct Feature {
    table: Table,
    /// The number of ids in a bag.
    bag: usize,
    /// The ids of all batches.
    ids: Vec<u64>,
    offsets: Vec<usize>,
}

impl Feature {
    /// These `examples`, counted over all batches.
    fn bags(&self, examples: Range<usize>) -> tensorhold::Result<Bags<'_>> {
        let ids = &self.ids[examples.start * self.bag..examples.end * self.bag];
        match self.bag {
            1 => Ok(Bags::singletons(ids)),
            _ => Bags::new(ids, &self.offsets[..examples.len()]),
        }
    }
}

struct Model {
    store: EmbeddingStore,
    features: Vec<Feature>,
    gradients: Array2<f32>,
}

impl Model {
    /// `tables` has the rows of each table, and the ids in each of its bags.
    fn new(tables: &[(usize, usize)], dim: usize, examples: usize) -> Self {
        let (store, mut random) = (EmbeddingStore::new(1), Rng::with_seed(1));
        let config = TableConfig::new(dim).optimizer(Optimizer::rowwise_adagrad(RATE));
        let features = Vec::from_iter(tables.iter().enumerate().map(|(number, &(rows, bag))| {
            let drawn = zipf(rows, BATCHES * examples * bag, &mut random);
            Feature {
                table: add_filled(&store, &format!("t{number}"), config.clone(), rows),
                bag,
                ids: drawn.into_iter().map(id_of).collect(),
                offsets: (0..examples).map(|example| example * bag).collect(),
            }
        }));
        let shape = (examples, dim * tables.len());
        let gradients = Array2::from_shape_simple_fn(shape, || random.f32() - 0.5);
        Self {
            store,
            features,
            gradients,
        }
    }

    /// Pools, pushes and steps. Each writer takes a share of the batch, and pools it into its one of `outs`.
    fn step(&self, batch: usize, outs: &mut [Array2<f32>]) {
        let write = |(key, out): (usize, &mut Array2<f32>)| {
            let share = key * out.nrows()..(key + 1) * out.nrows();
            let first = batch % BATCHES * self.gradients.nrows();
            let bags = self
                .features
                .iter()
                .map(|each| each.bags(first + share.start..first + share.end));
            let bags = bags.collect::<tensorhold::Result<Vec<_>>>()?;
            let features = Vec::from_iter(self.features.iter().map(|each| &each.table).zip(&bags));
            let mut writer = self.store.writer(key as u64);
            writer.pool_many_into(&features, out.view_mut())?;
            writer.push_many(&features, self.gradients.slice(s![share, ..]))?;
            writer.commit()
        };
        let written = outs.par_iter_mut().enumerate().try_for_each(write);
        written
            .and_then(|()| self.store.step())
            .expect("the step is finite");
    }
}

pub fn run(options: &Options) {
    let [large, small] = [1_000_000, 100_000].map(|rows| options.scaled(rows));
    let one_hot = COLUMNS.map(|(rows, _)| (rows.min(large), 1));
    let multi_hot = COLUMNS.map(|(rows, bag)| (rows.min(small), bag));
    heading();
    for (name, tables, dim, examples) in [
        ("clicks-2048", &one_hot[..], 16, 2048),
        ("bags-4096", &[(large, 20)], 64, 4096),
        ("multi-hot", &multi_hot, 128, 512),
    ] {
        let model = Model::new(tables, dim, 2 * options.scaled(examples / 2));
        let (examples, width) = model.gradients.dim();
        let mut sides = [(1, 1), (2, 2), (2, 1)].map(|(threads, writers)| {
            (
                pool_of(threads),
                vec![Array2::zeros((examples / writers, width)); writers],
            )
        });
        let samples = take_turns(options, sides.len(), |side, batches| {
            let ((pool, outs), count) = (&mut sides[side], batches.len() as f64);
            // The sides share one store, so each has batches of its own, whose rows are not in the cache.
            let batches = batches.map(|batch| batch + side * BATCHES / 3);
            pool.install(|| nanos(|| batches.for_each(|batch| model.step(batch, outs)))) / count
        });
        for (writers, ours) in ["two writers", "one writer"].iter().zip(&samples[1..]) {
            let work = format!("`{name}`, {writers}");
            row(
                &work,
                2,
                "one writer on one thread",
                [ours, &samples[0]],
                time,
            );
        }
    }
}
