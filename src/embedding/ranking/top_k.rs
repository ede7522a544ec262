//! The call that ranks a table's rows, and its result.

use ndarray::ArrayView2;
use pulp::{Arch, Simd, WithSimd};

use super::best::{Best, WHAT};
use super::integers::{Rounded, screen_all};
use super::scoring::{Metric, Queries};
use super::screening::Screen;
use crate::embedding::placement::Placement;
use crate::embedding::read::StoreSnapshot;
use crate::embedding::row::Precision;
use crate::embedding::table::Table;
use crate::error::{Error, Result};
use crate::rows::kernel::all_finite;
use crate::rows::room;
use crate::sync::with_enough_stack;

/// With at least this many queries, rows are screened by a matrix product.
const MANY: usize = 8;

/// Each query's [best rows](StoreSnapshot::top_k).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TopK {
    ids: Vec<u64>,
    scores: Vec<f32>,
    /// The position in `ids` and `scores` where each query's results end.
    ends: Vec<usize>,
}

impl TopK {
    /// Iterates over the queries, and gives the ids and scores of each, best first. A query with
    /// fewer than `k` candidates has fewer than `k` results.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&[u64], &[f32])> {
        (0..self.ends.len()).map(|query| self.of(query))
    }

    /// The ids and scores of the query at index `query`, best first.
    ///
    /// # Panics
    ///
    /// If `query` is not less than the number of queries.
    pub fn of(&self, query: usize) -> (&[u64], &[f32]) {
        let span = query.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[query];
        (&self.ids[span.clone()], &self.scores[span])
    }
}

impl StoreSnapshot {
    /// Finds, for each row of `queries`, the `k` rows of the table that score highest. Among equal
    /// scores the lower id comes first. `exclude` is either empty, or has for each query the ids to
    /// leave out, such as the items that a user has seen.
    ///
    /// The search is exact. A query's result has the same bits on any instruction set, and whatever
    /// other queries are in the call. Many queries in one call are much quicker than a call for
    /// each.
    ///
    /// ```
    /// use tensorhold::embedding::{EmbeddingStore, Metric, TableConfig};
    /// use tensorhold::ndarray::array;
    ///
    /// let store = EmbeddingStore::new(1);
    /// let items = store.add_table("items", TableConfig::new(2))?;
    /// let mut writer = store.writer(0);
    /// writer.assign(&items, &[7, 8, 9], array![[1.0, 0.0], [3.0, 1.0], [2.0, 5.0]].view())?;
    /// writer.commit()?;
    /// store.step()?;
    ///
    /// let best = store.snapshot().top_k(&items, array![[1.0, 0.0]].view(), 2, Metric::Dot, &[&[8]])?;
    /// assert_eq!(best.of(0), (&[9, 7][..], &[2.0, 1.0][..]));
    /// # Ok::<(), tensorhold::Error>(())
    /// ```
    ///
    /// **Progress:** lock-free, on this thread.
    /// **Memory:** enough for the queries, their exclusions and their results, plus at most 2 MiB
    /// and 160 rows, however large the table is.
    ///
    /// # Errors
    ///
    /// The errors of [`lookup`](Self::lookup). Also [`Error::Invalid`] if a query has a NaN or an
    /// infinity, a score overflows, `k` is 0, the queries have the wrong width, `exclude` has the
    /// wrong length, or the store is sharded across several ranks.
    pub fn top_k(
        &self,
        table: &Table,
        queries: ArrayView2<'_, f32>,
        k: usize,
        metric: Metric,
        exclude: &[&[u64]],
    ) -> Result<TopK> {
        with_enough_stack(|| self.rank(Arch::new(), table, queries, k, metric, exclude))
    }

    /// Implements `top_k` on the instruction set `arch`, which tests can choose.
    fn rank(
        &self,
        arch: Arch,
        table: &Table,
        queries: ArrayView2<'_, f32>,
        k: usize,
        metric: Metric,
        exclude: &[&[u64]],
    ) -> Result<TopK> {
        self.0.check(table)?;
        let (format, count) = (self.0.storage(table).setup.format, queries.nrows());
        let refuse =
            |what, reason: String| Err(Error::invalid(what, reason).about_table(table.name()));
        if self.0.placement != Placement::WHOLE {
            return refuse(
                "snapshot",
                "it has only one rank's rows; rank them in a follower".into(),
            );
        } else if k == 0 {
            return refuse("`k`", "it must be at least 1".into());
        } else if queries.ncols() != format.dim {
            return refuse(
                "queries",
                format!("expected {} columns, got {}", format.dim, queries.ncols()),
            );
        } else if !exclude.is_empty() && exclude.len() != count {
            return refuse(
                "exclusions",
                format!(
                    "expected a list for each of {count} queries, got {}",
                    exclude.len()
                ),
            );
        }

        let (mut values, mut best) = (Vec::new(), Vec::new());
        room::extend(&mut values, queries.iter().copied(), WHAT)?;
        if !all_finite(&values) {
            return refuse("queries", "one holds a NaN or an infinity".into());
        } else if metric == Metric::Cosine {
            values.chunks_exact_mut(format.dim).for_each(normalise);
        }
        room::reserve(&mut best, count, WHAT)?;
        for number in 0..count {
            best.push(Best::new(
                k.min(self.len(table)),
                exclude.get(number).copied().unwrap_or_default(),
            )?);
        }
        let mut queries = Queries {
            precision: format.precision,
            dim: format.dim,
            words: format.weights,
            metric,
            values,
            best,
            not_finite: None,
        };
        let mut method = match (format.precision, metric) {
            _ if count >= MANY => Method::Matrices(Screen::new(&queries)?),
            (Precision::Int8, Metric::Dot) => Method::Integers(
                queries
                    .values
                    .chunks_exact(format.dim)
                    .map(Rounded::of)
                    .collect::<Result<_>>()?,
            ),
            _ => Method::Exact,
        };
        self.0.rows(table).scan(&mut |rows, id| {
            let (queries, method) = (&mut queries, &mut method);
            match format.dim {
                64 if count < MANY => arch.dispatch(Pass::<64> {
                    queries,
                    method,
                    rows,
                    id,
                }),
                _ => arch.dispatch(Pass::<0> {
                    queries,
                    method,
                    rows,
                    id,
                }),
            }
            Ok(())
        })?;
        if let Some(id) = queries.not_finite {
            return refuse("queries", format!("the score of id {id} overflows"));
        }

        let mut top = TopK::default();
        for hits in queries.best.into_iter().map(Best::into_hits) {
            room::reserve(&mut top.ids, hits.len(), WHAT)?;
            room::reserve(&mut top.scores, hits.len(), WHAT)?;
            for hit in hits {
                top.ids.push(hit.id);
                top.scores.push(hit.score);
            }
            room::push(&mut top.ends, top.ids.len(), WHAT)?;
        }
        Ok(top)
    }
}

fn normalise(query: &mut [f32]) {
    let length = query
        .iter()
        .map(|&value| f64::from(value) * f64::from(value))
        .sum::<f64>()
        .sqrt();
    query
        .iter_mut()
        .filter(|_| length > 0.0)
        .for_each(|value| *value = (f64::from(*value) / length) as f32);
}

/// How rows are chosen for an exact score.
enum Method {
    /// Every row gets an exact score.
    Exact,
    /// Rows are screened by a matrix product with all queries.
    Matrices(Screen),
    /// 8-bit rows are screened in integer arithmetic against each rounded query.
    Integers(Vec<Rounded>),
}

/// The work on one block of rows. `DIM` is the rows' width, or 0 if that is known only at run time.
struct Pass<'a, const DIM: usize> {
    queries: &'a mut Queries,
    method: &'a mut Method,
    rows: &'a [&'a [u32]],
    id: &'a dyn Fn(usize) -> Option<u64>,
}

impl<const DIM: usize> WithSimd for Pass<'_, DIM> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self {
            queries, rows, id, ..
        } = self;
        match self.method {
            Method::Matrices(screen) if DIM == 0 => screen.run(simd, queries, rows, id),
            Method::Integers(rounded) => screen_all::<S, DIM>(simd, rounded, queries, rows, id),
            _ => queries.score_all::<S, DIM>(simd, rows, id),
        }
    }
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use ndarray::{Array2, s};

    use super::*;
    use crate::embedding::{EmbeddingStore, TableConfig};
    use crate::rows::kernel::instruction_sets;

    #[test]
    fn a_query_has_the_same_bits_on_every_instruction_set_and_beside_any_others() {
        let (store, mut random) = (EmbeddingStore::new(1), fastrand::Rng::with_seed(1));
        let table = store.add_table("items", TableConfig::new(37)).unwrap();
        // The rows differ only in their last bits, so rounding decides their order.
        let rows = Array2::from_shape_fn((300, 37), |(_, column)| {
            (column as f32).sin() + 2e-7 * random.f32()
        });
        let (queries, mut writer) = (
            Array2::from_shape_simple_fn((70, 37), || random.f32() - 0.5),
            store.writer(0),
        );
        writer
            .assign(&table, &Vec::from_iter(0..300), rows.view())
            .unwrap();
        writer.commit().and_then(|()| store.step()).unwrap();
        for metric in [Metric::Dot, Metric::Cosine] {
            let rank = |arch, queries| {
                store
                    .snapshot()
                    .rank(arch, &table, queries, 5, metric, &[])
                    .unwrap()
            };
            let alone = Vec::from_iter(
                (0..70).map(|query| rank(Arch::new(), queries.slice(s![query..=query, ..]))),
            );
            for arch in instruction_sets() {
                assert!(
                    rank(arch, queries.view())
                        .iter()
                        .eq(alone.iter().map(|top| top.of(0)))
                );
            }
        }
    }
}
