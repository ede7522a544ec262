//! Trains a table on the CPU while a kernel scores queries against its newest replica on a GPU.
//! Every answer is checked, bit for bit, against the CPU's on the same version.
//!
//! ```sh
//! cargo run --features cuda --example gpu_search
//! ```

use std::sync::Arc;
use std::thread;

use anyhow::{Result, ensure};
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use tensorhold::cuda::{Gpu, GpuTensor};
use tensorhold::ndarray::{Array2, Ix2};
use tensorhold::{AveragingProxy, Combine, ConcurrentHolder, Holder, Replication, Round, Tensor};

const ROWS: usize = 10_000;
const WIDTH: usize = 32;
const ROUNDS: usize = 200;

/// Pulls a few rows towards their neighbours in each round, and publishes every version. The holder
/// notes which rows changed, and the next get sends only those.
fn train(table: &AveragingProxy, holder: &ConcurrentHolder<Gpu>) -> Result<()> {
    let round = Round::new(8)?;
    for number in 0..ROUNDS {
        let outcome = round.run([table], |worker, [table]| {
            let mut random = fastrand::Rng::with_seed((number * round.workers() + worker) as u64);
            for _ in 0..2 {
                let row = random.usize(..ROWS);
                let neighbour = table.readable(row ^ 1)?.to_vec();
                for (value, goal) in table.writeable(row)?.iter_mut().zip(neighbour) {
                    *value += 0.5 * (goal - *value);
                }
            }
            Ok(())
        })?;
        let [version] = outcome.snapshots;
        holder.set("items", version.into())?;
    }
    Ok(())
}

/// A kernel of our own, launched through cudarc on a stream of our own.
struct Scorer {
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
}

impl Scorer {
    fn new() -> Result<Self> {
        let context = CudaContext::new(0)?;
        let module = context.load_module(Ptx::from_src(include_str!("score.ptx")))?;
        Ok(Self {
            stream: context.new_stream()?,
            kernel: module.load_function("score_rows")?,
        })
    }

    #[allow(unsafe_code)]
    fn score(&self, items: Arc<GpuTensor>, query: usize) -> Result<Vec<f32>> {
        let mut scores = self.stream.alloc_zeros::<f32>(ROWS)?;
        let [rows, row_bytes, query] = [ROWS, WIDTH * size_of::<f32>(), query].map(|n| n as u64);
        // SAFETY: cudarc's stream is in the primary context. The kernel takes these arguments, only
        // reads the table, and writes one score for each row.
        unsafe {
            items.read_on(self.stream.cu_stream().cast(), |table| {
                let mut launch = self.stream.launch_builder(&self.kernel);
                launch
                    .arg(&table)
                    .arg(&rows)
                    .arg(&row_bytes)
                    .arg(&query)
                    .arg(&mut scores);
                launch.launch(LaunchConfig::for_num_elems(ROWS as u32))
            })?;
        }
        drop(items); // The kernel may not have begun, and its memory will wait for it.
        Ok(self.stream.clone_dtoh(&scores)?)
    }
}

fn score_on_cpu(items: &Tensor, query: usize) -> Result<Vec<f32>> {
    let items = items.view::<f32>()?.into_dimensionality::<Ix2>()?;
    let dot = |row| {
        (0..WIDTH).fold(0.0, |sum, i| {
            items[[row, i]].mul_add(items[[query, i]], sum)
        })
    };
    Ok((0..ROWS).map(dot).collect())
}

fn main() -> Result<()> {
    let (gpu, mut random) = (Gpu::new(0)?, fastrand::Rng::with_seed(1));
    let (scorer, name) = (Scorer::new()?, gpu.name().to_owned());
    let rows = Array2::from_shape_simple_fn((ROWS, WIDTH), || random.f32() - 0.5);
    let table = AveragingProxy::new(rows).with_rule(Combine::AdaSum);
    let holder = ConcurrentHolder::with_devices([gpu], Replication::Lazy);
    holder.set("items", table.snapshot().into())?;

    let mut answers = 0;
    let mut answer = || {
        // One snapshot gives a tensor and its replica of the same version.
        let (now, query) = (holder.snapshot(), random.usize(..ROWS));
        let (replica, items) = (now.get_on(0, "items")?, now.get("items")?.clone());
        drop(now);
        let scores = scorer.score(replica, query)?;
        ensure!(
            scores == score_on_cpu(&items, query)?,
            "the GPU's scores for row {query} are wrong"
        );
        answers += 1;
        Ok(())
    };
    answer()?;
    thread::scope(|scope| {
        let trainer = scope.spawn(|| train(&table, &holder));
        while !trainer.is_finished() {
            answer()?;
        }
        trainer.join().expect("training does not panic")
    })?;
    answer()?;
    println!("{name} answered {answers} queries over {ROUNDS} rounds, all as the CPU does.");
    Ok(())
}
