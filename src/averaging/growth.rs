//! Adds rows to a table. The protocol is argued in [`state`](super::state).

use std::ops::Range;

use ndarray::ArrayView2;

use super::version::Draft;
use super::{AveragingProxy, Float, TableSnapshot};
use crate::error::{Error, Result};

impl<T: Float> AveragingProxy<T> {
    /// Appends `rows` in a new version, and returns their numbers. Old rows keep their bits, and
    /// pending copies stay pending. Writers that are already open do not see the new rows.
    ///
    /// This copies the whole table only where a [collapse](Self::collapse) would.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the rows have another width or are too many to number,
    /// [`Error::Exhausted`] if there is no memory for them, [`Error::NotFinite`] or
    /// [`Error::NormLimit`] for a bad row, and [`Error::Busy`] in a round.
    pub fn grow(&self, rows: ArrayView2<'_, T>) -> Result<Range<usize>> {
        if rows.ncols() != self.width {
            let reason = format!("expected width {}, got {}", self.width, rows.ncols());
            return Err(Error::invalid("new rows", reason));
        }
        loop {
            let current = (self.state).read(|s| s.check_no_round().map(|()| s.version.clone()))?;
            let added = current.nrows()..current.nrows() + rows.nrows();
            if added.is_empty() {
                return Ok(added);
            }
            let grown = self.extended(&current, rows)?;
            let installed = self.try_transition(|state| {
                if state.in_round || state.version.id() != current.id() {
                    return Err(());
                }
                state.replace_version(grown.clone());
                Ok(())
            });
            if installed.is_ok() {
                self.spare.put(current);
                return Ok(added);
            }
        }
    }

    fn extended(
        &self,
        current: &TableSnapshot<T>,
        rows: ArrayView2<'_, T>,
    ) -> Result<TableSnapshot<T>> {
        let (width, total) = (self.width, current.nrows() + rows.nrows());
        if isize::try_from(total).is_err() {
            let reason = format!("{total} rows are too many");
            return Err(Error::invalid("new rows", reason));
        }
        let mut draft = Draft::new(current, self.spare.take(), rows.len())?;
        for &row in draft.stale {
            draft.buffer[row * width..][..width].copy_from_slice(current.existing_row(row));
        }
        draft.buffer.extend(rows);
        let added = draft.buffer[current.as_slice().len()..].chunks(width.max(1));
        for (row, values) in (current.nrows()..).zip(added) {
            self.limits.check_row(row, None, values)?;
        }
        Ok(draft.finish(total))
    }
}
