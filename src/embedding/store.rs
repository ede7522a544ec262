//! The store: one cell with the published state, the pending commits, and the right to step.
//!
//! A step takes the [`Stepper`] out of the store, so no other step can run until it is put back. It
//! takes the commits before it loads the state, so the state has every table that they name. It
//! publishes with a compare-and-swap on the cell, as the calls on [tables](super::tables) and a
//! fetch do, and each of these changes only its own part of whichever state it replaces.

use std::fmt;
use std::sync::Arc;

use super::commit::{Commit, Pending, StoreWriter};
use super::placement::Placement;
use super::read::StoreSnapshot;
use super::state::State;
use super::step::{Choices, Evicted, Peers, StepReport, Stepper};
use super::threads::{SharedThreads, Threads};
use super::versions::{Step, Timeline};
use crate::error::{Error, Result};
use crate::sync::{self, ArcCell, SchedulingPoint, Slot};

/// Tables of rows by 64-bit id, which writers train while snapshots serve them.
///
/// The same seed and the same commits give the same bits, on any number of threads. The
/// [module](crate::embedding) has an example.
pub struct EmbeddingStore {
    state: ArcCell<State>,
    pending: Arc<Pending>,
    /// The right to step, with the state that only steps use. It is absent while a step runs.
    stepper: Slot<Stepper>,
    pub(super) placement: Placement,
    threads: SharedThreads,
    point: SchedulingPoint,
}

impl EmbeddingStore {
    /// A store with no table. `seed` decides initial rows and stochastic rounding.
    pub fn new(seed: u64) -> Self {
        let (timeline, lease) = Timeline::new(Step::ZERO);
        Self::starting_from(timeline, State::empty(lease, seed))
    }

    /// A store that starts at `state`, whose lease must be the newest on `timeline`.
    pub(super) fn starting_from(timeline: Timeline, state: State) -> Self {
        Self {
            placement: state.placement,
            pending: Pending::new().into(),
            stepper: Slot::new(Some(Stepper::new(timeline, &state.tables))),
            state: ArcCell::new(state),
            threads: SharedThreads::rayon(),
            point: SchedulingPoint::new(),
        }
    }

    /// Shares the store's large calls among these `threads`, in place of the current rayon pool.
    /// Those calls are a step, and a writer's `pool_many` and `push_many`.
    #[must_use]
    pub fn with_threads(self, threads: impl Threads) -> Self {
        Self {
            threads: SharedThreads::new(threads),
            ..self
        }
    }

    /// Opens a writer on the newest step.
    ///
    /// `key` names the logical worker, and decides where its commit comes in a step's sums. Writers
    /// may share one, and then count in the order of their commits.
    ///
    /// **Progress:** lock-free, O(1).
    pub fn writer(&self, key: u64) -> StoreWriter {
        StoreWriter::new(
            key,
            self.snapshot(),
            self.pending.clone(),
            self.threads.clone(),
        )
    }

    /// The newest step of all tables.
    ///
    /// **Progress:** lock-free, O(1).
    pub fn snapshot(&self) -> StoreSnapshot {
        StoreSnapshot(self.cell().load())
    }

    /// Asks Linux to put the tables back on huge pages, which it can do from version 6.1 on. While
    /// a forked process lives, the system splits each huge page that a step writes to, and large
    /// steps are then slower.
    ///
    /// **Not lock-free:** it waits for the system to copy those pages, and so does a thread that
    /// touches the one being copied.
    pub fn regain_huge_pages(&self) {
        let storages = Vec::from_iter(
            self.snapshot()
                .0
                .tables
                .iter()
                .map(|state| state.storage.clone()),
        );
        let maps = storages
            .iter()
            .flat_map(|storage| storage.waiting.iter().chain([&storage.rows]));
        maps.for_each(|map| map.regain_huge_pages());
    }

    /// Drops the commits that are pending, with their assignments and removals. Those that a
    /// running step has taken are not dropped. To drop a bad batch, use
    /// [`discard_gradients`](Self::discard_gradients).
    ///
    /// **Progress:** lock-free.
    pub fn discard_pending(&self) {
        self.pending.discard();
    }

    /// Drops the gradients of the pending commits, and keeps their assignments and removals in
    /// order. Across ranks it also forgets the calls that writers have had refused. Commits that a
    /// running step has taken stay as they are.
    ///
    /// **Progress:** lock-free; it starts again only if another call has changed the pending
    /// commits.
    /// **Linearizes** at the compare-and-swap that replaces them, so a step never misses an edit.
    pub fn discard_gradients(&self) {
        self.pending.discard_gradients();
    }

    /// The cell that holds the published state. A user's loom model may switch threads here.
    pub(super) fn cell(&self) -> &ArcCell<State> {
        self.point.reach();
        &self.state
    }

    /// Applies `change` to a copy of the current state, and publishes the result with a
    /// compare-and-swap. If another thread has published first, `change` runs again on the new
    /// state.
    pub(super) fn transition<R>(&self, change: impl Fn(&mut State) -> Result<R>) -> Result<R> {
        self.state.try_edit(&self.point, change)
    }
}

/// What a step has taken from the store: the stepper and the pending commits. Dropping it puts back
/// the stepper and any commits that were not applied, even if rayon panics.
pub(super) struct Running<'a> {
    store: &'a EmbeddingStore,
    stepper: Option<Stepper>,
    /// The commits that the step took. The list is cleared once they have been applied.
    commits: Vec<Arc<Commit>>,
}

impl<'a> Running<'a> {
    /// Takes the stepper, and then the pending commits. Fails if another step is running.
    pub(super) fn begin(store: &'a EmbeddingStore) -> Result<Self> {
        store.point.reach();
        let (what, reason, table) = ("store", "another step is running", None);
        let stepper = store.stepper.take().ok_or(Error::Busy {
            what,
            reason,
            table,
        })?;
        let (stepper, commits) = (Some(stepper), store.pending.take());
        Ok(Self {
            store,
            stepper,
            commits,
        })
    }

    pub(super) fn commits(&self) -> &[Arc<Commit>] {
        &self.commits
    }

    /// Applies the commits that were taken, together with `others` that the caller gave or other
    /// ranks sent. Publishes the result, provided that any `peers` have succeeded too. `state` must
    /// have been loaded after [`begin`](Self::begin).
    pub(super) fn finish(
        &mut self,
        state: sync::Arc<State>,
        others: Vec<Arc<Commit>>,
        choices: Choices,
        peers: Option<&mut dyn Peers>,
    ) -> Result<(StepReport, Evicted)> {
        let mut commits = others;
        commits.splice(..0, self.commits.iter().cloned());
        commits.sort_by_key(|commit| commit.key);
        let stepper = self.stepper.as_mut().expect("it is taken only by the drop");
        let stepped = sync::with_enough_stack(|| {
            stepper.step(&state, &commits, &choices, &self.store.threads, peers)
        })?;
        self.commits.clear();
        self.store.transition(|state| {
            state.lease = stepped.lease.clone();
            state.dense = choices.dense.clone().or(state.dense.take());
            state.fetched = None;
            for visit in &stepped.tables {
                (state.tables).advance(visit.number, &visit.progress, visit.storage.as_ref());
            }
            Ok(())
        })?;
        drop((state, commits));
        stepper.dropped_maps.free();
        Ok((stepped.report, stepped.evicted))
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if !self.commits.is_empty() {
            self.store
                .pending
                .give_back(std::mem::take(&mut self.commits));
        }
        self.store.point.reach();
        self.stepper
            .take()
            .into_iter()
            .for_each(|stepper| self.store.stepper.put(stepper));
    }
}

impl fmt::Debug for EmbeddingStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (newest, mut store) = (self.snapshot(), f.debug_struct("EmbeddingStore"));
        store
            .field("seed", &newest.0.seed)
            .field("newest", &newest)
            .finish()
    }
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use super::*;
    use crate::embedding::{Bags, DType, Optimizer, TableConfig};
    use crate::rows::kernel::instruction_sets;

    #[test]
    fn a_step_gives_the_same_bits_on_every_instruction_set() {
        let optimizers = [
            Optimizer::rowwise_adagrad(0.1).max_gradient_norm(1.0),
            Optimizer::adam(0.1),
            Optimizer::adamw(0.1),
            Optimizer::sgd(0.1).momentum(0.9).nesterov(true),
            Optimizer::ftrl(0.1).l1(0.3).l2(0.1),
        ];
        let shapes = [
            (3, DType::F32),
            (16, DType::F32),
            (64, DType::F32),
            (223, DType::F32),
            (45, DType::F16),
            (48, DType::BF16),
        ];
        let bags = Bags::new(&[1, 2, 1, 3, 1], &[0, 3])
            .and_then(|bags| bags.weighted(&[0.3; 5]))
            .unwrap();
        for (optimizer, (dim, dtype)) in optimizers
            .into_iter()
            .flat_map(|optimizer| shapes.map(|shape| (optimizer, shape)))
        {
            let train = |arch| -> Result<_> {
                let store = EmbeddingStore::new(1);
                let stepper = store.stepper.take().map(|stepper| stepper.with_arch(arch));
                store.stepper.put(stepper.expect("no step is running"));
                let table = store.add_table(
                    "items",
                    TableConfig::new(dim).dtype(dtype).optimizer(optimizer),
                )?;
                for key in 0..6 {
                    let mut writer = store.writer(key);
                    writer.push_pooled(
                        &table,
                        &bags,
                        (writer.pool(&table, &bags)? - 0.7).view(),
                    )?;
                    writer.commit()?;
                    if key % 2 == 1 {
                        store.step()?;
                    }
                }
                store.snapshot().export(&table)
            };
            let results = Vec::from_iter(
                instruction_sets()
                    .into_iter()
                    .map(|arch| train(arch).unwrap()),
            );
            assert!(
                results.iter().all(|rows| *rows == results[0]),
                "{optimizer:?}, {dim} of {dtype:?}"
            );
        }
    }
}
