//! The averaging proxy, its writers and rounds, through the public API.

mod buffers;
mod growth;
mod limits;
mod overlap;
mod rounds;
mod rules;
mod shapes;
mod support;
mod threads;
mod writers;
