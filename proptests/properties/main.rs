//! Seeded property tests. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` widen or move the search.

mod machines;
mod rules;

use proptest::test_runner::{Config, RngSeed};

/// `cases` cases from a fixed seed, unless the environment says otherwise.
fn config(cases: u32) -> Config {
    proptest::test_runner::contextualize_config(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })
}
