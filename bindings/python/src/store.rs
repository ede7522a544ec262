//! The store and its tables.

use std::collections::HashSet;
use std::path::PathBuf;

use numpy::{PyArray1, PyReadonlyArray2, PyReadwriteArray2};
use pyo3::prelude::*;
use pyo3::types::PyList;
use tensorhold::embedding::{EmbeddingStore, Plans, Transport};

use crate::batch::{Batch, Features, Ids, Reader};
use crate::dense::Dense;
use crate::error::OrRaise;
use crate::gradients::{Gradients, Sums, unwrap_all};
use crate::memory;
use crate::ranks::Ranks;
use crate::read::{Snapshot, view_mut};
use crate::settings::Settings;
use crate::table::Table;
use crate::threads::{CallerAndPool, on_pool};
use crate::writer::Writer;

/// A store, and the writer key that PyTorch modules use with it, which is this process's rank.
#[pyclass(frozen, module = "tensorhold._native")]
pub(crate) struct Store(EmbeddingStore, u64);

/// The result of a step: its number, the counts of its report, and each table's evicted ids if the
/// caller asked for them.
type Stepped<'py> = (u64, [usize; 7], Vec<(String, Bound<'py, PyArray1<u64>>)>);

fn key_of(ranks: Option<&Ranks>) -> u64 {
    ranks.map_or(0, |ranks| ranks.rank() as u64)
}

#[pymethods]
impl Store {
    #[new]
    fn new(py: Python<'_>, seed: u64, ranks: Option<Ranks>) -> PyResult<Self> {
        let key = key_of(ranks.as_ref());
        let store = ranks.map_or_else(
            || Ok(EmbeddingStore::new(seed)),
            |ranks| EmbeddingStore::sharded(seed, &ranks),
        );
        Ok(Self(
            store.or_raise()?.with_threads(CallerAndPool::new(py)),
            key,
        ))
    }

    #[staticmethod]
    fn restore(
        py: Python<'_>,
        path: PathBuf,
        step: Option<u64>,
        ranks: Option<Ranks>,
    ) -> PyResult<Self> {
        let key = key_of(ranks.as_ref());
        let restore = || match (ranks, step) {
            (Some(mut ranks), _) => EmbeddingStore::restore_across(&mut ranks, path, step),
            (None, Some(step)) => EmbeddingStore::restore_step(path, step),
            (None, None) => EmbeddingStore::restore(path),
        };
        Ok(Self(
            on_pool(py, || restore().or_raise())?.with_threads(CallerAndPool::new(py)),
            key,
        ))
    }

    /// Fetches rows from the other ranks. The Python package has already copied the ids, at a point
    /// where a failure to copy them is reported to all ranks.
    fn fetch(
        &self,
        py: Python<'_>,
        mut ranks: Ranks,
        ids: Vec<(PyRef<'_, Table>, Ids<'_>)>,
    ) -> PyResult<Snapshot> {
        let ids = ids
            .iter()
            .map(|(table, ids)| Ok((&table.0, ids.as_slice()?)));
        let ids = ids.collect::<PyResult<Vec<_>>>()?;
        py.detach(|| self.0.fetch_across(&mut ranks, ids).map(Snapshot))
            .or_raise()
    }

    /// Runs a module's forward pass, after fetching the ids if there are other ranks. In `training`
    /// it reads through a writer, and leaves the lookup's plans in the batch for `backward`.
    fn forward(
        &self,
        py: Python<'_>,
        batch: &Batch,
        mut out: PyReadwriteArray2<'_, f32>,
        training: bool,
        keeps_rows: bool,
        ranks: Option<Ranks>,
    ) -> PyResult<()> {
        let out = view_mut(&mut out)?;
        let read = || {
            ranks
                .map(|mut ranks| self.0.fetch_across(&mut ranks, batch.ids_to_fetch()))
                .transpose()?;
            if !training {
                return batch.read(Reader::Snapshot(&self.0.snapshot()), out, keeps_rows);
            }
            let writer = self.0.writer(self.1);
            batch.read(Reader::Writer(&writer), out, keeps_rows)?;
            batch.swap_plans(writer.into_plans());
            Ok(())
        };
        py.detach(read).or_raise()
    }

    /// Runs a module's backward pass, given the `gradients` of the rows that `forward` returned.
    fn backward(
        &self,
        py: Python<'_>,
        batch: &Batch,
        gradients: PyReadonlyArray2<'_, f32>,
    ) -> PyResult<Gradients> {
        let gradients = gradients.as_array();
        let push = || {
            let mut writer = self
                .0
                .writer(self.1)
                .with_plans(batch.swap_plans(Plans::default()));
            batch
                .with_features(|features| writer.push_many(features, gradients))
                .map(|()| Gradients(writer.take_gradients()))
        };
        py.detach(push).or_raise()
    }

    /// Sums the gradients of each id, in the tables that have these `names`. Returns the ids and
    /// the flattened sums.
    fn sum_gradients<'py>(
        &self,
        gradients: &Bound<'py, PyAny>,
        names: HashSet<String>,
    ) -> PyResult<(Sums, Bound<'py, PyArray1<f32>>)> {
        let (py, gradients) = (gradients.py(), unwrap_all(gradients)?);
        let sum = || {
            self.0
                .sum_gradients(&gradients, |table| names.contains(table.name()))
        };
        let (sums, values) = py.detach(sum).or_raise()?;
        Ok((Sums(sums), PyArray1::from_vec(py, values)))
    }

    /// Sums the gradients of all ranks, and returns the sums for the ids that this rank holds.
    fn sum_gradients_across<'py>(
        &self,
        gradients: &Bound<'py, PyAny>,
        mut ranks: Ranks,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        let (py, gradients) = (gradients.py(), unwrap_all(gradients)?);
        let values = py.detach(|| self.0.sum_gradients_across(&mut ranks, &gradients));
        Ok(PyArray1::from_vec(py, values.or_raise()?))
    }

    /// Restores a new store from a save, and copies into it the tables of this store that the save
    /// lacks.
    fn restore_over(&self, py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        let store = on_pool(py, || {
            EmbeddingStore::restore_over(path, &self.0.snapshot()).or_raise()
        })?;
        Ok(Self(store.with_threads(CallerAndPool::new(py)), self.1))
    }

    fn regain_huge_pages(&self, py: Python<'_>) {
        py.detach(|| self.0.regain_huge_pages());
    }

    fn add_table(&self, name: &str, settings: Settings) -> PyResult<Table> {
        self.0
            .add_table(name, settings.config()?)
            .map(Table)
            .or_raise()
    }

    fn config(&self, table: &Table) -> PyResult<Settings> {
        self.0.config(&table.0).map(Settings::from).or_raise()
    }

    fn reconfigure(&self, table: &Table, settings: Settings) -> PyResult<()> {
        self.0.reconfigure(&table.0, settings.config()?).or_raise()
    }

    fn restart_optimizer(&self, table: &Table) -> PyResult<()> {
        self.0.restart_optimizer(&table.0).or_raise()
    }

    fn drop_table(&self, table: &Table) -> PyResult<()> {
        self.0.drop_table(&table.0).or_raise()
    }

    fn table(&self, name: &str) -> PyResult<Table> {
        self.0.table(name).map(Table).or_raise()
    }

    fn learning_rate(&self, table: &Table) -> PyResult<f64> {
        self.0.learning_rate(&table.0).or_raise()
    }

    fn set_learning_rate(&self, table: &Table, rate: f64) -> PyResult<()> {
        self.0.set_learning_rate(&table.0, rate).or_raise()
    }

    /// Sets the learning rate of each feature's table, unless the table already has that rate.
    fn set_learning_rates(&self, features: &Features, rates: Vec<f64>) -> PyResult<()> {
        for (table, rate) in features.tables.iter().zip(rates) {
            if self.0.learning_rate(table).or_raise()? != rate {
                self.0.set_learning_rate(table, rate).or_raise()?;
            }
        }
        Ok(())
    }

    fn writer(&self, key: u64) -> Writer {
        self.0.writer(key).into()
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot(self.0.snapshot())
    }

    /// Takes a step that also applies the gradients in `lists`, and removes them from the lists if
    /// it succeeds. Python raises `KeyboardInterrupt` only between its own instructions, so after
    /// Ctrl-C each gradient has either been applied or is still in its list.
    fn step<'py>(
        &self,
        py: Python<'py>,
        dense: Option<PyRef<'_, Dense>>,
        lists: Vec<Bound<'py, PyList>>,
        is_load: bool,
        lists_evicted: bool,
        mut ranks: Option<Ranks>,
    ) -> PyResult<Stepped<'py>> {
        let dense = dense.map(|dense| dense.0.clone());
        let gradients = lists
            .iter()
            .map(|list| unwrap_all(list))
            .collect::<PyResult<Vec<_>>>()?;
        let counts = Vec::from_iter(gradients.iter().map(Vec::len));
        let take = || {
            let mut step = self
                .0
                .next_step()
                .with_gradients(gradients.into_iter().flatten());
            if let Some(dense) = dense {
                step = step.with_dense(dense);
            }
            if let Some(ranks) = &mut ranks {
                step = step.across(ranks);
            }
            if is_load {
                step = step.as_a_load();
            }
            match lists_evicted {
                true => step.take_listing_evicted(),
                false => step.take().map(|report| (report, Default::default())),
            }
        };
        let (report, evicted) = py.detach(take).or_raise()?;
        (lists.iter().zip(counts)).try_for_each(|(list, count)| list.del_slice(0, count))?;
        let counts = [
            report.commits,
            report.updated,
            report.admitted,
            report.assigned,
            report.removed,
            report.evicted,
            report.dropped,
        ];
        let evicted = evicted.iter().map(|(table, ids)| {
            let ids = memory::copy("the evicted ids", ids)?;
            Ok((table.name().into(), PyArray1::from_vec(py, ids)))
        });
        Ok((report.step, counts, evicted.collect::<PyResult<_>>()?))
    }

    fn discard_pending(&self) {
        self.0.discard_pending();
    }

    fn discard_gradients(&self) {
        self.0.discard_gradients();
    }
}
