//! An earlier replica of a table, from which the next can be made by sending a few rows.

use std::cmp::Ordering;
use std::sync::Arc;

use super::Device;
use crate::error::Result;
use crate::tensor::Tensor;

pub(super) struct Base<D: Device> {
    replica: Arc<D::Replica>,
    /// The number of rows in the replica.
    nrows: usize,
    /// The rows that have changed since, ascending. Rows that were appended need not be listed.
    stale: Arc<Vec<usize>>,
}

impl<D: Device> Base<D> {
    /// `replica`, as a base for the very `tensor` that it is a replica of.
    pub(super) fn new(replica: Arc<D::Replica>, tensor: &Tensor) -> Self {
        Self {
            replica,
            nrows: nrows(tensor),
            stale: Arc::default(),
        }
    }

    /// This base once `rows` have changed too, unless most of it is then stale.
    pub(super) fn after(&self, rows: &Arc<Vec<usize>>) -> Option<Self> {
        let stale = match self.stale.is_empty() {
            true => rows.clone(),
            false => Arc::new(union(&self.stale, rows)),
        };
        let base = Self {
            replica: self.replica.clone(),
            nrows: self.nrows,
            stale,
        };
        (2 * base.own_stale_rows().len() <= base.nrows).then_some(base)
    }

    /// Makes the replica of `tensor`, which is what the base has been kept up with.
    pub(super) fn refresh(&self, device: &D, tensor: &Tensor) -> Result<D::Replica> {
        let stale = self.own_stale_rows().iter().copied();
        let rows = Vec::from_iter(stale.chain(self.nrows..nrows(tensor)));
        device.refresh(&self.replica, tensor, &rows)
    }

    fn own_stale_rows(&self) -> &[usize] {
        &self.stale[..self.stale.partition_point(|&row| row < self.nrows)]
    }
}

fn nrows(table: &Tensor) -> usize {
    table.shape()[0]
}

/// Merges two ascending lists.
fn union(mut a: &[usize], mut b: &[usize]) -> Vec<usize> {
    let mut merged = Vec::with_capacity(a.len() + b.len());
    while let ([x, after_x @ ..], [y, after_y @ ..]) = (a, b) {
        merged.push(*x.min(y));
        (a, b) = match x.cmp(y) {
            Ordering::Less => (after_x, b),
            Ordering::Equal => (after_x, after_y),
            Ordering::Greater => (a, after_y),
        };
    }
    merged.extend(a.iter().chain(b));
    merged
}
