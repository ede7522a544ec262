//! Rows and amounts of memory that a table refuses.

use tensorhold::ndarray::array;
use tensorhold::{AveragingProxy, Error, Result, Round};

use crate::support::{add, assert_refused, commit_add, commit_row, counters, elements};

#[test]
fn a_commit_with_a_bad_number_is_refused_whole() -> Result<()> {
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let table = counters(4, 33);
        commit_add(&table, 7, 0, 1.0);
        let mut writer = table.writer(7)?;
        add(&mut writer, 0, 1.0);
        writer.writeable(3)?[0] = bad;
        writer.writeable(2)?[32] = bad;
        assert_refused!(
            writer.commit(),
            Error::NotFinite {
                row: 2,
                key: Some(7),
                ..
            }
        );

        assert_eq!(table.pending_copies(), 1);
        commit_add(&table, 7, 0, 2.0);
        table.collapse()?;
        assert_eq!(elements(&table), [&[3.0; 33][..], &[0.0; 99]].concat());
    }
    Ok(())
}

#[test]
fn a_refused_collapse_publishes_nothing_until_its_copies_are_discarded() -> Result<()> {
    let table = counters(2, 1);
    commit_add(&table, 0, 0, 1.0);
    commit_add(&table, 0, 1, f32::MAX);
    commit_add(&table, 1, 1, f32::MAX);
    for _ in 0..2 {
        assert_refused!(
            table.collapse(),
            Error::NotFinite {
                row: 1,
                key: None,
                ..
            }
        );
        assert_eq!(
            (elements(&table), table.pending_copies()),
            (vec![0.0; 2], 3)
        );
    }
    assert!(table.discard_pending());
    assert!(!table.collapse()?);
    commit_add(&table, 0, 1, 2.0);
    table.collapse()?;
    assert_eq!(elements(&table), [0.0, 2.0]);
    Ok(())
}

#[test]
fn the_norm_limit_applies_to_commits_collapses_and_growth() -> Result<()> {
    let table = counters(2, 2).with_norm_limit(5.0)?;
    let mut writer = table.writer(4)?;
    writer.writeable(1)?.copy_from_slice(&[6.0, -8.0]);
    assert_refused!(
        writer.commit(),
        Error::NormLimit {
            row: 1,
            key: Some(4),
            norm: 10.0,
            ..
        }
    );
    assert_refused!(
        table.grow(array![[6.0, 8.0]].view()),
        Error::NormLimit { row: 2, .. }
    );

    commit_row(&table, 0, 0, &[3.0, 4.0]);
    commit_row(&table, 1, 0, &[3.0, 4.0]);
    assert_refused!(
        table.collapse(),
        Error::NormLimit {
            key: None,
            limit: 5.0,
            ..
        }
    );
    commit_row(&table, 1, 0, &[-3.0, 0.0]);
    table.collapse()?;
    assert_eq!(elements(&table), [0.0, 4.0, 0.0, 0.0]);
    Ok(())
}

#[test]
fn the_norm_limit_applies_to_a_late_change_where_it_lands() -> Result<()> {
    let table = counters(1, 1).with_norm_limit(5.0)?;
    let mut late = table.writer(0)?;
    add(&mut late, 0, 3.0);
    commit_add(&table, 1, 0, 3.0);
    table.collapse()?;
    assert_refused!(late.commit(), Error::NormLimit { norm: 6.0, .. });
    Ok(())
}

#[test]
fn norms_are_right_when_their_squares_are_out_of_range() -> Result<()> {
    for unit in [1e-200, 1e200] {
        for (limit, fits) in [(4.9, false), (5.1, true)] {
            let table = AveragingProxy::new(array![[0.0, 0.0]]).with_norm_limit(limit * unit)?;
            let grown = table.grow(array![[3.0 * unit, 4.0 * unit]].view());
            assert_eq!(grown.is_ok(), fits, "{grown:?}");
        }
    }
    Ok(())
}

#[test]
fn a_senseless_norm_limit_is_an_error() {
    for limit in [-1.0, f64::NAN] {
        assert_refused!(counters(1, 1).with_norm_limit(limit), Error::Invalid { .. });
    }
}

/// What the copy of a row of two `f32` counts as: twice its data, and 128 bytes.
const COPY: usize = 144;

#[test]
fn the_copy_limit_applies_to_each_writer_and_to_all_commits() -> Result<()> {
    let table = counters(4, 2).with_copy_memory_limit(2 * COPY);
    let mut writer = table.writer(0)?;
    assert_refused!(
        writer.rows([0, 1, 2]),
        Error::CopyLimit {
            needed: 432,
            limit: 288,
            ..
        }
    );
    writer.rows([2, 3, 2])?;
    assert_refused!(writer.writeable(0), Error::CopyLimit { .. });
    writer.commit()?;
    commit_add(&table, 0, 3, 1.0);

    let mut other = table.writer(1)?;
    add(&mut other, 0, 1.0);
    assert_refused!(other.commit(), Error::CopyLimit { key: 1, .. });
    assert_eq!(table.pending_copies(), 2);
    table.collapse()?;
    commit_add(&table, 1, 0, 1.0);
    Ok(())
}

#[test]
fn each_worker_of_a_round_gets_an_equal_share_of_the_copy_limit() -> Result<()> {
    let (table, round) = (
        counters(4, 2).with_copy_memory_limit(4 * COPY),
        Round::new(2)?,
    );
    let copy = |counts: [usize; 2]| round.run([&table], |w, [t]| t.rows(0..counts[w]).map(drop));
    assert_refused!(
        copy([0, 3]),
        Error::CopyLimit {
            key: 1,
            limit: 288,
            ..
        }
    );
    assert_eq!(copy([2, 2])?.stats.copies, 4);
    Ok(())
}
