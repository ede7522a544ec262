//! The writer's side of a map.
//!
//! | Module | Job |
//! |---|---|
//! | `chains` | the index and the free slots, and changes to chains of versions |
//! | `shortcuts`, `reclaim` | how an old lease finds its versions quickly, and garbage collection |
//! | `order` | the order of eviction |
//! | `map` | what one attempt at a step leaves for the next |
//! | `replace`, `edit` | one attempt's access to the map |
//! | `load`, `copy` | filling a map that has no reader yet, from a save or from another map |

mod chains;
mod copy;
mod edit;
#[cfg(feature = "checkpoint")]
mod load;
mod map;
mod order;
mod reclaim;
mod replace;
mod shortcuts;

pub(crate) use edit::Editor;
#[cfg(feature = "checkpoint")]
pub(crate) use load::Loading;
pub(crate) use map::RowMapWriter;
pub(crate) use order::{CLASS_SHIFT, Candidate};
pub(crate) use replace::{Replacing, Window};
