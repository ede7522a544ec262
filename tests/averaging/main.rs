//! The averaging proxy, its writers and rounds, through the public API.

mod buffers;
#[path = "../common/channels.rs"]
mod channels;
#[path = "../common/mod.rs"]
mod common;
mod growth;
mod limits;
mod overlap;
mod ranks;
mod resuming;
mod rounds;
mod rules;
mod shapes;
mod support;
mod threads;
mod writers;
