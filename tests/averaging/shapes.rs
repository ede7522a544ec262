//! Tables of odd shapes and layouts.

use tensorhold::ndarray::{Array2, array, s};
use tensorhold::{Combine, Error, Result, Round, Tensor};

use crate::support::{Table, assert_refused, commit_add, counters, elements};

#[test]
fn every_layout_is_read_by_rows() -> Result<()> {
    let full = || Array2::from_shape_fn((6, 4), |(row, i)| (10 * row + i) as f32);
    for array in [
        full().reversed_axes(),
        full().slice_move(s![..3, ..]),
        full().slice_move(s![2.., ..]),
        full().slice_move(s![.., 1..3]),
        full().slice_move(s![..;2, ..]),
        full().slice_move(s![..;-1, ..;-1]),
        full().slice_move(s![..1, ..2]),
        full().slice_move(s![.., ..1]),
        full().slice_move(s![4..5;-1, ..]),
    ] {
        let mut expected = array.clone();
        let table = Table::new(array);
        // Enough versions for the first buffer to come round again.
        for turn in 0..4 {
            assert_eq!(table.snapshot().view(), expected);
            let row = turn % table.nrows();
            commit_add(&table, 0, row, 1.0);
            table.collapse()?;
            expected.row_mut(row).mapv_inplace(|value| value + 1.0);
        }
    }
    Ok(())
}

#[test]
fn a_table_without_rows_is_empty_until_it_grows() -> Result<()> {
    let table = counters(0, 2);
    assert!(table.is_empty() && !table.collapse()?);
    assert_refused!(table.writer(0)?.writeable(0), Error::NoSuchRow { .. });
    assert_eq!(Tensor::from(table.snapshot()).shape(), [0, 2]);
    table.grow(array![[1.0, 2.0]].view())?;
    commit_add(&table, 0, 0, 1.0);
    table.collapse()?;
    assert!(!table.is_empty());
    assert_eq!(elements(&table), [2.0, 3.0]);
    Ok(())
}

#[test]
fn rows_without_elements_work_however_many_there_are() -> Result<()> {
    let most = isize::MAX as usize;
    for rule in [Combine::Mean, Combine::Sum, Combine::AdaSum] {
        let table = counters(most - 1, 0).with_rule(rule).with_norm_limit(0.0)?;
        assert_eq!(table.grow(Array2::zeros((1, 0)).view())?, most - 1..most);
        assert_refused!(
            table.grow(Array2::zeros((1, 0)).view()),
            Error::Invalid { .. }
        );
        (0..2).for_each(|key| commit_add(&table, key, most - 1, 1.0));
        assert!(table.is_empty() && table.collapse()?);

        let outcome = Round::new(2)?.run([&table], |_, [writer]| {
            Ok(writer.rows([most - 1, 0, 0])?.distinct_mut().count())
        })?;
        assert_eq!(outcome.results, [2, 2]);
        assert_eq!(outcome.snapshots[0].view().dim(), (most, 0));
    }
    Ok(())
}
