//! The rules that decide which rows and waiting ids a table loses. They are arithmetic, with no shared state.
//!
//! | Module | Job |
//! |---|---|
//! | `admission` | which waiting ids go when too many wait |
//! | `clock` | which steps count towards `evict_idle` |
//! | `frequency` | counts that decay, for eviction by frequency |

pub(super) mod admission;
mod clock;
pub(super) mod frequency;

pub(super) use clock::Clock;
