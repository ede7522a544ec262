//! A store in a folder: saving it by deltas, restoring it, and following it from another process.
//!
//! | Module | Job |
//! |---|---|
//! | `settings` | a table's settings, as the manifest spells them |
//! | `manifest` | the list of saves and their files |
//! | `write`, `folder` | making a save; the folder that it goes to |
//! | `read` | checking and reading its files |
//! | `restore` | building a store from saves |
//! | `apply`, `follower` | applying saves to tables that have readers; serving them |
//!
//! `docs/store-format.md` specifies the format, and stored folders depend on that.

mod apply;
mod export;
mod folder;
mod follower;
mod manifest;
mod read;
mod restore;
mod settings;
mod write;

pub use folder::StoreFolder;
pub use follower::StoreFollower;
pub use write::SaveReport;
