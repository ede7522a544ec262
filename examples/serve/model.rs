//! One published version, ready to serve.

use std::sync::Arc;

use anyhow::{Context, Result};
use tensorhold::{ConcurrentHolder, Holder, Snapshot, SupplierHolder, Tensor, VariableSpace};

pub struct Model {
    pub version: u64,
    /// The published weights and the derived one, under their names.
    pub weights: Arc<VariableSpace>,
}

impl Model {
    pub fn new(snapshot: &Snapshot) -> Result<Self> {
        let overlay = SupplierHolder::new(ConcurrentHolder::new());
        overlay.restore(snapshot)?;

        // The supplier reads the snapshot. If it read the trainer's holder, it could derive the
        // decoder from a newer version than the other weights have.
        let source = snapshot.clone();
        overlay.set_supplier("decoder", move || {
            Ok(Tensor::from(source.get("encoder")?.view::<f32>()?.t()))
        });

        Ok(Self {
            version: version_of(snapshot)?,
            weights: Arc::new(VariableSpace::from(&overlay.resolve()?)),
        })
    }

    /// Moves to the version in `snapshot`, unless this is it.
    pub fn follow(&mut self, snapshot: &Snapshot) -> Result<()> {
        if version_of(snapshot)? != self.version {
            *self = Self::new(snapshot)?;
        }
        Ok(())
    }
}

fn version_of(snapshot: &Snapshot) -> Result<u64> {
    let version = snapshot.get("version")?.view::<u64>()?;
    version.first().copied().context("the version is empty")
}
