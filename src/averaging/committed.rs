//! The copies that one key has committed since the last collapse.

use super::version::TableSnapshot;
use crate::rows::kernel::rebase;
use crate::rows::{Copies, Float};
use crate::sync::Arc;

/// Immutable slabs, oldest first, in which a newer copy of a row hides an older one.
///
/// Each slab is more than twice the size of the next, so there are few, and a key that commits
/// many times pays for what it adds rather than for all that it has.
#[derive(Clone, Default)]
struct Layers<T>(Vec<Arc<Copies<T>>>);

impl<T: Float> Layers<T> {
    #[inline]
    fn get(&self, row: usize) -> Option<&[T]> {
        self.0.iter().rev().find_map(|layer| layer.get(row))
    }

    fn push(&mut self, layer: Arc<Copies<T>>) {
        let (mut kept, mut size) = (self.0.len(), layer.len());
        while kept > 0 && self.0[kept - 1].len() <= 2 * size {
            kept -= 1;
            size += self.0[kept].len();
        }
        self.0.push(layer);
        let merged = flatten(&self.0.split_off(kept));
        self.0.push(merged);
    }
}

/// One slab with the newest copy of each row in `layers`, of which there is at least one.
fn flatten<T: Float>(layers: &[Arc<Copies<T>>]) -> Arc<Copies<T>> {
    match layers {
        [only] => only.clone(),
        _ => Arc::new(copy_out(layers)),
    }
}

fn copy_out<T: Float>(layers: &[Arc<Copies<T>>]) -> Copies<T> {
    let mut flat = Copies::new(layers[0].width());
    for (row, copy) in layers.iter().flat_map(|layer| layer.iter()) {
        flat.insert(row, copy);
    }
    flat
}

/// One key's committed copies, at most one for each row. Cloning copies no rows.
#[derive(Clone, Default)]
pub(crate) struct Committed<T> {
    copies: Layers<T>,
    /// Empty unless the copies are *provisional*, that is, were committed during a collapse. Then
    /// it has what each was a change to, so that the change can move onto the collapse's result.
    bases: Layers<T>,
    len: usize,
}

impl<T: Float> Committed<T> {
    /// The number of rows with a copy.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn get(&self, row: usize) -> Option<&[T]> {
        // Most writers have nothing committed, and this test keeps the search out of their loop.
        if self.len == 0 {
            return None;
        }
        self.copies.get(row)
    }

    pub(crate) fn add(&mut self, copies: Arc<Copies<T>>) {
        self.len += (copies.rows().iter())
            .filter(|&&row| self.get(row).is_none())
            .count();
        self.copies.push(copies);
    }

    pub(crate) fn add_provisional(&mut self, copies: Arc<Copies<T>>, bases: Copies<T>) {
        self.add(copies);
        self.bases.push(Arc::new(bases));
    }

    /// These copies as changes to `version`, now that the collapse they overlapped has ended.
    pub(crate) fn rebased(&self, version: &TableSnapshot<T>) -> Self {
        if self.bases.0.is_empty() {
            return self.clone();
        }
        let mut copies = copy_out(&self.copies.0);
        for (row, copy) in copies.disjoint_mut(0..self.len) {
            let base = self.bases.get(row).expect("a provisional copy has a base");
            rebase(copy, base, version.existing_row(row));
        }
        let mut rebased = Self::default();
        rebased.add(Arc::new(copies));
        rebased
    }

    /// All the copies, of which there must be some, in one slab.
    pub(crate) fn flatten(&self) -> Arc<Copies<T>> {
        flatten(&self.copies.0)
    }
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use super::*;

    #[test]
    fn many_small_commits_leave_few_layers_and_do_not_copy_a_large_one() {
        let slab = |rows: std::ops::Range<usize>| {
            let mut slab = Copies::new(1);
            for row in rows {
                slab.insert(row, &[row as f32]);
            }
            Arc::new(slab)
        };
        let (mut layers, large) = (Layers::default(), slab(0..1000));
        layers.push(large.clone());
        for row in 1000..1200 {
            layers.push(slab(row..row + 1));
            assert!(
                layers
                    .0
                    .is_sorted_by(|older, newer| older.len() > 2 * newer.len())
            );
        }
        assert!(Arc::ptr_eq(&layers.0[0], &large));
        assert!((0..1200).all(|row| layers.get(row) == Some(&[row as f32][..])));
    }
}
