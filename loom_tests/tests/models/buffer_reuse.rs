//! A collapse that would reuse a buffer, against a reader of it. The reference model knows no
//! buffers, so these outcomes are listed by hand.

use std::sync::Arc;

use tensorhold::ndarray::Array2;
use tensorhold::{AveragingProxy, TableSnapshot};
use tensorhold_loom_tests::{Model, Threads};

pub fn models() -> Vec<Model> {
    // Only a reader that saw the first version can keep its buffer from being reused.
    let allowed = [
        (false, [0, 0]),
        (true, [0, 0]),
        (true, [1, 0]),
        (true, [1, 2]),
    ];
    vec![
        Model::new(
            "table::reuse_against_an_old_snapshot",
            2,
            [false, true],
            old_snapshot,
        ),
        Model::new(
            "table::reuse_against_a_new_snapshot",
            2,
            allowed,
            new_snapshot,
        ),
    ]
}

/// Two rows of one zero each. The buffer is oversized, so that once freed the allocator does not
/// hand it out for a copy of the table, which would look like reuse.
fn table() -> Arc<AveragingProxy> {
    let mut buffer = Vec::with_capacity(100);
    buffer.extend([0.0; 2]);
    let array = Array2::from_shape_vec((2, 1), buffer).unwrap();
    Arc::new(AveragingProxy::new(array))
}

fn commit(table: &AveragingProxy, row: usize, value: f32) {
    let mut writer = table.writer(0).unwrap();
    writer.writeable(row).unwrap().fill(value);
    writer.commit().unwrap();
}

fn collapse(table: &AveragingProxy) {
    assert!(table.collapse().unwrap());
}

fn rows(snapshot: &TableSnapshot<f32>) -> [i32; 2] {
    [0, 1].map(|row| snapshot.row(row).unwrap()[0] as i32)
}

/// Makes the second collapse, and says whether it was built in the buffer at `first_buffer`.
fn collapse_again(table: &AveragingProxy, first_buffer: usize) -> bool {
    collapse(table);
    let last = table.snapshot();
    assert_eq!(rows(&last), [1, 2]);
    buffer(&last) == first_buffer
}

fn buffer(snapshot: &TableSnapshot<f32>) -> usize {
    snapshot.as_slice().as_ptr().addr()
}

/// The second collapse reuses the first version's buffer only if the reader has let go of it.
fn old_snapshot(threads: &Threads) -> bool {
    let table = table();
    let first = table.snapshot();
    let first_buffer = buffer(&first);
    commit(&table, 0, 1.0);
    collapse(&table);
    commit(&table, 1, 2.0);
    let (reused, ()) = threads.race(
        &table,
        |table| collapse_again(table, first_buffer),
        move |_| assert_eq!(rows(&first), [0, 0]),
    );
    reused
}

/// Gives whether the second of two collapses reused the first buffer, and what the reader saw.
fn new_snapshot(threads: &Threads) -> (bool, [i32; 2]) {
    let table = table();
    let first_buffer = buffer(&table.snapshot());
    commit(&table, 0, 1.0);
    let collapse_twice = |table: &AveragingProxy| {
        collapse(table);
        commit(table, 1, 2.0);
        collapse_again(table, first_buffer)
    };
    threads.race(&table, collapse_twice, |table| rows(&table.snapshot()))
}
