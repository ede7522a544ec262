//! Variables, spaces, proxies and the small stores beside them, through the public API.

#[path = "../common/mod.rs"]
mod common;
mod fixtures;

mod api;
mod layers;
mod lists;
mod proxies;
mod races;
mod spaces;
mod stores;
