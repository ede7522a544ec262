//! Three layers of variables, and the stores beside them, against their models. The first byte
//! chooses.

#![no_main]

use tensorhold_fuzz::run;
use tensorhold_reference::{flow, list, pool, stash, variables};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match bytes {
    [0, rest @ ..] => run::<stash::Real>(rest),
    [1, rest @ ..] => run::<flow::Real>(rest),
    [2, rest @ ..] => run::<list::Real>(rest),
    [3, rest @ ..] => run::<pool::Real>(rest),
    _ => run::<variables::Real>(bytes),
});
