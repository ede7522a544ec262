//! A store that spans ranks, which are threads here. `tests/mpi.rs` runs it between processes.

#[path = "../common/channels.rs"]
mod channels;
#[path = "../common/mod.rs"]
mod common;
mod failures;
mod job;
mod saves;
mod steps;
