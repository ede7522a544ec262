//! Replacing files so that a crash loses nothing. The argument for one file is in [`replace`], and
//! for several in [`shards`](super::shards).

pub(crate) mod draft;
pub(crate) mod forward;
mod lock;
pub(crate) mod replace;
pub(super) mod sweep;
pub(crate) mod write_behind;
