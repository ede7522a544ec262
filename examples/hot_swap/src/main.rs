//! MiniLM embeds sentences on several threads while its weights are replaced.
//!
//! The model is candle's own BERT, unchanged. Every embedding is compared, bit for bit, with what
//! candle gives without tensorhold for each of the two sets of weights.

mod embedder;
mod files;
mod round_trip;
mod swapping;
mod weights;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

use embedder::Embedder;
use files::Files;
use weights::Weights;

/// Embeds sentences on several threads while the weights are replaced, and checks every embedding.
#[derive(Debug, Parser)]
struct Settings {
    /// A BERT model's config.json, tokenizer.json and model.safetensors. Without it,
    /// sentence-transformers/all-MiniLM-L6-v2 is downloaded (91 MB) and cached.
    folder: Option<PathBuf>,

    /// Threads that embed. One more replaces the weights.
    #[arg(long, default_value = "3")]
    threads: NonZeroUsize,

    /// How many times to replace the weights.
    #[arg(long, default_value = "6")]
    swaps: NonZeroUsize,

    /// Replace the tensors one at a time, which is a mistake, to see the check fail.
    #[arg(long)]
    one_by_one: bool,
}

fn main() -> Result<()> {
    let settings = Settings::parse();
    let files = match &settings.folder {
        Some(folder) => Files::in_folder(folder)?,
        None => Files::download()?,
    };
    let embedder = Embedder::new(&files)?;
    let scratch = tempfile::tempdir()?;

    let count = round_trip::check(&files.weights, &scratch.path().join("copy.safetensors"))?;
    println!("{count} tensors survive load and save bit for bit");

    let tuned = scratch.path().join("tuned.safetensors");
    let changed = weights::write_tuned(&files.weights, &tuned)?;
    let sets = [
        Weights::load(&files.weights, &embedder)?,
        Weights::load(&tuned, &embedder)?,
    ];

    let [original, tuned] = swapping::run(&settings, &embedder, &sets, &changed)?;
    println!(
        "each swap converted only the {} tensors that changed",
        changed.len()
    );
    println!(
        "{original} embeddings equal candle's for the original weights, {tuned} for the tuned \
         weights, and none is a mixture"
    );
    Ok(())
}
