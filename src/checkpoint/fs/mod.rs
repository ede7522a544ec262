//! Replacing files so that a crash loses nothing. The argument for one file is in [`replace`], and
//! for several in [`shards`](super::shards).

pub(crate) mod draft;
mod lock;
pub(crate) mod replace;
pub(super) mod sweep;
mod write_behind;
