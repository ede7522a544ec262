//! A collapse against a snapshot of the table.

use std::sync::Arc;

use tensorhold::ndarray::Array2;
use tensorhold::{AveragingProxy, TableSnapshot};
use tensorhold_loom_tests::Model;

/// Two rows of one zero each. The buffer is oversized, so that once freed the allocator does not
/// hand it out for a copy of the table, which would look like reuse.
fn table() -> Arc<AveragingProxy> {
    let mut buffer = Vec::with_capacity(100);
    buffer.extend([0.0; 2]);
    let array = Array2::from_shape_vec((2, 1), buffer).unwrap();
    Arc::new(AveragingProxy::new(array))
}

fn commit(table: &AveragingProxy, rows: &[usize], value: f32) {
    let mut writer = table.writer(0).unwrap();
    for &row in rows {
        writer.writeable(row).unwrap().fill(value);
    }
    writer.commit().unwrap();
}

fn collapse(table: &AveragingProxy) {
    assert!(table.collapse().unwrap());
}

fn rows(snapshot: &TableSnapshot<f32>) -> [i32; 2] {
    [0, 1].map(|row| snapshot.row(row).unwrap()[0] as i32)
}

#[test]
fn collapse_against_snapshot() {
    Model::unbounded(2).check([[0, 0], [1, 1]], |threads| {
        let table = table();
        commit(&table, &[0, 1], 1.0);
        let ((), seen) = threads.race(&table, collapse, |table| rows(&table.snapshot()));
        assert_eq!(rows(&table.snapshot()), [1, 1]);
        seen
    });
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
#[test]
fn buffer_reuse_against_the_last_snapshot_of_that_buffer() {
    Model::unbounded(2).check([false, true], |threads| {
        let table = table();
        let first = table.snapshot();
        let first_buffer = buffer(&first);
        commit(&table, &[0], 1.0);
        collapse(&table);
        commit(&table, &[1], 2.0);
        let (reused, ()) = threads.race(
            &table,
            |table| collapse_again(table, first_buffer),
            move |_| assert_eq!(rows(&first), [0, 0]),
        );
        reused
    });
}

/// Only a reader that saw the first version can keep its buffer from being reused.
#[test]
fn two_collapses_against_snapshot() {
    let allowed = [
        (false, [0, 0]),
        (true, [0, 0]),
        (true, [1, 0]),
        (true, [1, 2]),
    ];
    Model::bounded(2, 3).check(allowed, |threads| {
        let table = table();
        let first_buffer = buffer(&table.snapshot());
        commit(&table, &[0], 1.0);
        let collapse_twice = |table: &AveragingProxy| {
            collapse(table);
            commit(table, &[1], 2.0);
            collapse_again(table, first_buffer)
        };
        threads.race(&table, collapse_twice, |table| rows(&table.snapshot()))
    });
}
