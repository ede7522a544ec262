//! Operations made in the middle of a collapse, which its rule holds still.

use std::cell::Cell;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Once, Weak};
use std::thread::{self, Scope, ScopedJoinHandle};

use tensorhold::ndarray::{Array2, array};
use tensorhold::{Combine, Error, Result};

use crate::support::{Dice, Table, add, assert_refused, commit_add, commit_row, elements};

/// What a paused rule does to its result when it goes on.
type Ending = fn(&mut [f32]);

thread_local! {
    /// Where this thread's next call of the rule reports, and then waits.
    static GATE: Cell<Option<(Sender<()>, Receiver<Ending>)>> = const { Cell::new(None) };
}

fn sum(row: &[f32], copies: &[&[f32]], out: &mut [f32]) {
    out[0] += copies.iter().map(|copy| copy[0] - row[0]).sum::<f32>();
}

/// Two rows of one zero, under a rule that sums changes and can be paused.
fn pausable() -> Table {
    Table::new(Array2::zeros((2, 1))).with_rule(Combine::custom(|row, copies, out| {
        sum(row, copies, out);
        if let Some((arrived, ending)) = GATE.take() {
            arrived.send(()).unwrap();
            ending.recv().into_iter().for_each(|ending| ending(out));
        }
    }))
}

/// A collapse that has fixed its input and not yet published, unless it had no use for the rule.
struct Paused<'scope> {
    ending: Sender<Ending>,
    thread: ScopedJoinHandle<'scope, Result<bool>>,
}

impl<'scope> Paused<'scope> {
    fn collapse(scope: &'scope Scope<'scope, '_>, table: &'scope Table) -> Self {
        let ((arrived, arrival), (ending, gate)) = (mpsc::channel(), mpsc::channel());
        let thread = scope.spawn(move || {
            GATE.set(Some((arrived, gate)));
            let published = table.collapse();
            GATE.set(None);
            published
        });
        arrival.recv().ok();
        Self { ending, thread }
    }

    fn end(self, ending: Ending) -> thread::Result<Result<bool>> {
        self.ending.send(ending).ok();
        self.thread.join()
    }

    fn finish(self) -> Result<bool> {
        self.end(|_| {}).unwrap()
    }

    fn fail(self) -> Result<bool> {
        self.end(|out| out.fill(f32::NAN)).unwrap()
    }
}

/// Runs `test` during a collapse of row 0, to which key 0 has added 1 and key 1 has added 2.
fn mid_collapse(test: impl FnOnce(&Table, Paused<'_>) -> Result<()>) -> Result<()> {
    let table = pausable();
    commit_add(&table, 0, 0, 1.0);
    commit_add(&table, 1, 0, 2.0);
    thread::scope(|scope| test(&table, Paused::collapse(scope, &table)))
}

fn collapsed(table: &Table) -> Vec<f32> {
    table.collapse().unwrap();
    assert_eq!(table.pending_copies(), 0);
    elements(table)
}

#[test]
fn readers_see_the_old_version_and_its_copies_until_the_collapse_ends() -> Result<()> {
    mid_collapse(|table, collapse| {
        assert_eq!(elements(table), [0.0, 0.0]);
        assert!(table.is_written(0, 1));
        assert_eq!(table.writer(1)?.readable(0)?, [2.0]);
        assert_eq!(table.writer(2)?.readable(0)?, [0.0]);
        assert!(collapse.finish()?);
        assert_eq!(elements(table), [3.0, 0.0]);
        Ok(())
    })
}

#[test]
fn a_commit_during_a_collapse_counts_in_the_next() -> Result<()> {
    mid_collapse(|table, collapse| {
        commit_add(table, 2, 0, 4.0);
        commit_add(table, 2, 1, 8.0);
        assert!(collapse.finish()?);
        assert_eq!(elements(table), [3.0, 0.0]);
        assert_eq!(table.writer(2)?.readable(0)?, [7.0]);
        assert_eq!(collapsed(table), [7.0, 8.0]);
        Ok(())
    })
}

#[test]
fn a_key_reopens_before_during_and_after_its_copy_is_published() -> Result<()> {
    mid_collapse(|table, collapse| {
        commit_add(table, 0, 0, 4.0);
        commit_add(table, 0, 0, 8.0);
        let mut across = table.writer(0)?;
        assert_eq!(across.readable(0)?, [13.0]);
        assert!(collapse.finish()?);
        add(&mut across, 0, 16.0);
        across.commit()?;
        commit_add(table, 0, 0, 32.0);
        assert_eq!(table.pending_copies(), 1);
        assert_eq!(collapsed(table), [63.0, 0.0]);
        Ok(())
    })
}

#[test]
fn growth_during_a_collapse_is_kept() -> Result<()> {
    mid_collapse(|table, collapse| {
        table.grow(array![[5.0]].view())?;
        commit_add(table, 0, 2, 1.0);
        assert!(collapse.finish()?);
        assert_eq!(elements(table), [3.0, 0.0, 5.0]);
        assert_eq!(collapsed(table), [3.0, 0.0, 6.0]);
        Ok(())
    })
}

#[test]
fn a_discard_during_a_collapse_leaves_it_nothing_to_publish() -> Result<()> {
    mid_collapse(|table, collapse| {
        commit_add(table, 2, 1, 4.0);
        assert!(table.discard_pending());
        assert!(!collapse.finish()?);
        assert_eq!(collapsed(table), [0.0, 0.0]);
        Ok(())
    })
}

#[test]
fn a_second_collapse_overtakes_a_stalled_one() -> Result<()> {
    mid_collapse(|table, stalled| {
        commit_add(table, 0, 0, 4.0);
        assert!(table.collapse()?);
        assert_eq!(elements(table), [7.0, 0.0]);
        assert!(!stalled.finish()?);
        assert_eq!(collapsed(table), [7.0, 0.0]);
        Ok(())
    })
}

#[test]
fn an_overtaken_collapse_does_not_chase_later_commits() -> Result<()> {
    mid_collapse(|table, stalled| {
        assert!(table.collapse()?);
        commit_add(table, 0, 0, 4.0);
        assert!(!stalled.finish()?);
        assert_eq!(table.pending_copies(), 1);
        assert_eq!(collapsed(table), [7.0, 0.0]);
        Ok(())
    })
}

#[test]
fn a_refused_collapse_leaves_one_copy_for_each_row_and_key() -> Result<()> {
    mid_collapse(|table, collapse| {
        commit_add(table, 0, 0, 4.0);
        commit_add(table, 2, 1, 8.0);
        assert_refused!(collapse.fail(), Error::NotFinite { row: 0, .. });
        assert_eq!(elements(table), [0.0, 0.0]);
        assert_eq!(table.pending_copies(), 3);
        assert_eq!(collapsed(table), [7.0, 8.0]);
        Ok(())
    })
}

#[test]
fn a_rule_that_panics_leaves_its_copies_open_to_mending() -> Result<()> {
    mid_collapse(|table, collapse| {
        assert!(collapse.end(|_| panic!("in the rule")).is_err());
        commit_row(table, 0, 0, &[4.0]);
        assert_eq!(table.pending_copies(), 2);
        assert_eq!(collapsed(table), [6.0, 0.0]);
        Ok(())
    })
}

#[test]
fn a_copy_that_overflows_on_the_new_version_is_refused_and_can_be_mended() -> Result<()> {
    mid_collapse(|table, collapse| {
        commit_row(table, 2, 0, &[f32::MAX]);
        assert!(collapse.end(|out| out.fill(f32::MAX)).unwrap()?);
        assert_refused!(table.collapse(), Error::NotFinite { key: Some(2), .. });
        commit_row(table, 2, 0, &[1.0]);
        assert_eq!(collapsed(table), [1.0, 0.0]);
        Ok(())
    })
}

#[test]
fn a_rule_may_call_back_into_its_table() {
    let table = Arc::new_cyclic(|table: &Weak<Table>| {
        let (table, once) = (table.clone(), Once::new());
        Table::new(array![[0.0]]).with_rule(Combine::custom(move |row, copies, out| {
            once.call_once(|| commit_add(&table.upgrade().unwrap(), 0, 0, 4.0));
            sum(row, copies, out);
        }))
    });
    commit_add(&table, 0, 0, 1.0);
    commit_add(&table, 1, 0, 2.0);
    assert!(table.collapse().unwrap());
    assert_eq!(elements(&table), [3.0]);
    assert_eq!(collapsed(&table), [7.0]);
}

#[test]
fn every_change_counts_once_in_random_orders_of_all_operations() {
    for seed in 0..150 {
        let table = pausable();
        let expected = thread::scope(|scope| play(scope, &table, Dice(seed)));
        assert_eq!(collapsed(&table), expected, "seed {seed}");
    }
}

/// Makes random steps, and returns the sum of the committed changes that were not discarded.
fn play<'scope>(
    scope: &'scope Scope<'scope, '_>,
    table: &'scope Table,
    mut dice: Dice,
) -> Vec<f32> {
    let mut expected = elements(table);
    let mut writers = [None, None, None, None];
    let mut paused = Vec::new();
    for step in 1..=80_u8 {
        match dice.below(32) {
            0..22 => {
                let key = dice.below(writers.len());
                let Some(mut writer) = writers[key].take() else {
                    writers[key] = Some(table.writer(key as u64).unwrap());
                    continue;
                };
                for row in [0, dice.below(writer.nrows())] {
                    add(&mut writer, row, step.into());
                    expected[row] += f32::from(step);
                }
                writer.commit().unwrap();
            }
            22..26 => paused.push(Paused::collapse(scope, table)),
            26..30 if !paused.is_empty() => {
                let collapse = paused.swap_remove(dice.below(paused.len()));
                if dice.below(3) > 0 {
                    collapse.finish().unwrap();
                } else if let refused @ Err(_) = collapse.fail() {
                    assert_refused!(refused, Error::NotFinite { key: None, .. });
                }
            }
            30 => {
                table.grow(array![[1.0]].view()).unwrap();
                expected.push(1.0);
            }
            31 if dice.below(4) == 0 => {
                table.discard_pending();
                expected = elements(table);
            }
            _ => {}
        }
    }
    for collapse in paused {
        collapse.finish().unwrap();
    }
    expected
}
