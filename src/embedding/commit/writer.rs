//! One logical worker's reads and gradients.

use std::fmt;
use std::sync::Arc;

use ndarray::{Array2, ArrayView2, ArrayViewMut2};
use pulp::Arch;

use super::changes::{Commit, Edit};
use super::copying::Copying;
use super::pending::Pending;
use super::plans::Plans;
use crate::embedding::bags::Bags;
use crate::embedding::features::{Features, Job};
use crate::embedding::gradients::Gradients;
use crate::embedding::placement::Placement;
use crate::embedding::plan::{Numbering, Push, with_scratch};
use crate::embedding::read::{Reading, StoreSnapshot, into_array, into_new_array};
use crate::embedding::table::{Table, TableSet};
use crate::embedding::threads::{SharedThreads, Team};
use crate::error::{Error, Result};
use crate::rows::kernel::dispatch;
use crate::rows::room;
use crate::sync::{Slot, with_enough_stack};

/// One logical worker's part of a step: it reads rows, and collects gradients until its
/// [`commit`](Self::commit). Dropping it discards them.
///
/// It reads the step that it was opened on, and not its own calls. An id with no row reads as the
/// row that it will start with. A call that is refused leaves the earlier ones as they were. A call
/// takes fewer than 2³¹ ids for a table. A table that had been dropped when it was opened is an
/// [`Error::NotFound`].
///
/// It remembers where its last lookup in each table found the ids. So a push of the same ids, and
/// the step after it, need not search for them again.
///
/// In a store that [spans](crate::embedding::EmbeddingStore::sharded) several ranks, reading
/// another rank's id is an [`Error::NotFetched`] unless it was fetched first, and any refused call
/// fails the next step on all ranks.
///
/// **Progress:** lock-free, except that a large call on many features **waits** for the store's
/// threads.
/// **Memory:** until it is committed or dropped, it keeps what a snapshot of its step would.
#[must_use = "a writer does nothing until it is committed"]
pub struct StoreWriter {
    snapshot: StoreSnapshot,
    pending: Arc<Pending>,
    threads: SharedThreads,
    /// The plans of the writer's last lookups. The cell is empty before the first lookup, and while
    /// a lookup on another thread has taken them out.
    plans: Slot<Plans>,
    /// The tables that the writer has pushed to.
    pushed: TableSet,
    /// The calls that have been collected so far.
    commit: Commit,
}

impl StoreWriter {
    pub(in crate::embedding) fn new(
        key: u64,
        snapshot: StoreSnapshot,
        pending: Arc<Pending>,
        threads: SharedThreads,
    ) -> Self {
        Self {
            snapshot,
            pending,
            threads,
            plans: Slot::empty(),
            pushed: TableSet::default(),
            commit: Commit::new(key),
        }
    }

    /// The step that it reads, with that step's dense weights.
    pub fn snapshot(&self) -> &StoreSnapshot {
        &self.snapshot
    }

    /// A row for each of `ids`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store, or [`Error::Exhausted`].
    pub fn lookup(&self, table: &Table, ids: &[u64]) -> Result<Array2<f32>> {
        self.pool(table, &Bags::singletons(ids))
    }

    /// Like [`lookup`](Self::lookup), into your array.
    ///
    /// # Errors
    ///
    /// Also [`Error::Invalid`] if `out` has another shape.
    pub fn lookup_into(
        &self,
        table: &Table,
        ids: &[u64],
        out: ArrayViewMut2<'_, f32>,
    ) -> Result<()> {
        self.pool_into(table, &Bags::singletons(ids), out)
    }

    /// A row for each of `bags`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store, or [`Error::Exhausted`].
    pub fn pool(&self, table: &Table, bags: &Bags<'_>) -> Result<Array2<f32>> {
        self.with_features(&[(table, bags)], |features| {
            into_new_array(features, |out| self.read(features, Team::ALONE, out))
        })
    }

    /// Like [`pool`](Self::pool), into your array.
    ///
    /// # Errors
    ///
    /// Also [`Error::Invalid`] if `out` has another shape.
    pub fn pool_into(
        &self,
        table: &Table,
        bags: &Bags<'_>,
        out: ArrayViewMut2<'_, f32>,
    ) -> Result<()> {
        self.with_features(&[(table, bags)], |features| {
            into_array(features, out, |out| self.read(features, Team::ALONE, out))
        })
    }

    /// Pools many `features` at once, each a table and its bags. All have the same number of bags.
    /// The result has a row for each bag, with the features' columns side by side. A table may
    /// recur, and widths may differ.
    ///
    /// **Progress:** a small call is lock-free. A large one **waits** for the store's
    /// [threads](crate::embedding::Threads).
    ///
    /// ```
    /// use tensorhold::embedding::{Bags, EmbeddingStore, TableConfig};
    ///
    /// let store = EmbeddingStore::new(1);
    /// let users = store.add_table("users", TableConfig::new(4))?;
    /// let items = store.add_table("items", TableConfig::new(16))?;
    /// let (user_bags, item_bags) = (Bags::singletons(&[7, 8]), Bags::new(&[1, 2, 3], &[0, 2])?);
    ///
    /// let (mut writer, features) = (store.writer(0), [(&users, &user_bags), (&items, &item_bags)]);
    /// let pooled = writer.pool_many(&features)?;
    /// assert_eq!(pooled.dim(), (2, 20));
    /// writer.push_many(&features, (pooled - 1.0).view())?;
    /// writer.commit()?;
    /// assert_eq!(store.step()?.updated, 5);
    /// # Ok::<(), tensorhold::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for no feature, unequal numbers of bags or a table of another store, or
    /// [`Error::Exhausted`].
    pub fn pool_many(&self, features: &[(&Table, &Bags<'_>)]) -> Result<Array2<f32>> {
        self.with_features(features, |features| {
            into_new_array(features, |out| {
                self.read(features, self.threads.team(features.work), out)
            })
        })
    }

    /// Like [`pool_many`](Self::pool_many), into your array.
    ///
    /// # Errors
    ///
    /// Also [`Error::Invalid`] if `out` has another shape.
    pub fn pool_many_into(
        &self,
        features: &[(&Table, &Bags<'_>)],
        out: ArrayViewMut2<'_, f32>,
    ) -> Result<()> {
        self.with_features(features, |features| {
            into_array(features, out, |out| {
                self.read(features, self.threads.team(features.work), out)
            })
        })
    }

    /// Adds a row of `gradients` to the gradient of each of `ids`, which may repeat.
    ///
    /// # Errors
    ///
    /// [`Error::NotFiniteEmbedding`] for a NaN or an infinity, [`Error::Invalid`] for another shape
    /// or a table of another store, or [`Error::Exhausted`].
    pub fn push(
        &mut self,
        table: &Table,
        ids: &[u64],
        gradients: ArrayView2<'_, f32>,
    ) -> Result<()> {
        self.push_pooled(table, &Bags::singletons(ids), gradients)
    }

    /// Adds the gradients that follow from those of [`pool`](Self::pool)'s result, a row for each
    /// bag.
    ///
    /// # Errors
    ///
    /// As for [`push`](Self::push).
    pub fn push_pooled(
        &mut self,
        table: &Table,
        bags: &Bags<'_>,
        gradients: ArrayView2<'_, f32>,
    ) -> Result<()> {
        self.add_gradients(&[(table, bags)], gradients, false)
    }

    /// Adds the gradients that follow from those of [`pool_many`](Self::pool_many)'s result: for
    /// all features, or after an error for none.
    ///
    /// **Progress:** a small call is lock-free. A large one **waits** for the store's
    /// [threads](crate::embedding::Threads).
    ///
    /// # Errors
    ///
    /// As for [`push`](Self::push) and `pool_many`.
    pub fn push_many(
        &mut self,
        features: &[(&Table, &Bags<'_>)],
        gradients: ArrayView2<'_, f32>,
    ) -> Result<()> {
        self.add_gradients(features, gradients, true)
    }

    /// Gives each of `ids` a row of `rows`, such as a pretrained vector, and a fresh optimiser
    /// state. The id does not wait to be admitted.
    ///
    /// A step applies assignments and removals before its gradients, by key and then in the order
    /// of the calls, so the last one for an id counts.
    ///
    /// # Errors
    ///
    /// As for [`push`](Self::push). A number that the table's element type cannot hold counts as
    /// infinite.
    pub fn assign(&mut self, table: &Table, ids: &[u64], rows: ArrayView2<'_, f32>) -> Result<()> {
        self.edit(table, ids, Some(rows), false)
    }

    /// Like [`assign`](Self::assign), but an id that has a row keeps its optimiser's state. It is
    /// for going back to earlier weights, best in a step that is [a
    /// load](crate::embedding::NextStep::as_a_load).
    ///
    /// # Errors
    ///
    /// As for `assign`.
    pub fn assign_keeping_state(
        &mut self,
        table: &Table,
        ids: &[u64],
        rows: ArrayView2<'_, f32>,
    ) -> Result<()> {
        self.edit(table, ids, Some(rows), true)
    }

    /// Makes the table forget `ids`: their rows, or their counts if they are waiting. An id that it
    /// does not know is no error. The order is as for [`assign`](Self::assign).
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store, or [`Error::Exhausted`].
    pub fn remove(&mut self, table: &Table, ids: &[u64]) -> Result<()> {
        self.edit(table, ids, None, false)
    }

    /// Ends the writer as dropping it does, and returns what its lookups found, for [another
    /// writer](Self::with_plans) to use.
    pub fn into_plans(self) -> Plans {
        self.plans.take().unwrap_or_default()
    }

    /// Takes over the `plans` of another writer's lookups, in place of its own.
    pub fn with_plans(self, plans: Plans) -> Self {
        self.plans.put(plans);
        self
    }

    /// Takes the gradients that have been pushed so far out of the writer, which keeps its
    /// assignments and removals. Unlike in a commit, a push of no id counts as a gradient for its
    /// table, as an empty one does in PyTorch's `SparseAdam`.
    pub fn take_gradients(&mut self) -> Gradients {
        self.pushed = TableSet::default();
        let commit = Commit {
            pushes: std::mem::take(&mut self.commit.pushes),
            ..Commit::new(self.commit.key)
        };
        Gradients {
            commit: commit.into(),
            timeline: self.snapshot.0.lease.timeline(),
        }
    }

    /// Hands all its calls, for all tables at once, to the next step that begins.
    ///
    /// **Linearizes** at the compare-and-swap that adds it to the pending commits.
    ///
    /// # Errors
    ///
    /// None at present: each call was checked when it was made.
    pub fn commit(mut self) -> Result<()> {
        drop(self.snapshot);
        self.commit
            .pushes
            .0
            .retain(|(_, push)| push.heads.len() > 0);
        if !self.commit.edits.is_empty() || !self.commit.pushes.0.is_empty() {
            self.pending.push(self.commit);
        }
        Ok(())
    }

    /// Checks `features` and runs `work` on them. In a sharded store, any error is also passed on
    /// to the other ranks.
    fn with_features<R>(
        &self,
        features: &[(&Table, &Bags<'_>)],
        work: impl FnOnce(Features<'_>) -> Result<R>,
    ) -> Result<R> {
        let outcome =
            with_enough_stack(|| Features::new(features, &self.snapshot.0).and_then(work));
        outcome.inspect_err(|error| self.tell_other_ranks(error))
    }

    /// In a sharded store, makes the next step fail with `error`, whether or not this writer
    /// commits.
    #[cold]
    fn tell_other_ranks(&self, error: &Error) {
        if self.snapshot.0.placement != Placement::WHOLE {
            self.pending.push(Commit {
                refusal: Some(error.to_string()),
                ..Commit::new(self.commit.key)
            });
        }
    }

    /// Pools `features` into `out`, and keeps the plan of each job for a later push.
    fn read(
        &self,
        features: Features<'_>,
        team: Team<'_>,
        out: ArrayViewMut2<'_, f32>,
    ) -> Result<()> {
        let mut plans = self.plans.take().unwrap_or_default();
        features.tables().for_each(|table| plans.forget(table));
        let jobs = features.jobs(team, out, ArrayViewMut2::split_at);
        Reading::prefetch(&self.snapshot.0, &jobs);
        let mut made = Vec::from_iter(
            jobs.iter()
                .map(|job| (job.table, job.table.0.spares.take())),
        );
        let read = |(job, (_, plan)): (_, &mut (_, Box<Push>))| {
            Reading::for_a_writer(&self.snapshot.0, job, plan)
        };
        team.try_for_each(jobs.into_iter().zip(&mut made), |(job, _)| job.work(), read)?;
        made.into_iter()
            .for_each(|(table, plan)| plans.add(table, plan));
        self.plans.put(plans);
        Ok(())
    }

    /// Adds a push for each job of `features` to the commit, or none after an error. The store's
    /// threads are used only if the call `may_wait`.
    fn add_gradients(
        &mut self,
        features: &[(&Table, &Bags<'_>)],
        gradients: ArrayView2<'_, f32>,
        may_wait: bool,
    ) -> Result<()> {
        let mut pushed = self.pushed.clone();
        let pushes = self.with_features(features, |features| {
            features.check_shape("gradients", gradients.dim())?;
            let team = if may_wait {
                self.threads.team(features.work)
            } else {
                Team::ALONE
            };
            let (jobs, mut plans) = (
                features.jobs(team, gradients.view(), ArrayView2::split_at),
                self.plans.take(),
            );
            let mut pushes = Vec::from_iter(jobs.iter().map(|&Job { table, .. }| {
                let plan = plans.as_mut().and_then(|plans| plans.take(table));
                let (is_planned, is_first) = (plan.is_some(), pushed.insert(table));
                let (table, push) = plan.unwrap_or_else(|| (table.clone(), table.0.spares.take()));
                (table, is_planned, is_first, push)
            }));
            plans.into_iter().for_each(|plans| self.plans.put(plans));
            let push =
                |(job, (_, is_planned, is_first, push)): (_, &mut (_, bool, bool, Box<Push>))| {
                    self.fill(job, *is_planned, *is_first, push)
                };
            team.try_for_each(
                jobs.into_iter().zip(&mut pushes),
                |(job, _)| job.work(),
                push,
            )?;
            Ok(pushes)
        });
        let pushes = pushes?.into_iter().map(|(table, _, _, push)| (table, push));
        self.pushed = pushed;
        self.commit.pushes.0.extend(pushes);
        Ok(())
    }

    /// Fills `push` with the ids and the gradients of `job`. If `is_planned` is set, `push` comes
    /// from a lookup in the same table, and its numbering is reused if the ids are the same.
    /// `is_first` says that this is the writer's first push to the table.
    fn fill(
        &self,
        job: Job<'_, ArrayView2<'_, f32>>,
        is_planned: bool,
        is_first: bool,
        push: &mut Push,
    ) -> Result<()> {
        let Job {
            table,
            bags,
            block: gradients,
        } = job;
        if bags.len() >= 1 << 31 {
            let reason = format!("a call takes fewer than 2^31, not {}", bags.len());
            return Err(Error::invalid("number of ids or bags", reason).about_table(table.name()));
        }
        if !(is_planned && push.is_plan_of(bags.ids)) {
            with_scratch(bags.ids.len(), |numbering: &mut Numbering| {
                push.number(bags.ids, numbering)
            })?;
        }
        // A commit's gradients for an id are added in order, from zero. So the gradients of its
        // first push to a table can be summed now, and still give the same bits. That is less work
        // whenever the sums take no more room than the copy would.
        match is_first && push.heads.len() <= bags.len() {
            true => push.group_as_sums(),
            false => push.group(&bags)?,
        }
        let copying = Copying {
            bags,
            gradients: gradients.view(),
            push,
        };
        if table.0.blank.setup.format.dispatch(Arch::new(), copying)? {
            return Ok(());
        }
        let mut rows = bags.spans().zip(gradients.outer_iter());
        let row = rows.find(|(_, row)| !row.iter().all(|value| value.is_finite()));
        let id = row.and_then(|(positions, _)| bags.ids[positions].first().copied());
        Err(table.not_finite("gradient", id, Some(self.commit.key)))
    }

    /// Records an assignment of `rows` to `ids`, or a removal if there are no rows. It checks its
    /// own copy of the rows, since the caller's buffer could change after a check.
    fn edit(
        &mut self,
        table: &Table,
        ids: &[u64],
        rows: Option<ArrayView2<'_, f32>>,
        keeps_state: bool,
    ) -> Result<()> {
        let edit = self.with_features(&[(table, &Bags::singletons(ids))], |features| {
            let (what, mut edit) = (
                "a writer's changes",
                Edit {
                    table: table.0.number,
                    ids: Vec::new(),
                    rows: None,
                    keeps_state,
                },
            );
            if let Some(rows) = rows {
                features.check_shape("rows", rows.dim())?;
                let (copy, precision) = (
                    edit.rows.insert(Vec::new()),
                    self.snapshot.0.setup(table).format.precision,
                );
                match rows.as_slice() {
                    Some(values) => room::extend(copy, values.iter().copied(), what)?,
                    None => room::extend(copy, rows.iter().copied(), what)?,
                }
                if !dispatch(
                    Arch::new(),
                    #[inline(always)]
                    || precision.holds(copy),
                ) {
                    let row = copy
                        .chunks_exact(table.dim())
                        .position(|row| !precision.holds(row));
                    return Err(table.not_finite(
                        "assigned row",
                        row.map(|row| ids[row]),
                        Some(self.commit.key),
                    ));
                }
            }
            room::extend(&mut edit.ids, ids.iter().copied(), what).map(|()| edit)
        })?;
        self.commit
            .edits
            .extend((!ids.is_empty()).then(|| edit.into()));
        Ok(())
    }
}

impl fmt::Debug for StoreWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut writer = f.debug_struct("StoreWriter");
        writer
            .field("key", &self.commit.key)
            .field("step", &self.snapshot.step())
            .finish_non_exhaustive()
    }
}
