//! What a writer sees, what its commit carries, and what a collapse does with it.

use std::error::Error as StdError;

use tensorhold::ndarray::{Array2, ArrayView2, array};
use tensorhold::{AveragingProxy, Combine, Error, Result, Tensor};

use crate::support::{Table, add, assert_refused, commit_add, commit_row, counters, elements};

#[test]
fn two_copies_of_a_row_collapse_to_their_mean() -> Result<()> {
    let table = AveragingProxy::new(Array2::<f64>::ones((100, 5)));
    commit_row(&table, 0, 1, &[2.0; 5]);
    commit_row(&table, 1, 1, &[4.0; 5]);
    assert!(table.is_written(1, 0) && table.is_written(1, 1));
    assert!(table.collapse()?);

    let mut expected = Array2::ones((100, 5));
    expected.row_mut(1).fill(3.0);
    assert_eq!(table.snapshot().view(), expected);
    Ok(())
}

#[test]
fn the_everyday_calls_fit_together() -> Result<(), Box<dyn StdError>> {
    let (array2, key, row, ids) = (array![[1.0_f32, 2.0], [3.0, 4.0]], 7_u64, 1, [1, 0, 1]);
    let table = AveragingProxy::new(array2).with_rule(Combine::Sum);
    let mut writer = table.writer(key)?;
    let read: &[f32] = writer.readable(row)?;
    assert_eq!(read, [3.0, 4.0]);
    let copy: &mut [f32] = writer.writeable(row)?;
    copy[0] = 5.0;
    assert!(writer.is_written(row));
    let mut rows = writer.rows(ids)?;
    assert_eq!(rows.get(2).ok_or("no third row")?, [5.0, 4.0]);
    rows.get_mut(1).ok_or("no second row")?[1] = 6.0;
    writer.commit()?;
    assert!(table.is_written(row, key));
    assert!(!table.is_empty());
    assert!(table.collapse()?);
    assert_eq!(table.snapshot().view(), array![[1.0, 6.0], [5.0, 4.0]]);

    let snapshot = table.snapshot();
    let view: ArrayView2<'_, f32> = snapshot.view();
    let tensor = Tensor::from(snapshot.clone());
    assert_eq!(tensor.shape(), [2, 2]);
    assert_eq!(tensor.view::<f32>()?.as_ptr(), view.as_ptr());
    Ok(())
}

#[test]
fn reading_gives_the_tables_row_and_records_nothing() -> Result<()> {
    let table = Table::new(array![[1.0, 2.0], [3.0, 4.0]]);
    let writer = table.writer(0)?;
    writer.prefetch(1);
    assert_eq!(writer.readable(1)?, [3.0, 4.0]);
    assert_eq!(
        writer.readable(1)?.as_ptr(),
        table.snapshot().row(1)?.as_ptr()
    );
    assert!(!writer.is_written(1));
    writer.commit()?;
    assert!(!table.is_written(1, 0));
    assert!(!table.collapse()?);
    Ok(())
}

#[test]
fn a_copy_is_private_until_it_is_collapsed() -> Result<()> {
    let table = counters(1, 1);
    let mut writer = table.writer(0)?;
    add(&mut writer, 0, 1.0);
    add(&mut writer, 0, 2.0);
    assert_eq!(writer.readable(0)?, [3.0]);
    assert!(!table.is_written(0, 0));
    assert!(!table.collapse()?);
    writer.commit()?;
    assert!(!table.is_written(0, 1));
    assert_eq!(table.writer(1)?.readable(0)?, [0.0]);
    assert_eq!(elements(&table), [0.0]);
    Ok(())
}

#[test]
fn dropping_a_writer_discards_its_changes_and_frees_its_key() -> Result<()> {
    let table = counters(2, 1);
    commit_add(&table, 3, 0, 1.0);
    let mut writer = table.writer(3)?;
    add(&mut writer, 0, 10.0);
    add(&mut writer, 1, 10.0);
    assert_refused!(table.writer(3), Error::KeyInUse { key: 3, .. });
    drop(writer);

    assert!(!table.writer(3)?.is_written(1));
    table.collapse()?;
    assert_eq!(elements(&table), [1.0, 0.0]);
    Ok(())
}

#[test]
fn a_collapse_consumes_the_copies() -> Result<()> {
    let table = counters(1, 1);
    for round in 1..=3 {
        commit_add(&table, 0, 0, 1.0);
        commit_add(&table, 1, 0, 2.0);
        assert!(table.collapse()?);
        assert!(!table.is_written(0, 0));
        assert_eq!(table.pending_copies(), 0);
        assert!(!table.collapse()?);
        assert_eq!(table.writer(0)?.readable(0)?, [3.0 * round as f32]);
    }
    Ok(())
}

#[test]
fn a_row_out_of_range_is_an_error() -> Result<()> {
    let table = counters(3, 2);
    let mut writer = table.writer(0)?;
    for bad in [3, usize::MAX / 2 + 1, usize::MAX] {
        assert_refused!(writer.readable(bad), Error::NoSuchRow { row, rows: 3, .. } if row == bad);
        assert_refused!(writer.writeable(bad), Error::NoSuchRow { .. });
        assert_refused!(writer.rows([bad]), Error::NoSuchRow { .. });
        assert_refused!(table.snapshot().row(bad), Error::NoSuchRow { .. });
        writer.prefetch(bad);
        assert!(!writer.is_written(bad) && !table.is_written(bad, 0));
    }
    Ok(())
}

#[test]
fn repeated_rows_share_one_copy() -> Result<()> {
    let table = counters(4, 1);
    let mut writer = table.writer(0)?;
    let mut rows = writer.rows([2, 0, 2, 2])?;
    for position in 0..rows.len() {
        rows[position][0] += 1.0;
    }
    assert_eq!(rows.get(0), Some(&[3.0][..]));
    assert!(rows.get(4).is_none() && rows.get_mut(4).is_none());
    assert!(writer.rows([0_usize; 0])?.is_empty());
    writer.commit()?;
    assert_eq!(table.pending_copies(), 2);
    table.collapse()?;
    assert_eq!(elements(&table), [1.0, 0.0, 3.0, 0.0]);
    Ok(())
}

#[test]
fn distinct_rows_are_borrowed_at_once_in_order_of_first_position() -> Result<()> {
    // Widths with and without padding between copies.
    for width in [1, 5, 32, 33] {
        let table = counters(5, width);
        let mut writer = table.writer(0)?;
        writer.rows([1, 2, 3])?;
        let ids = vec![4, 3, 4, 1, 3];
        let mut rows = writer.rows(&ids)?;
        let distinct: Vec<_> = rows.distinct_mut().collect();
        assert!(distinct.iter().map(|(row, _)| *row).eq([4, 3, 1]));
        for (row, copy) in distinct {
            copy.fill(row as f32);
        }
        for (row, value) in [0.0, 1.0, 0.0, 3.0, 4.0].into_iter().enumerate() {
            assert_eq!(writer.readable(row)?, vec![value; width]);
        }
    }
    Ok(())
}

#[test]
fn a_refused_batch_copies_none_of_its_rows() -> Result<()> {
    let table = counters(3, 1);
    let mut writer = table.writer(0)?;
    add(&mut writer, 0, 1.0);
    assert_refused!(writer.rows([1, 0, 2, 9]), Error::NoSuchRow { row: 9, .. });
    assert!(!writer.is_written(1) && !writer.is_written(2));
    add(&mut writer, 2, 2.0);
    writer.commit()?;
    assert_eq!(table.pending_copies(), 2);
    table.collapse()?;
    assert_eq!(elements(&table), [1.0, 0.0, 2.0]);
    Ok(())
}

#[test]
fn a_key_that_opens_again_goes_on_from_its_one_copy() -> Result<()> {
    let table = Table::new(Array2::zeros((40, 1)));
    for _ in 0..3 {
        for row in 0..40 {
            commit_add(&table, 0, row, 2.0);
        }
    }
    let writer = table.writer(0)?;
    assert!(writer.is_written(39));
    assert_eq!(writer.readable(39)?, [6.0]);
    commit_add(&table, 1, 0, 2.0);
    assert_eq!(table.pending_copies(), 41);

    table.collapse()?;
    assert_eq!(elements(&table)[0], (6.0 + 2.0) / 2.0);
    assert_eq!(elements(&table)[1..], [6.0; 39]);
    Ok(())
}

#[test]
fn a_late_commit_moves_its_change_onto_the_newest_row() -> Result<()> {
    let table = Table::new(array![[10.0], [20.0]]);
    let mut late = table.writer(0)?;
    for _ in 0..3 {
        commit_add(&table, 1, 0, 2.0);
        commit_add(&table, 1, 1, 1.0);
        table.collapse()?;
    }
    assert_eq!(late.readable(0)?, [10.0]);
    add(&mut late, 0, 4.0);
    late.commit()?;
    commit_add(&table, 1, 0, 2.0);
    table.collapse()?;
    assert_eq!(elements(&table), [(20.0 + 18.0) / 2.0, 23.0]);
    Ok(())
}

#[test]
fn a_commit_does_not_repeat_copies_collapsed_while_it_was_open() -> Result<()> {
    let table = counters(2, 1);
    commit_add(&table, 0, 0, 1.0);
    commit_add(&table, 0, 1, 1.0);
    commit_add(&table, 1, 0, 2.0);
    let mut writer = table.writer(0)?;
    table.collapse()?;
    add(&mut writer, 0, 4.0);
    writer.commit()?;
    assert!(!table.is_written(1, 0));
    table.collapse()?;
    assert_eq!(elements(&table), [7.0, 1.0]);
    Ok(())
}

#[test]
fn a_commit_does_not_revive_copies_discarded_while_it_was_open() -> Result<()> {
    let table = counters(1, 1);
    assert!(!table.discard_pending());
    commit_add(&table, 0, 0, 1.0);
    let mut writer = table.writer(0)?;
    assert!(table.discard_pending());
    add(&mut writer, 0, 4.0);
    writer.commit()?;
    table.collapse()?;
    assert_eq!(elements(&table), [4.0]);
    Ok(())
}

#[test]
fn a_late_commit_keeps_the_bits_of_a_row_that_did_not_move() -> Result<()> {
    let table = Table::new(array![[1e8], [0.0]]);
    let mut late = table.writer(0)?;
    late.writeable(0)?[0] = 0.1;
    add(&mut late, 1, 1.0);
    commit_add(&table, 1, 1, 2.0);
    table.collapse()?;
    late.commit()?;
    table.collapse()?;
    assert_eq!(elements(&table), [0.1, 3.0]);
    Ok(())
}

#[test]
fn a_late_change_may_be_too_large_for_its_type() -> Result<()> {
    let big = 2.0_f32.powi(127);
    let table = Table::new(array![[-big]]);
    let mut late = table.writer(0)?;
    late.writeable(0)?[0] = big;
    commit_row(&table, 1, 0, &[-1.5 * big]);
    table.collapse()?;
    late.commit()?;
    table.collapse()?;
    assert_eq!(elements(&table), [0.5 * big]);
    Ok(())
}
