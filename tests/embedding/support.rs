use tensorhold::embedding::{EmbeddingStore, Init, Optimizer, StepReport, Table, TableConfig};
use tensorhold::ndarray::Array2;

/// Rows that start at zero, and count the gradients of -1 that they get.
pub fn counters(dim: usize) -> TableConfig {
    TableConfig::new(dim)
        .init(Init::Zeros)
        .optimizer(Optimizer::sgd(1.0))
}

pub fn store_with(config: TableConfig) -> (EmbeddingStore, Table) {
    let store = EmbeddingStore::new(1);
    let table = store.add_table("items", config).unwrap();
    (store, table)
}

/// Commits this gradient in every column, for each of `ids`.
pub fn push(store: &EmbeddingStore, table: &Table, ids: &[u64], gradient: f32) {
    let mut writer = store.writer(0);
    let gradients = Array2::from_elem((ids.len(), table.dim()), gradient);
    writer.push(table, ids, gradients.view()).unwrap();
    writer.commit().unwrap();
}

/// A step that adds one to the [`counters`] of `ids`.
pub fn count(store: &EmbeddingStore, table: &Table, ids: &[u64]) -> StepReport {
    push(store, table, ids, -1.0);
    store.step().unwrap()
}

pub fn random_rows(seed: u64, rows: usize, dim: usize) -> Array2<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    Array2::from_shape_simple_fn((rows, dim), || random.f32() - 0.5)
}

/// A hash of a table's ids and of the bits of its rows.
pub fn digest(store: &EmbeddingStore, table: &Table) -> u64 {
    let (ids, rows) = store.snapshot().export(table).unwrap();
    let words = ids
        .into_iter()
        .chain(rows.iter().map(|value| value.to_bits().into()));
    words.fold(0, |hash: u64, word| {
        (hash.rotate_left(5) ^ word).wrapping_mul(0x517c_c1b7_2722_0a95)
    })
}
