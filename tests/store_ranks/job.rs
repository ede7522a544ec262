//! A training run that uses every setting, in one process or on ranks. A worker's calls follow from the step's number.

use std::collections::BTreeMap;

use tensorhold::Result;
use tensorhold::embedding::{
    Bags, DType, EmbeddingStore, EvictBy, Init, NextStep, Optimizer, StepReport, StoreSnapshot,
    TableConfig, Transport,
};

#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub seed: u64,
    pub workers: u64,
    /// The most ids that a worker pushes to a table.
    pub ids: usize,
}

pub const JOB: Job = Job {
    seed: 1,
    workers: 6,
    ids: 100,
};

/// The bits of each row, by table and id.
pub type Rows = BTreeMap<(String, u64), Vec<u32>>;

pub fn rows(snapshot: &StoreSnapshot) -> Rows {
    let mut all = Rows::new();
    for table in snapshot.tables() {
        let (ids, rows) = snapshot.export(table).unwrap();
        for (id, row) in ids.into_iter().zip(rows.outer_iter()) {
            all.insert(
                (table.name().into(), id),
                row.iter().map(|value| value.to_bits()).collect(),
            );
        }
    }
    all
}

/// The rows of all `ranks`, of which no two may have the same.
pub fn together(ranks: impl IntoIterator<Item = Rows>) -> Rows {
    let mut all = Rows::new();
    for (id, row) in ranks.into_iter().flatten() {
        assert!(all.insert(id, row).is_none());
    }
    all
}

impl Job {
    pub fn add_tables(self, store: EmbeddingStore) -> Result<EmbeddingStore> {
        let adam = TableConfig::new(3)
            .optimizer(Optimizer::adam(0.1))
            .init(Init::Normal(0.1, 0.3));
        store.add_table("users", adam.clone().dtype(DType::F16).evict_idle(3))?;
        let items = TableConfig::new(16)
            .dtype(DType::BF16)
            .admit_after(3)
            .max_rows(128);
        store.add_table("items", items.optimizer(Optimizer::rowwise_adagrad(0.1)))?;
        store.add_table(
            "wide",
            TableConfig::new(64).optimizer(Optimizer::adagrad(0.1)),
        )?;
        // Most ranks see no gradient for it, and must count Adam's steps all the same.
        store.add_table("rare", adam)?;
        Ok(store)
    }

    pub fn on_a_rank(self, transport: &dyn Transport) -> Result<EmbeddingStore> {
        self.add_tables(EmbeddingStore::sharded(self.seed, transport)?)
    }

    /// The reports and the rows of one process.
    pub fn alone(self, steps: u64) -> Result<(Vec<StepReport>, Rows)> {
        let store = self.add_tables(EmbeddingStore::new(self.seed))?;
        let step = |_| {
            (0..self.workers).try_for_each(|worker| self.work(&store, worker))?;
            self.next_step(&store)?.take()
        };
        Ok((
            (0..steps).map(step).collect::<Result<_>>()?,
            rows(&store.snapshot()),
        ))
    }

    /// Fetches and commits for this rank's workers. They are dealt out in turn, so keys are not in rank order.
    pub fn commit(self, store: &EmbeddingStore, transport: &mut dyn Transport) -> Result<()> {
        let workers = (transport.rank() as u64..self.workers).step_by(transport.size());
        let snapshot = store.snapshot();
        let ids = workers
            .clone()
            .flat_map(|worker| snapshot.tables().zip(self.ids(snapshot.step(), worker)));
        let ids = Vec::from_iter(ids);
        store.fetch_across(transport, ids.iter().map(|(table, ids)| (*table, &ids[..])))?;
        workers
            .into_iter()
            .try_for_each(|worker| self.work(store, worker))
    }

    pub fn go_to(
        self,
        step: u64,
        store: &EmbeddingStore,
        transport: &mut dyn Transport,
    ) -> Result<Vec<StepReport>> {
        let take = |_| {
            self.commit(store, transport)?;
            self.next_step(store)?.across(transport).take()
        };
        (store.snapshot().step()..step).map(take).collect()
    }

    /// Changes the tables, if this step does so. It comes after the step's commits.
    fn next_step(self, store: &EmbeddingStore) -> Result<NextStep<'_>> {
        let change = |name, change: &dyn Fn(TableConfig) -> TableConfig| {
            let table = store.table(name)?;
            store.reconfigure(&table, change(store.config(&table)?))
        };
        match store.snapshot().step() {
            4 => {
                change("wide", &|config| {
                    config.max_rows(self.ids).evict_by(EvictBy::Frequency)
                })?;
                change("users", &|config| config.frozen(true))?;
            }
            5 => {
                change("items", &|config| {
                    config
                        .dtype(DType::F32)
                        .optimizer(Optimizer::ftrl(0.1).l1(0.1))
                })?;
                store.restart_optimizer(&store.table("wide")?)?;
            }
            6 => {
                change("users", &|config| config.frozen(false).admit_after(2))?;
                store.drop_table(&store.table("rare")?)?;
                store.add_table("rare", TableConfig::new(5).optimizer(Optimizer::adamw(0.1)))?;
            }
            8 => {
                change("items", &|config| config.max_rows(5).admit_after(1))?;
                return Ok(store.next_step().as_a_load());
            }
            _ => {}
        }
        Ok(store.next_step())
    }

    fn ids(self, step: u64, worker: u64) -> [Vec<u64>; 4] {
        let mut random = fastrand::Rng::with_seed(self.seed ^ step << 32 ^ worker << 48);
        let range = 4 * self.ids as u64;
        [
            (self.ids, range),
            (self.ids, range),
            (self.ids, range),
            (usize::from(worker == 0), 4),
        ]
        .map(|(most, range)| {
            let count = random.usize(..=most);
            (0..count)
                .map(|_| random.u64(..range).min(random.u64(..range)).wrapping_sub(2))
                .collect()
        })
    }

    /// Commits twice under one key.
    fn work(self, store: &EmbeddingStore, worker: u64) -> Result<()> {
        let (snapshot, mut first, mut second) =
            (store.snapshot(), store.writer(worker), store.writer(worker));
        for (table, ids) in snapshot.tables().zip(self.ids(snapshot.step(), worker)) {
            let (edited, rest) = ids.split_at(ids.len() / 8);
            first.assign(
                table,
                edited,
                (first.lookup(table, edited)? + worker as f32).view(),
            )?;
            first.push(table, rest, (first.lookup(table, rest)? - 0.3).view())?;

            let offsets = Vec::from_iter((0..ids.len()).step_by(3));
            let weights = Vec::from_iter(ids.iter().map(|id| (id % 7) as f32 / 3.0 - 1.0));
            let bags = Bags::new(&ids, &offsets)?.weighted(&weights)?.mean();
            let gradients = second.pool(table, &bags)? - snapshot.pool(table, &bags)? * 0.7;
            second.assign_keeping_state(
                table,
                &rest[..rest.len() / 8],
                first.lookup(table, &rest[..rest.len() / 8])?.view(),
            )?;
            second.remove(table, &edited[edited.len() / 2..])?;
            second.push_pooled(table, &bags, gradients.view())?;
        }
        first.commit().and_then(|()| second.commit())
    }
}
