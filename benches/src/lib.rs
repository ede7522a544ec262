//! What the benchmarks share. Their results are in `docs/performance.md`.

pub mod timing;
