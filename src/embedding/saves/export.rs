//! Exports a snapshot's table to a safetensors file, and gives a snapshot the metadata of its save.

use std::collections::BTreeMap;
use std::path::Path;

use bytemuck::cast_slice;
use pulp::Arch;

use super::read::too_large;
use crate::checkpoint::fault::Fallible;
use crate::checkpoint::format::streamed::{Appender, Streamed};
use crate::checkpoint::saving::save_streamed;
use crate::embedding::placement::Placement;
use crate::embedding::read::StoreSnapshot;
use crate::embedding::row::Precision;
use crate::embedding::table::Table;
use crate::embedding::versions::{Addresses, Heads};
use crate::error::{Error, Result};
use crate::rows::kernel::dispatch;
use crate::sync::with_enough_stack;
use crate::tensor::DType;

/// The number of weights that are looked up at a time.
const BATCH: usize = 1 << 18;

impl StoreSnapshot {
    /// Writes the result of [`export`](Self::export) to a safetensors file, as the tensors `ids`
    /// (`U64`) and `weights` (`F32`). All the ids are held in memory, but the rows are streamed.
    ///
    /// **Not lock-free:** it replaces the file as [`checkpoint::save`](crate::checkpoint::save)
    /// does. On a mounted bucket that has no renames, it removes an old file once a hidden copy of
    /// the new one is complete.
    ///
    /// # Errors
    ///
    /// The errors of `export`, and [`Error::Io`] if the file cannot be written.
    /// [`Error::Checkpoint`] if the file's extension is that of another format, and
    /// [`Error::Invalid`] if the store is sharded across several ranks.
    pub fn export_to(&self, table: &Table, path: impl AsRef<Path>) -> Result<()> {
        self.export_as(table, path, Precision::F32)
    }

    /// Like [`export_to`](Self::export_to), with the weights rounded to `precision`. Quantised
    /// `weights` are bytes (`U8`) in PyTorch's packed layout: each row has its codes, its scale and
    /// its bias.
    ///
    /// # Errors
    ///
    /// Also [`Error::Checkpoint`] if a weight is too large for `precision`.
    pub fn export_as(
        &self,
        table: &Table,
        path: impl AsRef<Path>,
        precision: Precision,
    ) -> Result<()> {
        if self.0.placement != Placement::WHOLE {
            let reason = "it has only one rank's rows; save the store, and export from a follower";
            return Err(Error::invalid("snapshot", reason));
        }
        let (ids, path) = (self.ids(table)?, path.as_ref());
        let (elements, rest) = precision.bytes(table.dim());
        let (dtype, columns) = match precision {
            Precision::F32 => (DType::F32, table.dim()),
            Precision::F16 => (DType::F16, table.dim()),
            Precision::BF16 => (DType::BF16, table.dim()),
            Precision::Int8 | Precision::Int4 => (DType::U8, elements + rest),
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
                dtype,
                shape: vec![ids.len(), columns],
                fill: Box::new(|out| self.append_rows(table, &ids, precision, out)),
            },
        ];
        with_enough_stack(|| save_streamed(&tensors, path)).map_err(|fault| fault.saving(path))
    }

    /// Writes the rows of `ids` to `out` in this `precision`. Rows that are already stored in that
    /// precision are copied unchanged.
    fn append_rows(
        &self,
        table: &Table,
        ids: &[u64],
        precision: Precision,
        out: &mut Appender<'_>,
    ) -> Fallible<()> {
        let (format, (elements, rest)) = (
            self.0.storage(table).setup.format,
            precision.bytes(table.dim()),
        );
        let (mut heads, mut addresses) = (Heads::default(), Addresses::default());
        let (mut floats, mut rounded) =
            (vec![0.0; format.dim], vec![0; precision.words(format.dim)]);
        for ids in ids.chunks(BATCH / format.dim) {
            heads.set(ids.iter().copied())?;
            let found = self
                .0
                .rows(table)
                .find(&mut heads, format.weights, &mut addresses)?;
            dispatch(
                Arch::new(),
                #[inline(always)]
                || {
                    for (position, &id) in ids.iter().enumerate() {
                        found.prefetch((position + 8).min(ids.len() - 1), format.weights.min(256));
                        let mut row = found.get(position, format.weights);
                        if precision != format.precision {
                            format.precision.load(row, &mut floats);
                            if !precision.encode(&floats, &mut rounded) {
                                return Err(too_large(table.name(), id, precision));
                            }
                            row = &rounded;
                        }
                        let row: &[u8] = cast_slice(row);
                        out.append(&row[..elements])?;
                        out.append(&row[row.len() - rest..])?;
                    }
                    Ok(())
                },
            )?;
        }
        Ok(())
    }

    /// The [metadata](crate::embedding::StoreFolder::save_with) of the save that a follower is
    /// serving, or that the store was restored from. It is empty for any other store. Later saves
    /// do not inherit it.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        static NONE: BTreeMap<String, String> = BTreeMap::new();
        self.0
            .origin
            .as_ref()
            .map_or(&NONE, |origin| &origin.metadata)
    }
}
