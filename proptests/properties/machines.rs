//! Each type against its reference model, over random sequences of every operation.

use arbitrary::Unstructured;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use tensorhold_reference::{self as reference, Input, Subject, compare};

/// The fuzzers' generator as a strategy, so that there is one list of operations.
fn generated<T: Input>() -> impl Strategy<Value = T> {
    any::<[u8; 32]>().prop_map(|bytes| Unstructured::new(&bytes).arbitrary().unwrap())
}

fn check<S: Subject>() {
    let runs = (generated(), prop::collection::vec(generated(), 0..60));
    let outcome = TestRunner::new(crate::config(256)).run(&runs, |(setup, ops)| {
        compare::<S>(&setup, &ops);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

macro_rules! machines {
    ($($module:ident)*) => {$(
        #[test]
        fn $module() {
            check::<reference::$module::Real>();
        }
    )*};
}

machines!(holder device_local table store dependency pool variables stash flow list);
