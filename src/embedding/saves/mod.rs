//! A store in a folder: saving it by deltas, restoring it, and following it from another process.
//!
//! | Module | Job |
//! |---|---|
//! | `format` | the folder's files: their names, the manifest, and a save's list of tables |
//! | `write`, `folder` | making a save; the folder that it goes to |
//! | `read` | checking and reading the files of a save |
//! | `restore`, `carry` | building a store from saves; adding another store's tables to it |
//! | `apply`, `follower` | applying saves to tables that have readers; serving them |
//! | `verify` | checking a whole folder |
//! | `export` | writing one table as a plain file |
//!
//! `docs/store-format.md` specifies the format, and stored folders depend on that.

mod apply;
mod carry;
mod export;
mod folder;
mod follower;
mod format;
mod read;
mod restore;
mod verify;
mod write;

pub use folder::StoreFolder;
pub use follower::StoreFollower;
pub use verify::VerifyReport;
pub use write::SaveReport;
