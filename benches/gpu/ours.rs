//! Times uploads and refreshes for `beside_pytorch.py`, which names one on each line of input.
//! The argument is the number of rows.

use std::io::stdin;
use std::time::Instant;

use tensorhold::cuda::Gpu;
use tensorhold::ndarray::Array2;
use tensorhold::{AveragingProxy, ConcurrentHolder, Device, Holder, Replication, Result};

const WIDTH: usize = 128;

fn main() -> Result<()> {
    let rows = std::env::args().nth(1).and_then(|rows| rows.parse().ok());
    let rows: usize = rows.expect("the argument is the number of rows");
    let (gpu, mut random) = (Gpu::new(0)?, fastrand::Rng::with_seed(1));
    let table = AveragingProxy::new(Array2::from_shape_simple_fn((rows, WIDTH), || random.f32()));
    let holder = ConcurrentHolder::with_devices([gpu.clone()], Replication::Eager);
    holder.set("table", table.snapshot().into())?;

    for work in stdin().lines().map_while(|line| line.ok()) {
        let started;
        if work == "upload" {
            started = Instant::now();
            gpu.upload(&table.snapshot().into())?;
        } else {
            let mut writer = table.writer(0)?;
            for row in random.choose_multiple(0..rows, rows / 100) {
                writer
                    .writeable(row)?
                    .iter_mut()
                    .for_each(|value| *value += 1.0);
            }
            writer.commit()?;
            table.collapse()?;
            started = Instant::now();
            holder.set("table", table.snapshot().into())?;
        }
        println!("{}", started.elapsed().as_secs_f64());
    }
    Ok(())
}
