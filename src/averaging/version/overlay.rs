//! Rows that are newer than a version's buffer, in layers that successive versions share.
//!
//! Each layer has more than twice the rows of the next, or is full, so there are few. Merging two
//! makes a new index over the same elements, so a row's values are written once however large the
//! overlay gets.

use std::ops::Range;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::rows::Float;

/// The values of some rows, one after another, of either element type.
pub(crate) struct Elements(Vec<u64>);

impl Elements {
    pub(crate) fn zeroed<T: Float>(count: usize) -> Result<Self> {
        let words = count.div_ceil(size_of::<u64>() / size_of::<T>());
        bytemuck::try_zeroed_vec(words)
            .map(Self)
            .map_err(|()| Error::out_of_memory("new rows"))
    }

    /// There may be one more element than was asked for.
    pub(crate) fn as_mut_slice<T: Float>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// Where a row's values are: which of a layer's `elements`, and which row of those.
type Place = (usize, usize);

/// The values of a set of rows.
pub(crate) struct Layer {
    /// Ascending, and never empty.
    rows: Arc<Vec<usize>>,
    places: Vec<Place>,
    elements: Vec<Arc<Elements>>,
    /// Where in `rows` each range of `1 << shift` row numbers starts, counting from the first row.
    directory: Vec<usize>,
    shift: u32,
    bytes: usize,
}

impl Layer {
    /// What the index takes for each row.
    pub(super) const INDEX_BYTES: usize = 4 * size_of::<usize>();

    /// `rows` are ascending and not empty, and `elements` has their values in that order.
    pub(crate) fn new(rows: Arc<Vec<usize>>, elements: Elements) -> Self {
        let places = (0..rows.len()).map(|position| (0, position)).collect();
        Self::indexed(rows, places, vec![Arc::new(elements)])
    }

    fn indexed(rows: Arc<Vec<usize>>, places: Vec<Place>, elements: Vec<Arc<Elements>>) -> Self {
        let (first, span) = (rows[0], rows[rows.len() - 1] - rows[0]);
        let shift = (span / rows.len())
            .checked_ilog2()
            .map_or(0, |bits| bits + 1);
        let mut directory = vec![0; (span >> shift) + 2];
        rows.iter()
            .for_each(|row| directory[((row - first) >> shift) + 1] += 1);
        (1..directory.len()).for_each(|range| directory[range] += directory[range - 1]);
        let values: usize = elements.iter().map(|of| size_of_val(&*of.0)).sum();
        let bytes = values + rows.len() * Self::INDEX_BYTES;
        Self {
            rows,
            places,
            elements,
            directory,
            shift,
            bytes,
        }
    }

    #[inline]
    fn position(&self, row: usize) -> Option<usize> {
        let range = row.checked_sub(self.rows[0])? >> self.shift;
        let &[start, end] = self.directory.get(range..)?.first_chunk()?;
        let found = self.rows[start..end].binary_search(&row);
        found.ok().map(|offset| start + offset)
    }

    #[inline]
    fn at<T: Float>(&self, position: usize, width: usize) -> &[T] {
        let (which, row) = self.places[position];
        &bytemuck::cast_slice(&self.elements[which].0)[row * width..][..width]
    }

    /// The rows of both, with `newer`'s values where both have a row. Elements that no row uses any
    /// more are left out.
    fn merged(older: &Self, newer: &Self) -> Self {
        let most = older.rows.len() + newer.rows.len();
        let (mut rows, mut places) = (Vec::with_capacity(most), Vec::with_capacity(most));
        let (mut elements, layers) = (Vec::new(), [older, newer]);
        let mut renumbered = layers.map(|layer| vec![None; layer.elements.len()]);
        let mut next = [0, 0];
        loop {
            let [old, new] =
                [0, 1].map(|i| layers[i].rows.get(next[i]).map_or(usize::MAX, |&row| row));
            if old.min(new) == usize::MAX {
                return Self::indexed(Arc::new(rows), places, elements);
            }
            let from = usize::from(new <= old);
            let (which, row) = layers[from].places[next[from]];
            let which = *renumbered[from][which].get_or_insert_with(|| {
                elements.push(layers[from].elements[which].clone());
                elements.len() - 1
            });
            rows.push(old.min(new));
            places.push((which, row));
            next = [next[0] + usize::from(old <= new), next[1] + from];
        }
    }
}

/// A layer with this part of the table's rows is merged no more, unless it is small. Only whole
/// layers can be dropped, and one that kept taking in newer rows never would be.
const LAYER_SHARE: usize = 128;
const SMALL_LAYER: usize = 4096;

/// Layers, oldest first, each with the number of the last version that added to it. A newer layer
/// hides an older one's row.
#[derive(Clone, Default)]
pub(super) struct Overlay(Vec<(usize, Arc<Layer>)>);

impl Overlay {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.iter().map(|(_, layer)| layer.bytes).sum()
    }

    pub(super) fn has(&self, row: usize) -> bool {
        (self.0.iter()).any(|(_, layer)| layer.position(row).is_some())
    }

    pub(super) fn get<T: Float>(&self, row: usize, width: usize) -> Option<&[T]> {
        let mut layers = self.0.iter().rev();
        layers.find_map(|(_, layer)| Some(layer.at(layer.position(row)?, width)))
    }

    /// Writes those of `rows` that the overlay has to `out`, which has room for all of them.
    pub(super) fn copy_to<T: Float>(&self, rows: Range<usize>, width: usize, out: &mut [T]) {
        for (_, layer) in &self.0 {
            let [start, end] =
                [rows.start, rows.end].map(|at| layer.rows.partition_point(|&row| row < at));
            for position in start..end {
                let offset = (layer.rows[position] - rows.start) * width;
                out[offset..][..width].copy_from_slice(layer.at(position, width));
            }
        }
    }

    /// Adds the rows of the version numbered `number`, in a table of `table_rows`.
    pub(super) fn push(&mut self, number: usize, mut layer: Arc<Layer>, table_rows: usize) {
        let most = (table_rows / LAYER_SHARE).max(SMALL_LAYER);
        while let Some((_, older)) =
            (self.0).pop_if(|(_, older)| older.rows.len() <= most.min(2 * layer.rows.len()))
        {
            layer = Arc::new(Layer::merged(&older, &layer));
        }
        self.0.push((number, layer));
    }

    pub(super) fn renumber(&mut self, number: usize) {
        self.0.iter_mut().for_each(|layer| layer.0 = number);
    }

    /// The number of the oldest layer.
    pub(super) fn oldest(&self) -> Option<usize> {
        self.0.first().map(|&(number, _)| number)
    }

    /// What is still needed over a buffer that has a version numbered `number`. Growth takes no new
    /// number, so layers with that very number stay.
    pub(super) fn since(&self, number: usize) -> Self {
        Self(Vec::from_iter(
            self.0.iter().skip_while(|layer| layer.0 < number).cloned(),
        ))
    }
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    fn layer(rows: &BTreeSet<usize>, value: f32) -> Arc<Layer> {
        let mut elements = Elements::zeroed::<f32>(rows.len()).unwrap();
        elements.as_mut_slice().fill(value);
        Arc::new(Layer::new(
            Arc::new(rows.iter().copied().collect()),
            elements,
        ))
    }

    #[test]
    fn the_newest_value_of_each_row_is_found_in_few_layers() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut overlay, mut expected) = (Overlay::default(), BTreeMap::new());
        for step in 0..200_u8 {
            let bound = [3, 50, 2000][usize::from(step) % 3];
            let rows = BTreeSet::from_iter((0..random.usize(1..20)).map(|_| random.usize(..bound)));
            overlay.push(step.into(), layer(&rows, step.into()), 0);
            expected.extend(rows.iter().map(|&row| (row, f32::from(step))));
            assert!(overlay.0.len() <= expected.len().ilog2() as usize + 1);
        }
        let mut copied = vec![-1.0_f32; 1990];
        overlay.copy_to(20..2010, 1, &mut copied);
        for row in 0..2010 {
            assert_eq!(overlay.get(row, 1).map(|row| &row[0]), expected.get(&row));
            assert!(row < 20 || copied[row - 20] == *expected.get(&row).unwrap_or(&-1.0));
        }
    }

    #[test]
    fn rows_that_are_written_again_and_again_take_no_more_memory() {
        let (mut overlay, rows) = (Overlay::default(), BTreeSet::from([3, 9]));
        (0..100_u8).for_each(|step| overlay.push(step.into(), layer(&rows, step.into()), 0));
        assert_eq!(overlay.bytes(), 2 * (4 + Layer::INDEX_BYTES));
    }
}
