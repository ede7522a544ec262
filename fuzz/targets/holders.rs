//! Both holders, and `DeviceLocal`, against their models. The first byte chooses.

#![no_main]

use tensorhold_fuzz::run;
use tensorhold_reference::{device_local, holder};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match bytes {
    [0, rest @ ..] => run::<device_local::Real>(rest),
    _ => run::<holder::Real>(bytes),
});
