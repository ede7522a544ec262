//! A training run that uses every setting, and whose commits follow from the step's number alone.

#![allow(dead_code)] // Each program that includes this uses a part.

use std::path::Path;

use tensorhold::embedding::{
    DType, EmbeddingStore, EvictBy, Init, Optimizer, StoreFolder, StoreSnapshot, Table, TableConfig,
};
use tensorhold::ndarray::{Array2, arr1};
use tensorhold::{Result, Snapshot};

/// How many ids a step pushes to each table.
#[derive(Clone, Copy)]
pub struct Run(pub usize);

impl Run {
    pub fn start(self) -> Result<EmbeddingStore> {
        let store = EmbeddingStore::new(u64::MAX - 1);
        let users = TableConfig::new(3)
            .dtype(DType::F16)
            .init(Init::Normal(0.1, 0.3))
            .evict_idle(6);
        store.add_table(
            "users",
            users.optimizer(Optimizer::adam(0.1 + 0.2).betas(0.8, 0.9).epsilon(1e-7)),
        )?;
        let most = self.0.max(64);
        let items = TableConfig::new(16)
            .dtype(DType::BF16)
            .admit_after(3)
            .max_rows(most)
            .max_waiting(2 * most);
        store.add_table(
            "../items \"é\"\r\n",
            items.optimizer(Optimizer::rowwise_adagrad(0.1).max_gradient_norm(1.0)),
        )?;
        Ok(store)
    }

    pub fn step(self, store: &EmbeddingStore) -> Result<()> {
        let step = store.snapshot().step();
        if step == 4 {
            let optimizer = Optimizer::adagrad(0.1)
                .weight_decay(0.01)
                .initial_accumulator(0.5);
            store.add_table("late", TableConfig::new(8).optimizer(optimizer))?;
            store.add_table("idle", TableConfig::new(1).init(Init::Zeros))?;
        }
        let (mut random, mut writer) = (fastrand::Rng::with_seed(step), store.writer(0));
        for table in store.snapshot().tables().take(3) {
            let mut ids = |count| {
                Vec::from_iter((0..count).map(|_| random.u64(..3 * self.0 as u64).wrapping_sub(2)))
            };
            let (pushed, removed, assigned) = (ids(self.0), ids(self.0 / 8), ids(2));
            writer.remove(table, &removed)?;
            writer.assign(
                table,
                &assigned,
                Array2::from_elem((2, table.dim()), 0.3).view(),
            )?;
            let gradients = writer.lookup(table, &pushed)? - (step % 5) as f32;
            writer.push(table, &pushed, gradients.view())?;
            if step % 7 == 2 {
                store.set_learning_rate(table, 0.7 / step as f64)?;
            }
        }
        writer.commit()?;
        match step % 4 {
            2 => store.step_with(Snapshot::from_iter([(
                "w",
                arr1(&[step as f32, 1.0]).into(),
            )]))?,
            _ => store.step()?,
        };
        Ok(())
    }

    /// Like [`go_to`](Self::go_to), for a run in which some steps are loads, and whose tables change.
    pub fn go_changing_to(self, last: u64, store: &EmbeddingStore) -> Result<()> {
        (store.snapshot().step() + 1..=last).try_for_each(|step| {
            match step % 4 {
                2 => store.next_step().as_a_load().take().map(drop)?,
                _ => self.step(store)?,
            }
            self.change_tables(step, store)
        })
    }

    /// From step 6 on, it changes some table after most steps. A save then has settings that no step has taken up.
    fn change_tables(self, step: u64, store: &EmbeddingStore) -> Result<()> {
        let (snapshot, mut random) = (store.snapshot(), fastrand::Rng::with_seed(!step));
        let table = snapshot
            .tables()
            .nth(random.usize(..3))
            .filter(|_| step > 5);
        let Some((table, config)) = table.map(|table| (table, store.config(table))) else {
            return Ok(());
        };
        let (config, most) = (config?, random.usize(self.0 / 2..2 * self.0));
        let optimizers = [
            Optimizer::ftrl(0.1).l1(0.5).l2(0.1).beta(0.5),
            Optimizer::adamw(0.01),
            Optimizer::adam(0.02).dense_epsilon(true),
            Optimizer::sgd(0.01).momentum(0.5).nesterov(true),
        ];
        let config = match step % 9 {
            0 => config.max_rows(most).evict_by(EvictBy::Frequency),
            1 => config.optimizer(optimizers[random.usize(..4)]),
            2 | 6 => config.clone().frozen(!config.frozen),
            3 => config
                .admit_after(random.u32(1..4))
                .evict_idle(random.u64(2..8)),
            4 => config.dtype([DType::F32, DType::F16, DType::BF16][random.usize(..3)]),
            5 => return store.restart_optimizer(table),
            7 if table.name() != "late" => {
                store.drop_table(table)?;
                return store.add_table(table.name(), config).map(drop);
            }
            _ => config,
        };
        store.reconfigure(table, config)
    }

    /// Trains a new store, and saves each of `steps` in place of any other run. Returns their digests too.
    pub fn save_steps(
        self,
        path: &Path,
        steps: impl IntoIterator<Item = u64>,
    ) -> Result<(EmbeddingStore, StoreFolder, Vec<u64>)> {
        let (store, mut folder, mut digests) = (
            self.start()?,
            StoreFolder::open(path)?.overwrite(true),
            Vec::new(),
        );
        for step in steps {
            self.go_to(step, &store)?;
            folder.save_with(&store.snapshot(), [("saved at", step.to_string())])?;
            digests.push(digest(&store.snapshot()));
        }
        Ok((store, folder, digests))
    }

    pub fn go_to(self, step: u64, store: &EmbeddingStore) -> Result<()> {
        (store.snapshot().step()..step).try_for_each(|_| self.step(store))
    }
}

/// A hash of all that a reader can see.
pub fn digest(snapshot: &StoreSnapshot) -> u64 {
    digest_of(snapshot, snapshot.tables().collect())
}

/// The same, with its `tables` in this order.
pub fn digest_of(snapshot: &StoreSnapshot, tables: Vec<&Table>) -> u64 {
    let mut words = vec![snapshot.step()];
    for table in tables {
        let (ids, rows) = snapshot.export(table).unwrap();
        assert_eq!(ids.len(), snapshot.len(table));
        words.extend(table.name().bytes().map(u64::from).chain(ids));
        words.extend(rows.iter().map(|value| u64::from(value.to_bits())));
    }
    let dense = snapshot.dense().into_iter().flat_map(Snapshot::iter);
    let dense = dense
        .filter_map(|(_, tensor)| tensor.view::<f32>().ok())
        .flatten();
    words.extend(dense.map(|value| u64::from(value.to_bits())));
    words.into_iter().fold(0, |hash: u64, word| {
        (hash.rotate_left(5) ^ word).wrapping_mul(0x517c_c1b7_2722_0a95)
    })
}
