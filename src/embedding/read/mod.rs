//! Reading rows: snapshots, and the lookups that they share with writers.

mod lookup;
mod snapshot;

pub(super) use lookup::{Lookup, Unknown};
pub use snapshot::StoreSnapshot;
