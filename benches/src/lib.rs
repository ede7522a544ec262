//! What the benchmarks share. Their results are in `docs/reference/performance.md`.

pub mod heap;
pub mod race;
pub mod report;
pub mod timing;
pub mod workloads;
