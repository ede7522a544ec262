//! The rules that decide which rows a table evicts, and which waiting ids it drops. They are pure
//! arithmetic, with no shared state.
//!
//! | Module | Job |
//! |---|---|
//! | `admission` | which waiting ids are dropped when too many wait |
//! | `clock` | which steps count towards `evict_idle` |
//! | `frequency` | counts that decay, for eviction by frequency |

pub(super) mod admission;
mod clock;
pub(super) mod frequency;

pub(super) use clock::Clock;
