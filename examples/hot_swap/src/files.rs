//! Finding the model's files.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hf_hub::HFClientSync;

const OWNER: &str = "sentence-transformers";
const MODEL: &str = "all-MiniLM-L6-v2";

pub struct Files {
    pub config: PathBuf,
    pub tokenizer: PathBuf,
    pub weights: PathBuf,
}

impl Files {
    pub fn in_folder(folder: &Path) -> Result<Self> {
        Self::find(|name| {
            let path = folder.join(name);
            ensure!(path.is_file(), "there is no file {}", path.display());
            Ok(path)
        })
    }

    /// Uses Hugging Face's cache, and honours `HF_HOME` and `HF_ENDPOINT`.
    pub fn download() -> Result<Self> {
        let model = HFClientSync::new()?.model(OWNER, MODEL);
        Self::find(|name| {
            let advice = || format!("cannot download {name} of {MODEL}; name a folder that has it");
            model
                .download_file()
                .filename(name)
                .send()
                .with_context(advice)
        })
    }

    fn find(path_of: impl Fn(&str) -> Result<PathBuf>) -> Result<Self> {
        Ok(Self {
            config: path_of("config.json")?,
            tokenizer: path_of("tokenizer.json")?,
            weights: path_of("model.safetensors")?,
        })
    }
}
