//! The dependency map against a plain set of triples: overlapping groups, repeated and missing
//! members, and colliding hashes.

#![no_main]

use tensorhold_fuzz::run;
use tensorhold_reference::dependency;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| run::<dependency::Real>(bytes));
