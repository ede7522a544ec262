//! The standard workload, and the store's side of it.

use std::time::Instant;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tensorhold::embedding::{Bags, EmbeddingStore, Optimizer, Table, TableConfig};
use tensorhold::ndarray::{Array2, s};

pub const DIM: usize = 64;
pub const BAGS: usize = 4096;
pub const BAG: usize = 20;
pub const RATE: f32 = 0.01;

/// The raw id of a dense row. Each half of this is a bijection.
pub fn id_of(row: u64) -> u64 {
    let product = row.wrapping_mul(0xd6e8_feb8_6659_fd93);
    product ^ product >> 32
}

/// Draws `count` of so many `rows` from Zipf(1.05). The common ones are scattered over the table.
pub fn zipf(rows: usize, count: usize, random: &mut fastrand::Rng) -> Vec<u64> {
    let mut by_rank = Vec::from_iter(0..rows as u64);
    random.shuffle(&mut by_rank);
    let sums = Vec::from_iter((1..=rows).scan(0.0, |sum, rank| {
        *sum += (rank as f64).powf(-1.05);
        Some(*sum)
    }));
    let draw = |_| {
        let point = random.f64() * sums[rows - 1];
        by_rank[sums.partition_point(|&sum| sum < point)]
    };
    (0..count).map(draw).collect()
}

/// Batches of bags, whose rows are drawn from Zipf(1.05) and scattered over the table.
pub struct Workload {
    pub bags: usize,
    /// All batches, as dense rows and as raw ids.
    pub dense: Vec<u64>,
    ids: Vec<u64>,
    /// The same for each batch.
    pub offsets: Vec<usize>,
    pub gradients: Array2<f32>,
}

impl Workload {
    /// Enough batches that their rare rows are out of the cache when one comes round again.
    pub fn new(rows: usize, bags: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let dense = zipf(rows, 64 * BAGS * BAG, &mut random);
        Self {
            bags,
            ids: dense.iter().copied().map(id_of).collect(),
            dense,
            offsets: (0..bags).map(|bag| bag * BAG).collect(),
            gradients: Array2::from_shape_simple_fn((bags, DIM), || random.f32() - 0.5),
        }
    }

    /// Where the ids of a batch's bags are, from bag `first` on.
    pub fn positions(&self, batch: usize, first: usize, bags: usize) -> std::ops::Range<usize> {
        let start = (batch * self.bags + first) * BAG % self.ids.len();
        start..start + bags * BAG
    }

    pub fn ids(&self, batch: usize) -> &[u64] {
        &self.ids[self.positions(batch, 0, self.bags)]
    }
}

pub fn pool_of(threads: usize) -> ThreadPool {
    ThreadPoolBuilder::new()
        .num_threads(threads)
        .build()
        .expect("threads start")
}

pub fn config() -> TableConfig {
    TableConfig::new(DIM).optimizer(Optimizer::rowwise_adagrad(RATE))
}

/// Adds a table that has the first so many `rows`.
pub fn add_filled(store: &EmbeddingStore, name: &str, config: TableConfig, rows: usize) -> Table {
    let table = store
        .add_table(name, config)
        .expect("the settings are valid");
    for start in (0..rows).step_by(10_000) {
        let ids = Vec::from_iter((start as u64..rows as u64).take(10_000).map(id_of));
        let mut writer = store.writer(0);
        let initial = writer.lookup(&table, &ids).expect("it is this store's");
        writer
            .assign(&table, &ids, initial.view())
            .expect("they are finite");
        writer
            .commit()
            .and_then(|()| store.step())
            .expect("there is memory");
    }
    table
}

pub struct Trainer {
    pub store: EmbeddingStore,
    pub table: Table,
}

impl Trainer {
    /// A table that has the first so many `rows`.
    pub fn new(config: TableConfig, rows: usize) -> Self {
        let store = EmbeddingStore::new(1);
        let table = add_filled(&store, "items", config, rows);
        Self { store, table }
    }

    /// Pools, pushes and steps, with a writer for each thread of the current pool.
    pub fn step(&self, workload: &Workload, ids: &[u64]) {
        let writers = rayon::current_num_threads();
        let share = workload.bags / writers;
        let write = |(key, ids): (usize, &[u64])| {
            let bags = Bags::new(ids, &workload.offsets[..share])?;
            let mut writer = self.store.writer(key as u64);
            std::hint::black_box(writer.pool(&self.table, &bags)?);
            let gradients = workload
                .gradients
                .slice(s![key * share..(key + 1) * share, ..]);
            writer.push_pooled(&self.table, &bags, gradients)?;
            writer.commit()
        };
        let written = ids.par_chunks(share * BAG).enumerate().try_for_each(write);
        written
            .and_then(|()| self.store.step())
            .expect("the step is finite");
    }

    /// The nanoseconds for each of these `batches`.
    pub fn time(&self, workload: &Workload, batches: std::ops::Range<usize>) -> f64 {
        let count = batches.len() as f64;
        nanos(|| batches.for_each(|batch| self.step(workload, workload.ids(batch)))) / count
    }
}

pub fn nanos(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e9
}

/// The value that this `share` of `values` is at or below.
pub fn quantile(values: &mut [f64], share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() as f64 * share).ceil() as usize).max(1) - 1]
}
