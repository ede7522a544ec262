//! The state of a running graph: variables in layers, and the small stores beside them.
//!
//! | Module | Job |
//! |---|---|
//! | [`list`], [`stash`], [`flow`] | the small stores |
//! | [`key`], [`value`], [`usage`] | what a variable is, and how it is found and counted |
//! | [`layer`] | one layer's rules, and how it shows over another |
//! | [`stack`] | reading several layers at one instant: **the protocol** |
//! | [`interface`], [`space`] | the public trait and its two types |

mod flow;
mod interface;
mod key;
mod layer;
mod list;
mod space;
mod stack;
mod stash;
mod usage;
mod value;

pub use flow::{FlowPath, FrameState, NodeState};
pub use interface::Variables;
pub use key::VariableKey;
pub use list::TensorList;
pub use space::{VariableProxy, VariableSpace};
pub use stash::Stash;
pub use usage::Usage;
pub use value::Variable;
