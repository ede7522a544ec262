//! The operations on the shipped store.

use std::sync::{Arc, Mutex};

use tensorhold::Result;
use tensorhold::embedding::{
    Bags, EmbeddingStore, EvictBy, Init, NextStep, Optimizer, StoreSnapshot, StoreWriter, Table,
    TableConfig, Threads,
};
use tensorhold::ndarray::{Array2, arr2};

use super::table::floats;
use super::*;
use crate::{Answer, Subject, ToAnswer};

pub struct Real {
    store: EmbeddingStore,
    first: Table,
    second: TableConfig,
    /// Loom sees neither the lock nor the count, and no step of the store's is taken under the lock.
    hands: [Mutex<Option<Arc<StoreSnapshot>>>; 5],
    /// The open writer, and the ids that it has looked up.
    open: Mutex<Option<(StoreWriter, Vec<Id>)>>,
}

/// Claims so many threads, of which only the caller's ever starts.
struct Claimed(usize);

impl Threads for Claimed {
    fn count(&self) -> usize {
        self.0
    }

    fn run(&self, work: &(dyn Fn() + Sync)) {
        work();
    }
}

fn config(setup: &TableSetup) -> TableConfig {
    let rate = rate(Pick(0));
    let mut optimizer = match setup.method {
        Method::Sgd => Optimizer::sgd(rate),
        Method::Adagrad => Optimizer::adagrad(rate),
        Method::RowwiseAdagrad => Optimizer::rowwise_adagrad(rate),
        Method::Adam => Optimizer::adam(rate),
        Method::AdamW => Optimizer::adamw(rate).weight_decay(0),
        Method::Momentum => Optimizer::sgd(rate).momentum(MOMENTUM),
        Method::Ftrl => Optimizer::ftrl(rate).l1(L1),
    };
    if setup.weight_decay {
        optimizer = optimizer.weight_decay(WEIGHT_DECAY);
    }
    if setup.max_gradient_norm {
        optimizer = optimizer.max_gradient_norm(MAX_GRADIENT_NORM);
    }
    let mut config = TableConfig::new(DIM)
        .init(Init::Uniform(INITIAL, INITIAL))
        .optimizer(optimizer);
    config = config.admit_after(u32::from(setup.admit_after.0) + 1);
    if let Some(steps) = setup.evict_idle {
        config = config.evict_idle(u64::from(steps.0) + 1);
    }
    if let Some(rows) = setup.max_rows {
        config = config.max_rows(rows.index() + 1);
    }
    if let Some(ids) = setup.max_waiting {
        config = config.max_waiting(ids.index() + 1);
    }
    if setup.is_by_frequency() {
        config = config.evict_by(EvictBy::Frequency);
    }
    config.frozen(setup.is_frozen())
}

fn ids(picks: impl IntoIterator<Item = Id>) -> Vec<u64> {
    picks.into_iter().map(|pick| IDS[pick.index()]).collect()
}

fn ids_and_rows(rows: &[(Id, Value)]) -> (Vec<u64>, Array2<f32>) {
    let values = Vec::from_iter(rows.iter().map(|(_, value)| value.row()));
    (ids(rows.iter().map(|&(id, _)| id)), arr2(&values))
}

fn call(writer: &mut StoreWriter, table: &Table, call: &Call) -> Result<()> {
    match call {
        Call::Push(rows) => {
            let (ids, rows) = ids_and_rows(rows);
            writer.push(table, &ids, rows.view())
        }
        Call::Assign(rows) => {
            let (ids, rows) = ids_and_rows(rows);
            writer.assign(table, &ids, rows.view())
        }
        Call::AssignKeepingState(rows) => {
            let (ids, rows) = ids_and_rows(rows);
            writer.assign_keeping_state(table, &ids, rows.view())
        }
        Call::PushPooled {
            ids: picks,
            mean,
            gradient,
        } => {
            let (ids, weights) = (
                ids(picks.clone()),
                Vec::from_iter((0..picks.len()).map(bag_weight)),
            );
            let bag = Bags::new(&ids, &[0])?.weighted(&weights)?;
            writer.push_pooled(
                table,
                &if *mean { bag.mean() } else { bag },
                arr2(&[gradient.row()]).view(),
            )
        }
        Call::Remove(picks) => writer.remove(table, &ids(picks.clone())),
        Call::PushMany { examples, pooled } => {
            let ids = [0, 1].map(|feature| ids(examples.iter().map(|example| example[feature].0)));
            let bags = ids.each_ref().map(|ids| Bags::singletons(ids));
            let features = bags.each_ref().map(|bags| (table, bags));
            if *pooled {
                writer.pool_many(&features)?;
            }
            let values = examples.iter().flatten().flat_map(|(_, value)| value.row());
            let gradients = Array2::from_shape_vec((examples.len(), 2 * DIM), values.collect());
            writer.push_many(&features, gradients.unwrap().view())
        }
    }
}

fn read(snapshot: &StoreSnapshot, table: &Table) -> Result<Answer> {
    let (ids, rows) = snapshot.export(table)?;
    for (id, found) in IDS.iter().zip(snapshot.found(table, &IDS)?) {
        assert_eq!(
            [snapshot.contains(table, *id), found],
            [ids.contains(id); 2]
        );
    }
    let rows = ids
        .iter()
        .zip(rows.rows())
        .map(|(id, row)| (id.to_string(), floats(row)));
    let weights = Vec::from_iter((0..IDS.len()).map(bag_weight));
    let sum = snapshot.pool(table, &Bags::new(&IDS, &[0])?.weighted(&weights)?)?;
    let counts = (snapshot.len(table), snapshot.stats(table).waiting);
    Ok((Answer::list(rows), (counts, floats(&sum))).answer())
}

fn take(step: NextStep<'_>) -> Answer {
    let answer = step.take_listing_evicted().map(|(r, evicted)| {
        let counts = vec![
            r.updated, r.admitted, r.assigned, r.removed, r.evicted, r.dropped,
        ];
        let evicted = evicted.iter().flat_map(|(_, ids)| ids).map(u64::to_string);
        (r.step, (counts, Answer::list(evicted)))
    });
    answer.answer()
}

impl Real {
    /// A store with these `threads`, whatever the setup says of its own.
    pub fn with_threads(setup: &Setup, threads: impl Threads) -> Self {
        let store = EmbeddingStore::new(1).with_threads(threads);
        Self {
            first: store.add_table("first", config(&setup.tables[0])).unwrap(),
            store,
            second: config(&setup.tables[1]),
            hands: Default::default(),
            open: Default::default(),
        }
    }

    fn table(&self, number: TableNumber) -> Result<Table> {
        if number.0 == 0 {
            Ok(self.first.clone())
        } else {
            self.store.table("second")
        }
    }

    fn commit(&self, Commit { key, calls }: &Commit) -> Answer {
        let mut writer = self.store.writer(key.0.into());
        let perform = |(table, what): &_| call(&mut writer, &self.table(*table)?, what);
        let answer = Answer::list(calls.iter().map(perform));
        writer.commit().unwrap();
        answer
    }

    fn adjust(&self, table: &Table, max_rows: Option<Pick<9>>) -> Result<()> {
        let config = self.store.config(table)?;
        let adjusted = match max_rows {
            Some(rows) => config.max_rows(rows.index() + 1),
            None => config.clone().frozen(!config.frozen),
        };
        self.store.reconfigure(table, adjusted)
    }

    fn snapshot(&self, hand: Option<Hand>) -> Option<Arc<StoreSnapshot>> {
        match hand {
            Some(hand) => self.hands[hand.index()].lock().unwrap().clone(),
            None => Some(self.store.snapshot().into()),
        }
    }

    fn put(&self, hand: Hand, snapshot: Option<Arc<StoreSnapshot>>) -> Answer {
        let old = std::mem::replace(&mut *self.hands[hand.index()].lock().unwrap(), snapshot);
        drop(old).answer()
    }
}

impl Subject for Real {
    type Model = Model;

    fn new(setup: &Setup) -> Self {
        Self::with_threads(setup, Claimed(setup.threads.index() + 1))
    }

    fn apply(&self, op: &Op) -> Answer {
        let row = |rows: Result<Array2<f32>>| floats(&rows.unwrap());
        match op {
            Op::Commit(commit) => self.commit(commit),
            Op::Step => take(self.store.next_step()),
            Op::Train(commit) => (self.commit(commit), take(self.store.next_step())).answer(),
            Op::Load => take(self.store.next_step().as_a_load()),
            Op::Reconfigure(table, setup) => (self.table(*table))
                .and_then(|table| self.store.reconfigure(&table, config(setup)))
                .answer(),
            Op::Adjust(table, max_rows) => (self.table(*table))
                .and_then(|table| self.adjust(&table, *max_rows))
                .answer(),
            Op::RestartOptimizer(table) => (self.table(*table))
                .and_then(|table| self.store.restart_optimizer(&table))
                .answer(),
            Op::DropTable => (self.table(Pick(1)))
                .and_then(|table| self.store.drop_table(&table))
                .answer(),
            Op::Discard => self.store.discard_pending().answer(),
            Op::DiscardGradients => self.store.discard_gradients().answer(),
            Op::AddTable => self
                .store
                .add_table("second", self.second.clone())
                .map(drop)
                .answer(),
            Op::SetRate(table, pick) => {
                let set = |table| self.store.set_learning_rate(&table, rate(*pick));
                self.table(*table).and_then(set).answer()
            }
            Op::Read(hand) => (self.snapshot(*hand))
                .map(|snapshot| {
                    let absent =
                        || (Answer::list::<()>([]), ((0_u8, 0_u8), floats(&[0.0; DIM]))).answer();
                    let read = |number: TableNumber| {
                        let table = snapshot.tables().nth(number.index());
                        table.map_or_else(absent, |table| read(&snapshot, table).unwrap())
                    };
                    (snapshot.step(), Answer::list(TableNumber::all().map(read)))
                })
                .answer(),
            Op::Get(hand, id) => (self.snapshot(*hand))
                .map(|snapshot| {
                    (
                        snapshot.step(),
                        row(snapshot.lookup(&self.first, &ids([*id]))),
                    )
                })
                .answer(),
            Op::GetSecond(id) => {
                let snapshot = self.store.snapshot();
                let second = snapshot.tables().nth(1);
                second
                    .map(|table| (snapshot.step(), row(snapshot.lookup(table, &ids([*id])))))
                    .answer()
            }
            Op::Ids => Answer::list(
                self.store
                    .snapshot()
                    .ids(&self.first)
                    .unwrap()
                    .iter()
                    .map(u64::to_string),
            ),
            Op::WriterGet(id) => {
                let writer = self.store.writer(0);
                (
                    writer.snapshot().step(),
                    row(writer.lookup(&self.first, &ids([*id]))),
                )
                    .answer()
            }
            Op::Open(picks) => {
                let writer = self.store.writer(0);
                let rows = row(writer.lookup(&self.first, &ids(picks.clone())));
                let answer = (writer.snapshot().step(), rows).answer();
                let old = self.open.lock().unwrap().replace((writer, picks.clone()));
                drop(old);
                answer
            }
            Op::Finish(value, other) => {
                let finish = |(mut writer, picks): (StoreWriter, Vec<Id>)| {
                    let picks = other.map_or(picks, |id| vec![id]);
                    let push = Call::Push(picks.into_iter().map(|id| (id, *value)).collect());
                    let answer = Answer::list([call(&mut writer, &self.first, &push)]);
                    writer.commit().unwrap();
                    answer
                };
                let open = self.open.lock().unwrap().take();
                open.map(finish).answer()
            }
            Op::PoolMany(examples) => {
                let ids =
                    [0, 1].map(|feature| ids(examples.iter().map(|example| example[feature])));
                let bags = ids.each_ref().map(|ids| Bags::singletons(ids));
                let writer = self.store.writer(0);
                let rows = row(writer.pool_many(&bags.each_ref().map(|bags| (&self.first, bags))));
                (writer.snapshot().step(), rows).answer()
            }
            Op::Hold(hand) => self.put(*hand, self.snapshot(None)),
            Op::Release(hand) => self.put(*hand, None),
        }
    }

    /// With no snapshot left, every old version and tombstone must come back.
    fn finish(self) {
        let Self {
            store, hands, open, ..
        } = self;
        drop((hands, open));
        store.discard_pending();
        let settled = (0..100).any(|_| {
            store.step().unwrap();
            let snapshot = store.snapshot();
            snapshot
                .tables()
                .all(|table| snapshot.stats(table).retained == 0)
        });
        assert!(settled, "versions are retained for nobody");
    }
}
