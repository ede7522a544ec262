//! What a commit sends to another rank: for each of that rank's ids, the last edit and the sum of the gradients.
//!
//! A step sums each commit's gradients from zero before it adds the commits. A sum from zero is never
//! negative zero, so summing it from zero again changes no bit. The receiver can therefore treat it as
//! a commit that pushed each id once, and only admission needs to know better.

use std::ops::Range;

use ndarray::ArrayView2;
use pulp::{Arch, Simd, WithSimd};

use super::message::{Message, Received, extend, out_of_memory, well_formed};
use crate::embedding::commit::{Batch, Commit, List};
use crate::embedding::state::TableState;
use crate::embedding::step::{Edit, Gathered};
use crate::embedding::table::Table;
use crate::embedding::versions::Hasher;
use crate::error::Result;

/// Writes the part of `commit` that is for these `shards`.
pub(super) fn write(
    commit: &Commit,
    tables: &[TableState],
    shards: Range<usize>,
    to: &mut Message,
) -> Result<()> {
    to.number(commit.batches.len() as u64);
    for (batch, TableState { table, .. }) in commit.batches.iter().zip(tables) {
        to.number(batch.has_gradient().into());
        let shards = shards.clone();
        Arch::new().dispatch(Summing {
            batch,
            table,
            shards,
            to,
        })?;
    }
    Ok(())
}

struct Summing<'a> {
    batch: &'a Batch,
    table: &'a Table,
    shards: Range<usize>,
    to: &'a mut Message,
}

impl WithSimd for Summing<'_> {
    type Output = Result<()>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        let Self {
            batch,
            table,
            shards,
            to,
        } = self;
        let (batches, is_counted) = ([batch], table.0.config.admit_after > 1);
        let mut gathered = Gathered::new(&batches, table.dim(), Hasher::new());
        let (mut ids, mut counts, mut sum) = (Vec::new(), Vec::new(), vec![0.0; table.dim()]);
        let (mut assigned, mut rows, mut removed) = (Vec::new(), Vec::new(), Vec::new());
        to.list_with(
            #[inline(always)]
            |sums| -> Result<()> {
                for shard in shards {
                    gathered.gather(shard).map_err(|_| out_of_memory())?;
                    for (number, &id) in gathered.ids().iter().enumerate() {
                        match gathered.edit(number) {
                            Some(Edit::Assign(row)) => {
                                extend(&mut assigned, &[id])?;
                                extend(&mut rows, row)?;
                            }
                            Some(Edit::Remove) => extend(&mut removed, &[id])?,
                            None => {}
                        }
                        if gathered.has_gradient(number) {
                            gathered.sum(simd, number, &mut sum);
                            sums.append(&sum);
                            extend(&mut ids, &[id])?;
                            if is_counted {
                                extend(&mut counts, &[gathered.occurrences(number)])?;
                            }
                        }
                    }
                }
                Ok(())
            },
        )?;
        to.list(&ids);
        to.list(&counts);
        to.list(&assigned);
        to.list(&rows);
        to.list(&removed);
        Ok(())
    }
}

pub(super) fn read(key: u64, tables: &[TableState], from: &mut Received) -> Result<Commit> {
    let tables = well_formed(tables.get(..from.number()? as usize))?;
    let batches = tables
        .iter()
        .map(|state| read_batch(state.table.dim(), from));
    Ok(Commit::new(key, batches.collect::<Result<_>>()?))
}

fn read_batch(dim: usize, from: &mut Received) -> Result<Batch> {
    let has_gradient_elsewhere = from.number()? == 1;
    let (sums, ids, counts) = (from.list()?, from.list()?, from.list()?);
    let (assigned, rows, removed) = (from.list()?, from.list()?, from.list()?);
    well_formed((sums.len() == ids.len() * dim).then_some(()))?;
    let rows = well_formed(ArrayView2::from_shape((assigned.len(), dim), &rows).ok())?;

    let mut edits = List::default();
    let gradients = (edits.stage(rows).map(drop))
        .and_then(|()| edits.add_each(&assigned))
        .and_then(|()| edits.add_removals(&removed))
        .and_then(|()| List::of_sums(&ids, sums, counts));
    let gradients = gradients.map_err(|_| out_of_memory())?;
    Ok(Batch {
        edits: edits.into(),
        gradients,
        has_gradient_elsewhere,
    })
}
