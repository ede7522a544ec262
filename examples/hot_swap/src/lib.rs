//! Runs the code in the manual's page on candle as tests. The example itself is `main.rs`.

#[cfg(doctest)]
#[doc = include_str!("../../../docs/serve/candle.md")]
struct Manual;
