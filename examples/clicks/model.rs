//! A factorisation machine. A row is a weight and then factors, and the log odds of a click are a bias,
//! the weights of an impression's rows, and the dot product of the factors of each pair of them.

use anyhow::Result;
use rayon::prelude::*;
use tensorhold::embedding::{
    Bags, EmbeddingStore, Init, Optimizer, StoreWriter, Table, TableConfig,
};

use crate::digest::Digest;
use crate::impressions::{self, FEATURES, Impression};
use crate::settings::Settings;

pub struct Model {
    store: EmbeddingStore,
    /// One for each feature.
    tables: Vec<Table>,
    dim: usize,
    workers: usize,
    /// The log odds of a click in the training set.
    bias: f32,
}

/// It uses `libm`, whose bits are the same on every platform.
pub fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + libm::expf(-logit))
}

impl Model {
    pub fn new(settings: &Settings, training: &[Impression]) -> Result<Self> {
        let (store, dim) = (EmbeddingStore::new(settings.seed), settings.dim.into());
        let config = TableConfig::new(dim)
            .init(Init::Normal(0.0, 0.01))
            .optimizer(Optimizer::rowwise_adagrad(settings.lr).initial_accumulator(1.0))
            .admit_after(settings.admit_after);
        let add = |feature| store.add_table(&impressions::name(feature), config.clone());
        let tables = (0..FEATURES).map(add).collect::<Result<_, _>>()?;
        let clicks = training.iter().filter(|each| each.clicked).count();
        // One more of each kind keeps the bias finite.
        let bias = libm::logf((clicks + 1) as f32 / (training.len() - clicks + 1) as f32);
        Ok(Self {
            store,
            tables,
            dim,
            workers: settings.workers.into(),
            bias,
        })
    }

    /// Trains on one batch. The workers share it, so their number does not change what it learns.
    pub fn step(&self, batch: &[Impression]) -> Result<()> {
        let shares = batch
            .par_chunks(batch.len().div_ceil(self.workers))
            .enumerate();
        shares.try_for_each(|(key, share)| self.learn(self.store.writer(key as u64), share))?;
        self.store.step()?;
        Ok(())
    }

    /// Commits the gradients of the summed log loss of one worker's `share`.
    fn learn(&self, mut writer: StoreWriter, share: &[Impression]) -> Result<()> {
        self.with_features(share, |features| {
            let mut pooled = writer.pool_many(features)?;
            let mut sums = vec![0.0; self.dim];
            // Each row becomes its gradient.
            for (mut rows, impression) in pooled.outer_iter_mut().zip(share) {
                let rows = rows.as_slice_mut().expect("a new array is contiguous");
                let error = sigmoid(self.logit(rows, &mut sums)) - f32::from(impression.clicked);
                for row in rows.chunks_exact_mut(self.dim) {
                    row[0] = error;
                    for (factor, sum) in row[1..].iter_mut().zip(&sums[1..]) {
                        *factor = error * (sum - *factor);
                    }
                }
            }
            writer.push_many(features, pooled.view())
        })?;
        Ok(writer.commit()?)
    }

    /// The log odds of each impression, all from one step. An id with no row counts for nothing.
    pub fn predict(&self, impressions: &[Impression]) -> Result<Vec<f32>> {
        let (snapshot, mut sums) = (self.store.snapshot(), vec![0.0; self.dim]);
        let mut logits = Vec::with_capacity(impressions.len());
        for batch in impressions.chunks(1024) {
            let pooled = self.with_features(batch, |features| snapshot.pool_many(features))?;
            for rows in pooled.outer_iter() {
                let rows = rows.as_slice().expect("a new array is contiguous");
                logits.push(self.logit(rows, &mut sums));
            }
        }
        Ok(logits)
    }

    /// Gives `work` each table with its bags, which have one id for each impression.
    fn with_features<R>(
        &self,
        batch: &[Impression],
        work: impl FnOnce(&[(&Table, &Bags<'_>)]) -> R,
    ) -> R {
        let column = |feature| Vec::from_iter(batch.iter().map(|each| each.ids[feature]));
        let columns = Vec::from_iter((0..FEATURES).map(column));
        let bags = Vec::from_iter(columns.iter().map(|ids| Bags::singletons(ids)));
        work(&Vec::from_iter(self.tables.iter().zip(&bags)))
    }

    /// The log odds of one impression's `rows`. It leaves the sum of those rows in `sums`.
    fn logit(&self, rows: &[f32], sums: &mut [f32]) -> f32 {
        sums.fill(0.0);
        let mut pairs = 0.0;
        for row in rows.chunks_exact(self.dim) {
            // The sums so far pair this row with each earlier one.
            pairs += row[1..]
                .iter()
                .zip(&sums[1..])
                .map(|(a, b)| a * b)
                .sum::<f32>();
            sums.iter_mut()
                .zip(row)
                .for_each(|(sum, value)| *sum += value);
        }
        self.bias + sums[0] + pairs
    }

    /// The number of rows in all tables.
    pub fn rows(&self) -> usize {
        let snapshot = self.store.snapshot();
        self.tables.iter().map(|table| snapshot.len(table)).sum()
    }

    /// A digest of every table's ids and rows.
    pub fn digest(&self) -> Result<Digest> {
        let snapshot = self.store.snapshot();
        let tables: Result<Vec<_>, _> = self
            .tables
            .iter()
            .map(|table| snapshot.export(table))
            .collect();
        let bytes = tables?.into_iter().flat_map(|(ids, rows)| {
            let ids = ids.into_iter().flat_map(u64::to_le_bytes);
            ids.chain(rows.into_iter().flat_map(f32::to_le_bytes))
        });
        Ok(Digest::of_bytes(bytes))
    }
}
