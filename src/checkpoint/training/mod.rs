//! What a training loop needs around its saves: a thread for them, and a way to be asked to stop.

mod interrupt;
mod saver;

pub use interrupt::Interrupt;
pub use saver::Saver;
