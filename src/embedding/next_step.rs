//! The calls that take a step, and the builder for a step's options.

use std::fmt;

use super::gradients::Gradients;
use super::placement::Placement;
use super::savable;
use super::step::{Choices, Evicted, StepReport};
use super::store::{EmbeddingStore, Running};
use crate::error::Result;
use crate::holder::Snapshot;
use crate::ranks::Transport;

/// The choices for one [step](EmbeddingStore::step), from [`next_step`](EmbeddingStore::next_step).
///
/// ```
/// use tensorhold::embedding::{EmbeddingStore, TableConfig};
/// use tensorhold::ndarray::Array2;
///
/// let store = EmbeddingStore::new(1);
/// let items = store.add_table("items", TableConfig::new(4).max_rows(2))?;
/// let mut writer = store.writer(0);
/// writer.push(&items, &[7, 8, 9], Array2::ones((3, 4)).view())?;
/// writer.commit()?;
///
/// let (report, evicted) = store.next_step().take_listing_evicted()?;
/// assert_eq!((report.evicted, evicted.of(&items)), (1, &[7][..]));
/// # Ok::<(), tensorhold::Error>(())
/// ```
#[must_use = "no step is taken until `take`"]
pub struct NextStep<'a> {
    store: &'a EmbeddingStore,
    transport: Option<&'a mut dyn Transport>,
    choices: Choices,
}

impl EmbeddingStore {
    /// Applies the pending commits and publishes the result, for all tables at once.
    ///
    /// New settings come first, and then assignments and removals. Then each id's gradients are
    /// summed, and the optimiser runs once for its row. Eviction comes last. With no commit it
    /// still counts as a step.
    ///
    /// **Progress:** a small step stays on this thread and waits for nothing. A large one **waits**
    /// for the store's [threads](Self::with_threads), which by default are the current rayon pool.
    /// Meanwhile this thread may run the pool's other jobs, so none of those may wait for a step,
    /// or retry one until it succeeds.
    /// **Takes effect** at three instants: it takes the commits, reads the settings and the
    /// learning rates, and publishes. A commit that comes after the first instant is in the next
    /// step.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`](crate::Error::Busy) at once if another step is running,
    /// [`Error::NotFiniteEmbedding`](crate::Error::NotFiniteEmbedding) if a row or its optimiser's
    /// state would overflow, or [`Error::Exhausted`](crate::Error::Exhausted). Nothing is
    /// published, and the commits stay pending: [discard their gradients](Self::discard_gradients),
    /// or lower the rate and step again. [`Error::Invalid`](crate::Error::Invalid) for a store that
    /// spans ranks, which needs [`step_across`](Self::step_across).
    ///
    /// # Panics
    ///
    /// If rayon cannot start its global pool. The store is then as after an error.
    pub fn step(&self) -> Result<StepReport> {
        self.next_step().take()
    }

    /// Like [`step`](Self::step), and publishes a holder's snapshot with the rows. Readers then get
    /// the model's [`dense`](super::StoreSnapshot::dense) weights and its rows from one step. Later
    /// steps keep them until they are given others.
    ///
    /// # Errors
    ///
    /// As for `step`, and `dense` is not attached. Also [`Error::Invalid`](crate::Error::Invalid)
    /// for weights that could not be saved: a tensor of text, one named `__metadata__` or with over
    /// 1,024 axes, over 100,000 tensors, or over 8 MiB of names and shapes.
    pub fn step_with(&self, dense: Snapshot) -> Result<StepReport> {
        self.next_step().with_dense(dense).take()
    }

    /// A [`step`](Self::step) of a [`sharded`](Self::sharded) store, with the commits of all ranks.
    /// It takes effect on all or on none, and the report counts all. Any `dense` weights are
    /// attached on this rank, as by [`step_with`](Self::step_with).
    ///
    /// **Not lock-free:** it is collective, and waits for all ranks. A large step also waits for
    /// the store's threads.
    ///
    /// # Errors
    ///
    /// All ranks get the same error, and each keeps its commits until its
    /// [`discard_gradients`](Self::discard_gradients) or
    /// [`discard_pending`](Self::discard_pending).
    ///
    /// - [`Error::Rank`](crate::Error::Rank), with the lowest rank that has an error of
    ///   `step_with`, or a writer that has had a call refused since the last discard. A store of
    ///   one rank gives its errors as `step` does.
    /// - [`Error::Invalid`](crate::Error::Invalid) if the ranks differ in their call, seed, step,
    ///   tables, settings or learning rates, or if two have a commit with one key.
    ///
    /// An error of the transport's own may reach only some ranks.
    pub fn step_across(
        &self,
        transport: &mut dyn Transport,
        dense: Option<Snapshot>,
    ) -> Result<StepReport> {
        let mut step = self.next_step().across(transport);
        step.choices.dense = dense;
        step.take()
    }

    /// Begins to describe a step that is given gradients, is a load, or lists the ids which it
    /// evicts.
    pub fn next_step(&self) -> NextStep<'_> {
        NextStep {
            store: self,
            transport: None,
            choices: Choices::default(),
        }
    }
}

impl<'a> NextStep<'a> {
    /// Publishes `dense` weights with it, as [`step_with`](EmbeddingStore::step_with) does.
    pub fn with_dense(mut self, dense: Snapshot) -> Self {
        self.choices.dense = Some(dense);
        self
    }

    /// Also applies these `gradients`, each as if its writer had committed last. If the step fails
    /// they are not left pending.
    pub fn with_gradients(mut self, gradients: impl IntoIterator<Item = Gradients>) -> Self {
        self.choices.gradients.extend(gradients);
        self
    }

    /// Makes it a step of all ranks, as [`step_across`](EmbeddingStore::step_across) is.
    pub fn across(mut self, transport: &'a mut dyn Transport) -> Self {
        self.transport = Some(transport);
        self
    }

    /// Makes it a *load*, which is a step that counts towards no table's `evict_idle`. It is for
    /// commits that put earlier or pretrained weights into any number of tables.
    pub fn as_a_load(mut self) -> Self {
        self.choices.is_load = true;
        self
    }

    /// Takes the step.
    ///
    /// **Progress:** as for [`step`](EmbeddingStore::step), or for `step_across`.
    ///
    /// # Errors
    ///
    /// Those of `step`, `step_with` or `step_across`, according to the choices, and
    /// [`Error::Invalid`](crate::Error::Invalid) for gradients of another store.
    pub fn take(self) -> Result<StepReport> {
        self.run().map(|(report, _)| report)
    }

    /// Like [`take`](Self::take), and also returns the ids whose rows the step evicted.
    ///
    /// # Errors
    ///
    /// As for `take`.
    pub fn take_listing_evicted(mut self) -> Result<(StepReport, Evicted)> {
        self.choices.lists_evicted = true;
        self.run()
    }

    fn run(self) -> Result<(StepReport, Evicted)> {
        let Self {
            store,
            transport,
            choices,
        } = self;
        if let Some(transport) = transport {
            return store.step_with_ranks(transport, choices);
        }
        choices.dense.iter().try_for_each(savable::check_dense)?;
        store.placement.check(Placement::WHOLE)?;
        let mut running = Running::begin(store)?;
        let state = store.cell().load();
        let given = Gradients::commits(&choices.gradients, &state.lease)?;
        running.finish(state, given, choices, None)
    }
}

impl fmt::Debug for NextStep<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut step = f.debug_struct("NextStep");
        step.field("is_load", &self.choices.is_load)
            .finish_non_exhaustive()
    }
}
