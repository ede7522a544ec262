//! Writers, collapses and readers running freely on real threads.

use std::sync::Barrier;
use std::thread;

use tensorhold::ndarray::Array2;
use tensorhold::{Error, Result};

use crate::support::{Dice, Table, add, counters, elements};

#[test]
fn threads_that_race_for_one_key_make_one_copy() -> Result<()> {
    let table = Table::new(Array2::zeros((1, 1)));
    let (start, all_asked) = (Barrier::new(4), Barrier::new(4));
    let race = || {
        start.wait();
        let writer = table.writer(5);
        all_asked.wait();
        let mut writer = writer?;
        add(&mut writer, 0, 1.0);
        writer.commit()
    };
    for turn in 1..=20_u8 {
        let results = thread::scope(|s| [(); 4].map(|()| s.spawn(race)).map(|t| t.join().unwrap()));
        let refused = |result: &&Result<()>| matches!(result, Err(Error::KeyInUse { key: 5, .. }));
        assert_eq!(results.iter().filter(refused).count(), 3);
        assert_eq!(table.pending_copies(), 1);
        assert_eq!(table.writer(5)?.readable(0)?, [f32::from(turn)]);
    }
    Ok(())
}

const ROWS: usize = 12;
const WIDTH: usize = 3;

/// Adds 1 to random rows, in many commits, and returns how often to each.
fn write_freely(table: &Table, key: u64) -> [f32; ROWS] {
    let (mut dice, mut added) = (Dice(key), [0.0; ROWS]);
    for _ in 0..400 {
        let mut writer = table.writer(key).unwrap();
        let rows = [(); 3].map(|()| dice.below(ROWS));
        rows.iter().for_each(|&row| add(&mut writer, row, 1.0));
        match dice.below(16) {
            0 => continue,
            1 => drop(table.grow(Array2::zeros((1, WIDTH)).view()).unwrap()),
            2..5 => thread::yield_now(),
            _ => {}
        }
        writer.commit().unwrap();
        rows.iter().for_each(|&row| added[row] += 1.0);
        if dice.below(8) == 0 {
            table.collapse().unwrap();
            let published = elements(table);
            assert!((0..ROWS).all(|row| published[row * WIDTH] >= added[row]));
        }
    }
    added
}

/// Collapses until `done`, and checks that rows are whole and never go back.
fn collapse_freely(table: &Table, done: impl Fn() -> bool) {
    let mut before = elements(table);
    while !done() {
        table.collapse().unwrap();
        let now = elements(table);
        assert!(now.chunks(WIDTH).all(|row| row == [row[0]; WIDTH]));
        assert!(before.iter().zip(&now).all(|(before, now)| before <= now));
        before = now;
        thread::yield_now();
    }
}

#[test]
fn every_change_counts_once_among_free_writers_and_collapses() -> Result<()> {
    let table = &counters(ROWS, WIDTH);
    let added = thread::scope(|scope| {
        let writers = [0, 1, 64, u64::MAX].map(|key| scope.spawn(move || write_freely(table, key)));
        let done = || writers.iter().all(|writer| writer.is_finished());
        thread::scope(|scope| {
            scope.spawn(|| collapse_freely(table, done));
            collapse_freely(table, done);
        });
        writers.map(|writer| writer.join().unwrap())
    });
    table.collapse()?;

    for (row, values) in elements(table).chunks(WIDTH).enumerate() {
        let total: f32 = added.iter().filter_map(|added| added.get(row)).sum();
        assert_eq!(values, [total; WIDTH], "row {row}");
    }
    Ok(())
}
