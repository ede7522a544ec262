//! A store in a folder: saving it by deltas, restoring it, and following it from another process.
//!
//! | Module | Job |
//! |---|---|
//! | `format` | the folder's files: their names, the manifest, and a save's list of tables |
//! | `write`, `folder` | making a save; the folder that it goes to |
//! | `read` | checking and reading the files of a save |
//! | `restore`, `carry` | building a store from saves; adding another store's tables to it |
//! | `follow` | serving a folder that another process saves to |
//! | `info`, `verify` | describing a whole folder; checking it |
//! | `export` | writing one table as a plain file |
//!
//! `docs/reference/store-format.md` specifies the format, which existing folders depend on. It also
//! defines the terms used here. In short, a *full* save has all rows, and a *delta* has the changes
//! since the save before it. A *chain* is a full save and the deltas that follow it, and the
//! *manifest* is the file that lists the chains.

mod carry;
mod export;
mod folder;
mod follow;
mod format;
mod info;
mod read;
mod restore;
mod verify;
mod write;

pub use folder::StoreFolder;
pub use follow::{FollowerOptions, FollowerStatus, StoreFollower};
pub use info::{SaveInfo, TableInfo};
pub use verify::VerifyReport;
pub use write::SaveReport;
