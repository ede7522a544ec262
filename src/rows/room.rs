//! Growing lists whose size follows a caller's input, so that running out of memory is an error.

use bytemuck::{Pod, Zeroable};

use crate::error::{Error, Result};

/// Makes room for `more` items. `what` names the list in the error.
#[inline(always)]
pub(crate) fn reserve<T>(list: &mut Vec<T>, more: usize, what: &str) -> Result<()> {
    list.try_reserve(more)
        .map_err(|_| Error::out_of_memory(what))
}

/// Appends one item.
#[inline(always)]
pub(crate) fn push<T>(list: &mut Vec<T>, item: T, what: &str) -> Result<()> {
    reserve(list, 1, what).map(|()| list.push(item))
}

/// Appends `items`.
#[inline(always)]
pub(crate) fn extend<T>(
    list: &mut Vec<T>,
    items: impl ExactSizeIterator<Item = T>,
    what: &str,
) -> Result<()> {
    reserve(list, items.len(), what).map(|()| list.extend(items))
}

/// Gives `list` this length, for a caller that will overwrite all of it. A list that is used again and again
/// keeps its memory, unless it has far more than it now needs.
#[inline(always)]
pub(crate) fn resize<T: Clone + Default>(list: &mut Vec<T>, len: usize, what: &str) -> Result<()> {
    if is_oversized(list, len) {
        *list = Vec::new();
    }
    reserve(list, len.saturating_sub(list.len()), what).map(|()| list.resize(len, T::default()))
}

/// Whether `list` has so much more room than `len` items that it is worth allocating anew.
#[inline(always)]
pub(crate) fn is_oversized<T>(list: &Vec<T>, len: usize) -> bool {
    list.capacity() / 8 > len && list.capacity() * size_of::<T>() > 1 << 16
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; 16]);

/// Floats that start on a cache line, so that no vector load or store of a whole row straddles two.
#[derive(Default)]
pub(crate) struct Floats {
    lines: Vec<Line>,
    len: usize,
}

impl Floats {
    /// Like [`resize`], and returns the floats.
    #[inline(always)]
    pub(crate) fn resize(&mut self, len: usize, what: &str) -> Result<&mut [f32]> {
        self.len = 0;
        resize(&mut self.lines, len.div_ceil(16), what)?;
        self.len = len;
        Ok(&mut bytemuck::cast_slice_mut(&mut self.lines)[..len])
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }
}
