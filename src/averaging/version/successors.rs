//! The first version of a table, and the ways from one version to the next.

use std::sync::Arc;

use ndarray::Array2;

use super::buffers::{Buffers, Prefer};
use super::catch_up::CatchUp;
use super::draft::Draft;
use super::log::{Log, RowList};
use super::overlay::{Elements, Layer};
use super::published::{Base, TableVersion};
use super::snapshot::TableSnapshot;
use crate::error::Result;
use crate::rows::Float;
use crate::tensor::{Lineage, Tensor};

/// Where a collapse writes its rows.
pub(crate) enum Destination<T: Float> {
    Buffer(Draft<T>),
    /// A new layer, over a newer base if there is one.
    Overlay(Option<Base>),
}

impl<T: Float> TableSnapshot<T> {
    /// The first version of a table, and the table's buffers.
    pub(crate) fn first(array: Array2<T>) -> (Self, Arc<Buffers>) {
        let array = match array.is_standard_layout() {
            true => array,
            false => array.as_standard_layout().into_owned(),
        };
        Self::first_in(
            Tensor::new(array.into_dyn(), Some(Lineage::default())),
            false,
        )
    }

    /// This version as the first of another table, and that table's buffers.
    pub(crate) fn restarted(&self) -> (Self, Arc<Buffers>) {
        if let Some(tensor) = self.version.tensor() {
            return Self::first_in(tensor.clone(), true);
        }
        let buffers = Arc::new(Buffers::new(None, false));
        let first = self.version.restarted(Arc::downgrade(&buffers));
        (Self::of(first), buffers)
    }

    fn first_in(tensor: Tensor, maybe_shared: bool) -> (Self, Arc<Buffers>) {
        let buffers = Arc::new(Buffers::new(Some(&tensor), maybe_shared));
        let first = TableVersion::flat(tensor, Log::default(), Arc::downgrade(&buffers));
        (Self::of(first), buffers)
    }

    /// Where a collapse of `changed` rows goes. One that may have rivals gives its table's
    /// `catch_up`, and gets only a buffer that is nearly up to date.
    pub(crate) fn destination(
        &self,
        buffers: &Arc<Buffers>,
        changed: usize,
        catch_up: Option<&CatchUp<T>>,
    ) -> Result<Destination<T>> {
        let version = &self.version;
        let helper = catch_up.filter(|_| version.has_overlay());
        if let Some(base) = helper.and_then(|catch_up| catch_up.shrink_overlay(version, buffers)) {
            return Ok(Destination::Overlay(Some(base)));
        }
        let mut draft = Draft::for_collapse(version, buffers, &buffers.census(), changed)?;
        if let Some(catch_up) = catch_up
            && let Some(far) = draft.take_if(|draft| CatchUp::is_far(draft))
        {
            catch_up.share(far);
            draft = Draft::in_free_buffer(version, buffers, &buffers.census(), Prefer::Newest)?;
            draft.take_if(|draft| CatchUp::is_far(draft));
        }
        Ok(draft.map_or(Destination::Overlay(None), Destination::Buffer))
    }

    /// The successor that a collapse has written into `draft`.
    pub(crate) fn collapsed_in(
        &self,
        draft: Draft<T>,
        changed: RowList,
        buffers: &Buffers,
    ) -> Self {
        let tensor = draft.finish();
        Self::of(TableVersion::flat(
            tensor,
            self.next_log(changed, buffers),
            self.version.buffers.clone(),
        ))
    }

    /// The successor in which a collapse has given the `changed` rows these `values`.
    pub(crate) fn collapsed_over(
        &self,
        base: Option<Base>,
        values: Elements,
        changed: RowList,
        buffers: &Buffers,
    ) -> Self {
        let layer = Arc::new(Layer::new(changed.clone(), values));
        let (lineage, log) = (
            self.version.child(changed.clone()),
            self.next_log(changed, buffers),
        );
        Self::of(
            self.version
                .with_layer(base, Some(layer), self.nrows(), lineage, log),
        )
    }

    fn next_log(&self, changed: RowList, buffers: &Buffers) -> Log {
        let numbers = buffers.census().into_iter().map(|(_, number)| number);
        self.version.next_log::<T>(changed, numbers)
    }

    /// The successor that has `rows` rows, of which `layer` has the new ones unless they are empty.
    pub(crate) fn grown(&self, layer: Option<Arc<Layer>>, rows: usize) -> Self {
        let (lineage, log) = (
            self.version.child(RowList::default()),
            self.version.log.clone(),
        );
        Self::of(self.version.with_layer(None, layer, rows, lineage, log))
    }

    /// Whether the overlay is well on its way to earning a third buffer.
    pub(crate) fn has_large_overlay(&self) -> bool {
        self.version.overlay_bytes() > (self.version.bytes::<T>() / 256).max(1 << 10)
    }

    /// Folds this version if growth has made its overlay larger than its buffer.
    pub(crate) fn limit_overlay(&self) -> Result<()> {
        match &self.version.fold {
            Some((lineage, folded))
                if self.version.overlay_bytes() > self.version.buffer_bytes::<T>().max(1 << 20) =>
            {
                folded
                    .get_or_try_fill(|| Draft::<T>::fold(&self.version, lineage))
                    .map(drop)
            }
            _ => Ok(()),
        }
    }

    /// This unpublished result of a collapse of the `changed` rows, as the successor of `grown`,
    /// which is the collapse's input with more rows.
    pub(crate) fn after_growth(&self, grown: &Self, changed: RowList) -> Result<Self> {
        let added = self.nrows()..grown.nrows();
        let mut values = Elements::zeroed::<T>(added.len() * self.ncols())?;
        let out = &mut values.as_mut_slice::<T>()[..added.len() * self.ncols()];
        grown.version.copy_to(added.clone(), out);
        let layer =
            (!out.is_empty()).then(|| Arc::new(Layer::new(Arc::new(added.collect()), values)));
        let (lineage, log) = (grown.version.child(changed), self.version.log.clone());
        Ok(Self::of(self.version.with_layer(
            None,
            layer,
            grown.nrows(),
            lineage,
            log,
        )))
    }
}
