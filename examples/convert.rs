//! Lists a checkpoint's tensors, or saves them in another format.
//!
//! ```sh
//! cargo run --release --example convert -- weights.npz model.safetensors
//! ```

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Parser;
use tensorhold::checkpoint::{self, Checkpoint, Options};

/// Lists a checkpoint's tensors, or saves them in another format.
#[derive(Parser)]
struct Arguments {
    /// A safetensors, npy or npz file, a shard index, or a model's folder.
    from: PathBuf,

    /// Where to save. The ending picks the format: .safetensors, .index.json, .npz or .npy.
    to: Option<PathBuf>,

    /// The most bytes in a shard, when TO is an index.
    #[arg(long, requires = "to")]
    shard_bytes: Option<u64>,

    /// Deflate an npz.
    #[arg(long, requires = "to")]
    compress: bool,

    /// Leave out the metadata, which NumPy's formats cannot hold.
    #[arg(long, requires = "to")]
    drop_metadata: bool,
}

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let from = checkpoint::open(&arguments.from)?;
    let Some(to) = arguments.to else {
        return match list(&from) {
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            listed => Ok(listed?),
        };
    };

    let mut options = Options::new().compress(arguments.compress);
    if let Some(bytes) = arguments.shard_bytes {
        options = options.shard_bytes(bytes);
    }
    if !arguments.drop_metadata {
        options = options.metadata(from.metadata());
    }
    Ok(options.save(&from.load()?, to)?)
}

/// Text from the file is quoted, so that it cannot pass for a line of its own or steer a terminal.
fn list(checkpoint: &Checkpoint) -> io::Result<()> {
    let mut out = io::stdout().lock();
    for (key, value) in checkpoint.metadata() {
        writeln!(out, "{key:?} = {value:?}")?;
    }
    for checkpoint::TensorInfo {
        name, dtype, shape, ..
    } in checkpoint.tensors()
    {
        writeln!(out, "{name:?} {dtype} {shape:?}")?;
    }
    Ok(())
}
