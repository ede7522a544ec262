//! What a snapshot has to do with files, beside being saved.

use std::collections::BTreeMap;
use std::path::Path;

use crate::checkpoint::fault::Fallible;
use crate::checkpoint::format::streamed::{Appender, Streamed};
use crate::checkpoint::saving::save_streamed;
use crate::embedding::placement::Placement;
use crate::embedding::read::StoreSnapshot;
use crate::embedding::table::Table;
use crate::error::{Error, Result};
use crate::sync::with_enough_stack;
use crate::tensor::DType;

/// The weights that are looked up at a time.
const BATCH: usize = 1 << 18;

impl StoreSnapshot {
    /// Writes what [`export`](Self::export) gives to a safetensors file, as the tensors `ids` (`U64`) and
    /// `weights` (`F32`). Only the ids are ever in memory together.
    ///
    /// **Not lock-free:** it replaces the file as [`checkpoint::save`](crate::checkpoint::save) does. On a
    /// mounted bucket that has no renames, it removes an old file once a hidden copy of the new one is complete.
    ///
    /// # Errors
    ///
    /// Those of `export`, and [`Error::Io`] if the disk refuses.
    /// [`Error::Checkpoint`] if the name promises another
    /// format, and [`Error::Invalid`] for a snapshot of one of several ranks.
    pub fn export_to(&self, table: &Table, path: impl AsRef<Path>) -> Result<()> {
        if self.0.placement != Placement::WHOLE {
            let reason = "it has only one rank's rows; save the store, and export from a follower";
            return Err(Error::invalid("snapshot", reason));
        }
        let (ids, path) = (self.ids(table)?, path.as_ref());
        let weights = |out: &mut Appender<'_>| -> Fallible<()> {
            for ids in ids.chunks(BATCH / table.dim()) {
                out.append(
                    self.lookup(table, ids)?
                        .as_slice()
                        .expect("it is in row-major order"),
                )?;
            }
            Ok(())
        };
        let tensors = [
            Streamed {
                name: "ids".into(),
                dtype: DType::U64,
                shape: vec![ids.len()],
                fill: Box::new(|out| Ok(ids.chunks(BATCH).try_for_each(|ids| out.append(ids))?)),
            },
            Streamed {
                name: "weights".into(),
                dtype: DType::F32,
                shape: vec![ids.len(), table.dim()],
                fill: Box::new(weights),
            },
        ];
        with_enough_stack(|| save_streamed(&tensors, path)).map_err(|fault| fault.saving(path))
    }

    /// The [metadata](crate::embedding::StoreFolder::save_with) of the save that a follower is serving, or
    /// that the store was restored from. It is empty for any other store, and no save repeats it by itself.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        static NONE: BTreeMap<String, String> = BTreeMap::new();
        self.0
            .origin
            .as_ref()
            .map_or(&NONE, |origin| &origin.metadata)
    }
}
