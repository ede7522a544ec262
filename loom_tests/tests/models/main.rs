//! Loom models of tensorhold, through its public API.

mod buffer_reuse;
mod dependency;
mod device_local;
mod follower;
mod harness;
mod holder;
mod last_reader;
mod pool;
mod ref_count;
mod store;
mod stores;
mod table;
mod variables;

use tensorhold::Tensor;
use tensorhold::ndarray::arr0;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let components = [
        harness::models(),
        ref_count::models(),
        holder::models(),
        device_local::models(),
        table::models(),
        buffer_reuse::models(),
        dependency::models(),
        variables::models(),
        stores::models(),
        store::models(),
        follower::models(),
        pool::models(),
        last_reader::models(),
    ];
    tensorhold_loom_tests::run(components.into_iter().flatten().collect())
}

fn scalar(value: u8) -> Tensor {
    arr0(value).into()
}

fn value(tensor: &Tensor) -> u8 {
    tensor.view::<u8>().unwrap()[[]]
}
