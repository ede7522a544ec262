//! The averaging proxy against a list of rows: overlapping writers, collapses, growth and rounds.

#![no_main]

use tensorhold_fuzz::run;
use tensorhold_reference::table;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| run::<table::Real>(bytes));
