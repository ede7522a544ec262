//! A store in a folder: saving it by deltas, restoring it, and following it from another process.
//!
//! | Module | Job |
//! |---|---|
//! | `settings` | a table's settings, as the manifest spells them |
//! | `manifest` | the list of saves and their files |
//! | `write`, `read` | the files of a table's rows |
//! | `turn` | how a save takes effect at one instant, whatever crashes or races with it |
//! | `policy`, `folder` | when a save is a delta and what is kept; saving |
//! | `restore` | building a store from saves |
//! | `apply`, `follower` | applying saves to tables that have readers; serving them |
//!
//! `docs/store-format.md` specifies the format, and stored folders depend on that.

mod apply;
mod export;
mod folder;
mod follower;
mod manifest;
mod policy;
mod read;
mod restore;
mod settings;
mod turn;
mod write;

pub use folder::{SaveReport, StoreFolder};
pub use follower::StoreFollower;
