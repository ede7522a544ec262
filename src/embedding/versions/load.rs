//! Fills a new map from a save. It has no reader yet, so rows are written in place and nothing is logged.

#![allow(unsafe_code)]

use std::sync::Arc;

use rayon::prelude::*;

use super::edit::{Limits, Map, Versioned};
use super::read::Versions;
use super::recency::{self, Recency};
use super::shard::Shard;
use super::slots::Link;
use super::timeline::Lease;
use crate::error::{Error, Result};

pub(crate) struct Loading {
    /// Nothing else has it until the load is finished.
    versions: Arc<Versions>,
    shards: Vec<Shard>,
}

impl Loading {
    /// An empty map of rows of so many `words`, which the step of `lease` and all later ones will see.
    pub(crate) fn new(lease: &Lease, words: usize) -> Self {
        let (versions, empty) = Versions::new(lease, words);
        let versions = Arc::new(versions);
        let shards = Shard::all(&versions, &empty).collect();
        Self { versions, shards }
    }

    pub(crate) fn shards(&mut self) -> impl Iterator<Item = LoadingShard<'_>> {
        self.shards.iter_mut().map(LoadingShard)
    }

    pub(crate) fn finish(self, limits: Limits) -> Result<Map> {
        let shards = self.shards.into_par_iter().map(|shard| {
            let recency = (limits != Limits::NONE)
                .then(|| order_of_eviction(&shard))
                .transpose()?;
            Ok(Versioned::of(shard, limits, recency))
        });
        Ok((self.versions, shards.collect::<Result<_>>()?))
    }
}

/// By step and then by id, as steps would have left it.
fn order_of_eviction(shard: &Shard) -> Result<Recency> {
    let (index, mut rows) = (shard.index(), Vec::new());
    rows.try_reserve_exact(shard.rows())
        .map_err(|_| recency::out_of_memory())?;
    rows.extend(
        index
            .linked()
            .map(|(entry, link)| (shard.version(link).step(), index.id(entry), entry)),
    );
    rows.sort_unstable_by_key(|&(made, id, _)| (made, id));
    let mut order = Recency::with_room_for(index)?;
    rows.into_iter().for_each(|(_, _, entry)| order.push(entry));
    Ok(order)
}

pub(crate) struct LoadingShard<'a>(&'a mut Shard);

impl LoadingShard<'_> {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.rows() == 0
    }

    /// Makes room to put so many `new` ids, and to remove so many.
    pub(crate) fn reserve(&mut self, new: usize, removed: usize) -> Result<()> {
        if let Some(index) = self.0.rebuilt_for(new)? {
            self.0.replace_index(index);
        }
        let freed = [removed.min(self.0.rows()), 0];
        self.0
            .reserve_free(freed)
            .ok_or_else(|| Error::out_of_memory("a table's free slots"))
    }

    /// Starts loading the bucket at which a search for `id` starts.
    #[inline(always)]
    pub(crate) fn prefetch(&self, id: u64) {
        self.0.index().prefetch(self.0.index().home(id));
    }

    /// The words of `id`, to be filled. `made` is no later than the lease's step.
    #[inline(always)]
    pub(crate) fn put(&mut self, id: u64, made: u64) -> Result<&mut [u32]> {
        let entry = self.0.entry(id);
        let mut link = self.0.index().link(entry);
        match link {
            Link::NONE => [_, link] = self.0.push(entry, id, made, false)?,
            _ => self.0.version(link).rewrite(id, made, Link::NONE),
        }
        // SAFETY: the link is to a row of this shard, which is borrowed, and the map has no reader.
        Ok(unsafe { self.0.slots().words_mut(self.0.version(link)) })
    }

    pub(crate) fn remove(&mut self, id: u64) {
        if let Ok(entry) = self.0.index().find(id)
            && let link = self.0.index().link(entry)
            && link != Link::NONE
        {
            self.0.pop(entry, link, Link::NONE);
        }
    }
}
