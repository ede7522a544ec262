//! Tables and steps that several topics use.

use tensorhold::ndarray::Array2;
use tensorhold::{AveragingProxy, Combine, Float, Writer};

pub type Table = AveragingProxy<f32>;

/// Asserts that a result is an error of the given form.
macro_rules! assert_refused {
    ($result:expr, $error:pat $(if $guard:expr)?) => {
        match $result {
            Err($error) $(if $guard)? => {}
            other => panic!("expected {}, got {other:?}", stringify!($error)),
        }
    };
}
pub(crate) use assert_refused;

/// Zeros under [`Combine::Sum`]. With small integers it is exact, so it counts changes.
pub fn counters(rows: usize, width: usize) -> Table {
    Table::new(Array2::zeros((rows, width))).with_rule(Combine::Sum)
}

/// Adds `amount` to every element of the writer's copy of `row`.
pub fn add(writer: &mut Writer<'_>, row: usize, amount: f32) {
    for value in writer.writeable(row).unwrap() {
        *value += amount;
    }
}

pub fn commit_add(table: &Table, key: u64, row: usize, amount: f32) {
    let mut writer = table.writer(key).unwrap();
    add(&mut writer, row, amount);
    writer.commit().unwrap();
}

pub fn commit_row<T: Float>(table: &AveragingProxy<T>, key: u64, row: usize, values: &[T]) {
    let mut writer = table.writer(key).unwrap();
    writer.writeable(row).unwrap().copy_from_slice(values);
    writer.commit().unwrap();
}

/// The newest version's elements, row after row.
pub fn elements<T: Float>(table: &AveragingProxy<T>) -> Vec<T> {
    table.snapshot().as_slice().to_vec()
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// Repeatable choices, from a linear congruential generator.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005);
        self.0 = self.0.wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }

    /// A number from -1 to 1 whose sums round.
    pub fn fraction(&mut self) -> f32 {
        self.below(2_000_001) as f32 / 1e6 - 1.0
    }
}
