//! The files in a store's folder. These modules validate everything that they read.
//!
//! | Module | Job |
//! |---|---|
//! | `names` | the names of files, and listing a folder |
//! | `file` | a manifest's entry for one file |
//! | `settings`, `contents` | a save's list of tables |
//! | `manifest` | the list of saves |
//! | `version_1` | the manifest of the first format |
//! | `newest` | finding a folder's newest manifest |

mod contents;
mod file;
mod manifest;
mod names;
mod newest;
mod settings;
mod version_1;

pub(super) use contents::{Contents, Part, SavedTable};
pub(super) use file::{File, Hex};
pub(super) use manifest::{MARKER_TEXT, MAX_BYTES, MAX_STEP, Manifest, Save};
pub(super) use names::{Listing, MARKER, Tag, manifest_name};
pub(super) use newest::{NOT_A_FOLDER, Newest};
pub(super) use settings::Settings;
