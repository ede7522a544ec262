//! Making a save.
//!
//! | Module | Job |
//! |---|---|
//! | `rows` | the files of the tables' rows |
//! | `files` | writing each file once |
//! | `turn` | how a save takes effect at one instant, whatever crashes or races with it |
//! | `claim` | which store may save to a folder |
//! | `policy` | when a save is a delta, and what is kept |
//! | `save` | one save, by one rank or several |

mod claim;
mod files;
mod policy;
mod rows;
mod save;
mod turn;

pub(super) use files::create_folder;
pub(super) use policy::Policy;
pub use save::SaveReport;
pub(super) use save::Saving;
