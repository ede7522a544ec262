//! Callbacks that panic, fail or call back in; threads that exit; values that outlive their
//! container. The dependency map's elements and predicates are in `tests/dependency`.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/interrupt.rs"]
mod interrupt;
mod saboteur;

mod exits;
mod outliving;
mod reclamation;
mod sharing;
mod sweeps;
