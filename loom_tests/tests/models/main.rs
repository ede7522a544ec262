//! Loom models of tensorhold, through its public API.

mod collapse;
mod harness;
mod map;
mod replica;
mod snapshot;

use std::sync::Arc;

use tensorhold::ndarray::arr0;
use tensorhold::{ConcurrentHolder, Holder, Tensor};

fn scalar(value: i32) -> Tensor {
    arr0(value).into()
}

fn value(tensor: &Tensor) -> i32 {
    tensor.view::<i32>().unwrap()[[]]
}

/// A holder in which "w" and each of `others` is 1.
fn holder_with(others: &[String]) -> Arc<ConcurrentHolder> {
    let holder = ConcurrentHolder::new();
    for name in others.iter().map(String::as_str).chain(["w"]) {
        holder.set(name, scalar(1)).unwrap();
    }
    Arc::new(holder)
}

/// Replaces the 1 under "w" with a 2, and returns it. A tensor that is dropped only after the race
/// saves the interleavings of its count, which are `Arc`'s business.
fn set_w(holder: &ConcurrentHolder) -> Tensor {
    let displaced = holder.set("w", scalar(2)).unwrap().unwrap();
    assert_eq!(value(&displaced), 1);
    displaced
}
