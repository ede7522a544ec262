//! Reading rows: snapshots, and the lookups that they share with writers.

mod changes;
mod lookup;
mod pooling;
mod snapshot;

pub use changes::Changes;
pub(super) use lookup::{Reading, into_array, into_new_array};
pub use snapshot::StoreSnapshot;
