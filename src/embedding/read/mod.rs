//! Reading rows: snapshots, and the lookups that they share with writers.

mod lookup;
mod pooling;
mod snapshot;

pub(super) use lookup::{Reading, into_array, into_new_array};
pub use snapshot::StoreSnapshot;
