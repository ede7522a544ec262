//! The two sets of weights, and the right answers for each.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, safetensors};
use candle_nn::VarBuilder;
use tensorhold::{Snapshot, checkpoint};

use crate::embedder::{Embedder, Embedding, SENTENCES};

pub struct Weights {
    /// The file as tensorhold loads it.
    pub tensors: Snapshot,
    /// Each sentence's embedding when candle loads the file itself.
    pub expected: Vec<Embedding>,
}

impl Weights {
    pub fn load(path: &Path, embedder: &Embedder) -> Result<Self> {
        let plain =
            VarBuilder::from_buffered_safetensors(fs::read(path)?, DType::F32, &Device::Cpu)?;
        let expected = (0..SENTENCES.len()).map(|sentence| embedder.embed(plain.clone(), sentence));
        Ok(Self {
            tensors: checkpoint::load(path)?,
            expected: expected.collect::<Result<_>>()?,
        })
    }
}

/// Stands in for fine-tuning: damps the output of every layer's attention. Returns the names of
/// the tensors that it changed.
pub fn write_tuned(original: &Path, tuned: &Path) -> Result<BTreeSet<String>> {
    let mut tensors = safetensors::load(original, &Device::Cpu)?;
    let mut changed = BTreeSet::new();
    for (name, tensor) in &mut tensors {
        if name.contains(".attention.output.dense.") {
            *tensor = tensor.affine(0.9, 0.0)?;
            changed.insert(name.clone());
        }
    }
    safetensors::save(&tensors, tuned)?;
    Ok(changed)
}
