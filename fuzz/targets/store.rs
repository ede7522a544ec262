//! The embedding store against cloned maps: steps that fail, admission, eviction and held snapshots.

#![no_main]

use tensorhold_fuzz::run;
use tensorhold_reference::store;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| run::<store::Real>(bytes));
