//! A version's buffer is reused when nobody holds it, and only then.

use std::ops::Range;

use tensorhold::ndarray::{Array2, array};
use tensorhold::{Error, Result, Round, Tensor};

use crate::support::{Dice, Table, add, assert_refused, commit_add, counters, elements};

/// Adds 1 to `rows` in a round, and returns how many tables that copied whole.
fn copied_by_rows(table: &Table, rows: Range<usize>) -> usize {
    let outcome = Round::new(1).unwrap().run([table], |_, [writer]| {
        rows.clone().for_each(|row| add(writer, row, 1.0));
        Ok(())
    });
    outcome.unwrap().stats.copied_tables
}

fn copied_by_round(table: &Table, row: usize) -> usize {
    copied_by_rows(table, row..row + 1)
}

/// A table of a mebibyte that has both of its usual buffers.
fn warm_table() -> Table {
    let table = counters(1 << 15, 8);
    assert_eq!(copied_by_round(&table, 0), 1);
    table
}

#[test]
fn collapses_take_turns_with_two_buffers() -> Result<()> {
    let array = Array2::zeros((8, 1));
    let mut addresses = vec![array.as_ptr()];
    let table = Table::new(array);
    for row in 0..8 {
        commit_add(&table, 0, row, 1.0);
        table.collapse()?;
        addresses.push(table.snapshot().as_slice().as_ptr());
    }
    assert_ne!(addresses[0], addresses[1]);
    assert_eq!(addresses[2..], addresses[..7]);
    assert_eq!(elements(&table), [1.0; 8]);
    Ok(())
}

#[test]
fn a_round_does_not_copy_the_table_while_an_old_version_is_held() -> Result<()> {
    let table = counters(3, 1);
    assert_eq!([0, 1, 2].map(|row| copied_by_round(&table, row)), [1, 0, 0]);
    let held = Tensor::from(table.snapshot());
    assert_eq!([0, 1, 2].map(|row| copied_by_round(&table, row)), [0, 0, 0]);
    assert_eq!(held.view::<f32>()?.as_slice(), Some(&[1.0; 3][..]));
    assert_eq!(elements(&table), [2.0; 3]);
    Ok(())
}

#[test]
fn a_reused_buffer_gets_a_new_tensor_id() {
    let table = counters(1, 1);
    let first = Tensor::from(table.snapshot()).id();
    assert_eq!([0, 0].map(|row| copied_by_round(&table, row)), [1, 0]);
    assert_ne!(Tensor::from(table.snapshot()).id(), first);
}

#[test]
fn no_row_is_stale_and_no_held_snapshot_changes() -> Result<()> {
    let (table, mut dice) = (counters(6, 1), Dice(3));
    let (mut expected, mut held) = (elements(&table), Vec::new());
    for _ in 0..500 {
        let row = dice.below(expected.len());
        match dice.below(12) {
            0..4 => {
                commit_add(&table, 0, row, 1.0);
                table.collapse()?;
                expected[row] += 1.0;
            }
            4..8 => {
                copied_by_round(&table, row);
                expected[row] += 1.0;
            }
            8 => {
                table.grow(array![[2.0]].view())?;
                expected.push(2.0);
            }
            9 => {
                commit_add(&table, 0, 0, 1.0);
                (1..3).for_each(|key| commit_add(&table, key, row, f32::MAX));
                assert_refused!(table.collapse(), Error::NotFinite { .. });
                table.discard_pending();
            }
            _ => held.push((table.snapshot(), expected.clone())),
        }
        assert_eq!(elements(&table), expected);
    }
    for (snapshot, expected) in held {
        assert_eq!(snapshot.as_slice(), expected);
    }
    Ok(())
}

/// Wide rows, so that overlays earn buffers, and buffers fall far enough behind to be shared out.
#[test]
fn versions_that_are_held_folded_and_let_go_at_random_keep_their_rows() -> Result<()> {
    const WIDTH: usize = 1024;
    let (table, mut dice) = (counters(300, WIDTH), Dice(5));
    let (mut expected, mut held) = (vec![0.0; 300], Vec::new());
    let ends = |row: &[f32]| [row[0], row[WIDTH - 1]];
    for _ in 0..1500 {
        match dice.below(20) {
            0..10 => {
                let mut writer = table.writer(0)?;
                for _ in 0..=dice.below(9) {
                    let row = dice.below(expected.len());
                    writer.writeable(row)?.fill(expected[row] + 1.0);
                    expected[row] += 1.0;
                }
                writer.commit()?;
                table.collapse()?;
            }
            10 => {
                let row = dice.below(expected.len());
                copied_by_round(&table, row);
                expected[row] += 1.0;
            }
            11 => {
                table.grow(Array2::from_elem((1, WIDTH), 2.0).view())?;
                expected.push(2.0);
            }
            12..16 => held.push((table.snapshot(), expected.clone())),
            _ if held.is_empty() => {}
            choice => {
                let (snapshot, expected) = held.swap_remove(dice.below(held.len()));
                let rows = match choice {
                    16 => Vec::from_iter(snapshot.as_slice().chunks(WIDTH).map(ends)),
                    _ => {
                        Vec::from_iter((0..expected.len()).map(|r| ends(snapshot.row(r).unwrap())))
                    }
                };
                assert_eq!(rows, Vec::from_iter(expected.iter().map(|&x| [x; 2])));
            }
        }
    }
    Ok(())
}

#[test]
fn a_folded_version_is_one_tensor_and_outlives_its_table() -> Result<()> {
    let table = counters(2, 1);
    table.grow(array![[3.0]].view())?;
    let (grown, resumed) = (table.snapshot(), Table::from(table.snapshot()));
    drop(table);
    let [first, second] = [grown.clone(), grown].map(Tensor::from);
    assert_eq!(first.id(), second.id());
    assert_eq!(first.view::<f32>()?.as_slice(), Some(&[0.0, 0.0, 3.0][..]));
    commit_add(&resumed, 0, 2, 1.0);
    resumed.collapse()?;
    assert_eq!(elements(&resumed), [0.0, 0.0, 4.0]);
    Ok(())
}

#[test]
fn a_long_run_of_rounds_copies_the_table_once() {
    let table = counters(3, 1);
    let copied: usize = (0..50).map(|n| copied_by_round(&table, n % 3)).sum();
    assert_eq!(copied, 1);
}

#[test]
fn an_overlay_earns_a_third_buffer_above_a_sixteenth_of_the_table_and_a_fourth_above_half() {
    // In an overlay, a row takes its values and four words of index.
    let rows_in = |share: usize| (1 << 20) / share / (32 + 4 * size_of::<usize>());
    let copied = |rounds: &[usize]| {
        let table = warm_table();
        let mut held = vec![table.snapshot()];
        copied_by_round(&table, 0);
        let hold_and_write = |&rows: &usize| {
            held.push(table.snapshot());
            copied_by_rows(&table, 0..rows)
        };
        Vec::from_iter(rounds.iter().map(hold_and_write))
    };
    assert_eq!(copied(&[rows_in(16)]), [0]);
    assert_eq!(copied(&[rows_in(16) + 1, rows_in(2)]), [1, 0]);
    assert_eq!(copied(&[rows_in(16) + 1, rows_in(2) + 1]), [1, 1]);
}

#[test]
fn a_collapse_that_fails_gives_its_buffer_back() {
    let table = warm_table();
    (0..2).for_each(|key| commit_add(&table, key, 0, f32::MAX));
    assert_refused!(table.collapse(), Error::NotFinite { .. });
    table.discard_pending();
    assert_eq!(copied_by_rows(&table, 0..2000), 0);
}

#[test]
fn a_buffer_is_copied_whole_only_if_it_was_held_while_most_rows_changed() {
    for (rounds, copied) in [(4, 0), (16, 1)] {
        let table = warm_table();
        let held = table.snapshot();
        for round in 0..rounds {
            copied_by_rows(&table, 2000 * round..2000 * (round + 1));
        }
        drop(held);
        assert_eq!(copied_by_round(&table, 0), copied, "{rounds} rounds");
    }
}
