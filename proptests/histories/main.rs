//! Histories recorded from real threads, checked for linearizability against the reference models.
//!
//! `HISTORIES` sets how many are recorded in all, and `HISTORIES_SEED` picks other programs:
//!
//! ```sh
//! HISTORIES=100000 cargo test --test histories -- --nocapture
//! ```

#[path = "../../tests/common/interrupt.rs"]
mod interrupt;

mod campaign;
mod check;
mod components;
mod planted;
mod record;
mod sealing;
mod stall;
