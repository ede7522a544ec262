//! Sentence embeddings in plain candle. Nothing here knows where the weights come from.

use std::fs;

use anyhow::{Context, Error, Result};
use candle_core::{Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config};
use tokenizers::Tokenizer;

use crate::files::Files;

pub const SENTENCES: [&str; 4] = [
    "The ferry leaves at dawn.",
    "Nobody waits for the writer.",
    "She tuned the piano during the concert.",
    "Où est la gare ?",
];

/// The bits of each number, so that `==` is exact.
pub type Embedding = Vec<u32>;

pub struct Embedder {
    config: Config,
    /// The token ids of each of [`SENTENCES`], as a batch of one.
    tokens: Vec<Tensor>,
}

impl Embedder {
    pub fn new(files: &Files) -> Result<Self> {
        let config = serde_json::from_slice(&fs::read(&files.config)?)
            .with_context(|| format!("{} does not describe a BERT", files.config.display()))?;
        let mut tokenizer = Tokenizer::from_file(&files.tokenizer)
            .map_err(Error::from_boxed)
            .with_context(|| format!("cannot read {}", files.tokenizer.display()))?;
        tokenizer.with_padding(None);
        let tokenise = |sentence: &&str| {
            let encoding = tokenizer
                .encode(*sentence, true)
                .map_err(Error::from_boxed)?;
            Ok(Tensor::new(encoding.get_ids(), &Device::Cpu)?.unsqueeze(0)?)
        };
        let tokens = SENTENCES.iter().map(tokenise).collect::<Result<_>>()?;
        Ok(Self { config, tokens })
    }

    /// Builds the model, and gives the mean of its token vectors, scaled to length 1.
    pub fn embed(&self, weights: VarBuilder, sentence: usize) -> Result<Embedding> {
        let model = BertModel::load(weights, &self.config)?;
        let tokens = &self.tokens[sentence];
        let vectors = model.forward(tokens, &tokens.zeros_like()?, None)?;
        let mean = vectors.squeeze(0)?.mean(0)?;
        let unit = mean.broadcast_div(&mean.sqr()?.sum_all()?.sqrt()?)?;
        Ok(unit.to_vec1()?.into_iter().map(f32::to_bits).collect())
    }
}
