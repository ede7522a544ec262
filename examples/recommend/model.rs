//! Matrix factorisation with biases. A row is a bias and then factors.
//!
//! It works on ratings less their mean, in standard deviations, so its settings suit any scale.

use anyhow::Result;
use tensorhold::embedding::{
    EmbeddingStore, Init, Metric, Optimizer, StoreSnapshot, StoreWriter, Table, TableConfig,
    Transport,
};
use tensorhold::ndarray::{Array2, ArrayView1, Zip};

use crate::digest::Digest;
use crate::ratings::Rating;
use crate::settings::Settings;

pub struct Model {
    users: Table,
    items: Table,
    regularisation: f32,
    mean: f64,
    deviation: f64,
    /// The lowest rating and the highest.
    range: [f64; 2],
}

/// Summed in order, so that its bits are the same everywhere.
fn score(user: ArrayView1<'_, f32>, item: ArrayView1<'_, f32>) -> f32 {
    let factors = user.iter().zip(item).skip(1);
    factors.fold(user[0] + item[0], |sum, (user, item)| sum + user * item)
}

/// The users, and the items.
pub fn ids<'a>(ratings: impl IntoIterator<Item = &'a Rating>) -> (Vec<u64>, Vec<u64>) {
    ratings
        .into_iter()
        .map(|rating| (rating.user, rating.item))
        .unzip()
}

const TABLES: [&str; 2] = ["users", "items"];

pub fn add_tables(store: EmbeddingStore, settings: &Settings) -> Result<EmbeddingStore> {
    let config = TableConfig::new(settings.dim.into())
        .init(Init::Normal(0.0, 0.03))
        .optimizer(Optimizer::adagrad(settings.lr).initial_accumulator(1.0));
    for name in TABLES {
        store.add_table(name, config.clone())?;
    }
    Ok(store)
}

impl Model {
    /// `table` finds one by its name, in a store or in a follower.
    pub fn new(
        settings: &Settings,
        training: &[Rating],
        table: impl Fn(&str) -> tensorhold::Result<Table>,
    ) -> Result<Self> {
        let [users, items] = TABLES.map(table);
        let (values, count) = (
            training.iter().map(|rating| f64::from(rating.value)),
            training.len() as f64,
        );
        let mean = values.clone().sum::<f64>() / count;
        let variance = values
            .clone()
            .map(|value| (value - mean) * (value - mean))
            .sum::<f64>()
            / count;
        Ok(Self {
            users: users?,
            items: items?,
            regularisation: settings.regularisation,
            mean,
            deviation: variance.sqrt().max(f64::MIN_POSITIVE),
            range: values.fold([mean; 2], |[low, high], value| {
                [low.min(value), high.max(value)]
            }),
        })
    }

    /// Gets these rows from the ranks that hold them.
    pub fn fetch(
        &self,
        store: &EmbeddingStore,
        world: &mut dyn Transport,
        users: &[u64],
        items: &[u64],
    ) -> Result<StoreSnapshot> {
        Ok(store.fetch_across(world, [(&self.users, users), (&self.items, items)])?)
    }

    /// Commits the gradients of one worker's `ratings`.
    pub fn learn(&self, mut writer: StoreWriter, ratings: &[Rating]) -> Result<()> {
        let (user_ids, item_ids) = ids(ratings);
        let mut users = writer.lookup(&self.users, &user_ids)?;
        let mut items = writer.lookup(&self.items, &item_ids)?;

        // Each row becomes its gradient.
        Zip::from(users.rows_mut())
            .and(items.rows_mut())
            .and(ratings)
            .for_each(|mut user, mut item, rating| {
                let target = (f64::from(rating.value) - self.mean) / self.deviation;
                let error = score(user.view(), item.view()) - target as f32;
                for (column, (user, item)) in user.iter_mut().zip(&mut item).enumerate() {
                    let slopes = if column == 0 {
                        [1.0; 2]
                    } else {
                        [*item, *user]
                    };
                    *user = error * slopes[0] + self.regularisation * *user;
                    *item = error * slopes[1] + self.regularisation * *item;
                }
            });

        writer.push(&self.users, &user_ids, users.view())?;
        writer.push(&self.items, &item_ids, items.view())?;
        Ok(writer.commit()?)
    }

    /// The `count` items that `user` would rate highest, apart from those that they have `rated`.
    pub fn best(
        &self,
        snapshot: &StoreSnapshot,
        user: u64,
        rated: &[u64],
        count: usize,
    ) -> Result<Vec<u64>> {
        // The user's bias is the same for all items. A 1 in its place adds each item's own.
        let mut query = snapshot.lookup(&self.users, &[user])?;
        query[[0, 0]] = 1.0;
        Ok(snapshot
            .top_k(&self.items, query.view(), count, Metric::Dot, &[rated])?
            .of(0)
            .0
            .into())
    }

    /// Those of `items` that have been trained.
    pub fn known(&self, snapshot: &StoreSnapshot, items: &[u64]) -> Vec<u64> {
        items
            .iter()
            .copied()
            .filter(|&item| snapshot.contains(&self.items, item))
            .collect()
    }

    /// The rating that `user` would give each of `items`. An unknown user or item has a row of zeros.
    pub fn predict(&self, snapshot: &StoreSnapshot, user: u64, items: &[u64]) -> Result<Vec<f64>> {
        let (user, items) = (
            snapshot.lookup(&self.users, &[user])?,
            snapshot.lookup(&self.items, items)?,
        );
        Ok(items
            .outer_iter()
            .map(|item| self.rating(user.row(0), item))
            .collect())
    }

    fn rating(&self, user: ArrayView1<'_, f32>, item: ArrayView1<'_, f32>) -> f64 {
        self.mean + self.deviation * f64::from(score(user, item))
    }

    /// The root mean square error, of predictions that are kept within the range of the ratings.
    pub fn error(&self, snapshot: &StoreSnapshot, ratings: &[Rating]) -> Result<f64> {
        let mut squares = 0.0;
        for ratings in ratings.chunks(4096) {
            let (users, items) = ids(ratings);
            let (users, items) = (
                snapshot.lookup(&self.users, &users)?,
                snapshot.lookup(&self.items, &items)?,
            );
            Zip::from(users.rows())
                .and(items.rows())
                .and(ratings)
                .for_each(|user, item, rating| {
                    let predicted = self.rating(user, item).clamp(self.range[0], self.range[1]);
                    squares += (predicted - f64::from(rating.value)).powi(2);
                });
        }
        Ok((squares / ratings.len() as f64).sqrt())
    }
}

/// Of every table's ids and rows, which `export` gives.
pub fn digest(
    snapshot: &StoreSnapshot,
    export: impl FnMut(&Table) -> tensorhold::Result<(Vec<u64>, Array2<f32>)>,
) -> Result<Digest> {
    let tables: Result<Vec<_>, _> = snapshot.tables().map(export).collect();
    Ok(Digest::of_bytes(tables?.into_iter().flat_map(
        |(ids, rows)| {
            (ids.into_iter().flat_map(u64::to_le_bytes))
                .chain(rows.into_iter().flat_map(f32::to_le_bytes))
        },
    )))
}
