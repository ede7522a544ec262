//! The arithmetic of one row, and how it is laid out in a slot. Nothing here is shared between
//! threads.

mod decoder;
mod format;
mod ftrl;
mod halves;
mod init;
mod noise;
mod optimizer;
mod precision;
mod quantised;
mod update;
mod width;

pub(super) use decoder::Decoder;
pub(super) use format::Format;
pub use init::Init;
pub(super) use noise::Noise;
pub(super) use optimizer::check_rate;
pub use optimizer::{Method, Optimizer};
pub use precision::Precision;
pub(super) use precision::with_precision;
pub(super) use update::Update;
pub(super) use width::{ANY, Kernel};
