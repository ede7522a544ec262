//! Reads the weights of a save's part, in the precision that a follower serves.

use bytemuck::cast_slice_mut;
use pulp::Arch;

use crate::checkpoint::fault::Fallible;
use crate::checkpoint::format::listed::Elements;
use crate::embedding::row::Format;
use crate::embedding::saves::format::SavedTable;
use crate::embedding::saves::read::{Ids, PartReader, too_large};
use crate::rows::kernel::dispatch;
use crate::rows::room;

pub(super) const WHAT: &str = "a save's rows";

/// Reads a part's rows in order, and converts them from the `saved` format to the `served` one.
pub(super) struct Weights<'a> {
    elements: Elements<'a>,
    table: &'a str,
    saved: Format,
    served: Format,
    /// Buffers for one row, in its saved form and as floats.
    row: Vec<u32>,
    floats: Vec<f32>,
}

impl<'a> Weights<'a> {
    pub(super) fn of(
        part: &PartReader<'a>,
        ids: &Ids,
        table: &'a SavedTable,
        served: Format,
    ) -> Fallible<Self> {
        let config = table.settings.config();
        let saved = config.format()?;
        Ok(Self {
            elements: part.weights(ids, &config)?,
            table: &table.settings.name,
            saved,
            served,
            row: vec![0; saved.weights],
            floats: vec![0.0; saved.dim],
        })
    }

    /// Appends the rows of the part's next `ids` to `out`.
    pub(super) fn read(&mut self, ids: &[u64], out: &mut Vec<u32>) -> Fallible<()> {
        let (
            Self {
                elements,
                saved,
                served,
                row,
                floats,
                table,
            },
            start,
        ) = (&mut *self, out.len());
        room::reserve(out, ids.len() * served.weights, WHAT)?;
        out.resize(start + ids.len() * served.weights, 0);
        let (out, bytes) = (&mut out[start..], saved.weight_bytes());
        if saved.precision == served.precision && bytes == size_of_val(&row[..]) {
            return elements.read(cast_slice_mut(out));
        }
        let table = *table;
        dispatch(
            Arch::new(),
            #[inline(always)]
            || {
                for (&id, out) in ids.iter().zip(out.chunks_exact_mut(served.weights)) {
                    elements.read(&mut cast_slice_mut(row)[..bytes])?;
                    saved.precision.load(row, floats);
                    if !served.precision.encode(floats, out) {
                        return Err(too_large(table, id, served.precision));
                    }
                }
                Ok(())
            },
        )
    }
}
