//! Making a save.
//!
//! | Module | Job |
//! |---|---|
//! | `rows` | the files of a table's rows |
//! | `turn` | how a save takes effect at one instant, whatever crashes or races with it |
//! | `policy` | when a save is a delta, and what is kept |
//! | `save` | one save, by one rank or several |

mod policy;
mod rows;
mod save;
mod turn;

pub(super) use policy::Policy;
pub use save::SaveReport;
pub(super) use save::Saving;
pub(super) use turn::create_folder;
