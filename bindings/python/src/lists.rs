//! The ids, offsets and weights of a call's features, rearranged from the layouts that users give.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorhold::embedding::Bags;

use crate::error::OrRaise;
use crate::memory;

// These name the allocation in a `MemoryError`.
pub(crate) const IDS: &str = "a copy of the ids";
pub(crate) const OFFSETS: &str = "a copy of the offsets";
pub(crate) const WEIGHTS: &str = "a copy of the weights";

/// Removes the final offset, after checking that it equals the number of `ids`.
pub(crate) fn without_the_last(mut offsets: Vec<usize>, ids: usize) -> PyResult<Vec<usize>> {
    match offsets.pop() {
        Some(last) if last == ids => Ok(offsets),
        _ => Err(PyValueError::new_err(format!(
            "the offsets include that of the end, so they must end with {ids}"
        ))),
    }
}

/// The ids of all features, one feature after another.
#[derive(Default)]
pub(crate) struct Lists {
    pub(crate) ids: Vec<u64>,
    /// Where each feature's ids start, and where the last one's end.
    pub(crate) starts: Vec<usize>,
    /// The number of bags in each feature.
    pub(crate) bags: usize,
    /// The offsets of each feature's bags, relative to that feature's first id. It is `None` if
    /// each id is a bag of its own.
    pub(crate) offsets: Option<Vec<usize>>,
    pub(crate) weights: Option<Vec<f32>>,
    /// The position that each id had in the caller's input. It is set only if there are weights and
    /// the ids may have been rearranged.
    pub(crate) sources: Option<Vec<usize>>,
}

impl Lists {
    /// Builds the lists from a matrix with a row for each example and a column for each feature.
    pub(crate) fn of_columns(
        ids: &[u64],
        weights: Option<&[f32]>,
        bags: usize,
        columns: usize,
    ) -> PyResult<Self> {
        fn transposed<T>(
            what: &str,
            bags: usize,
            columns: usize,
            item: impl Fn(usize) -> T,
        ) -> PyResult<Vec<T>> {
            let mut list = memory::with_capacity(what, bags * columns)?;
            (0..columns)
                .for_each(|column| list.extend((0..bags).map(|bag| item(bag * columns + column))));
            Ok(list)
        }
        Ok(Self {
            ids: transposed(IDS, bags, columns, |position| ids[position])?,
            starts: (0..=columns).map(|column| column * bags).collect(),
            bags,
            offsets: None,
            weights: weights
                .map(|weights| transposed(WEIGHTS, bags, columns, |position| weights[position]))
                .transpose()?,
            sources: weights
                .map(|_| transposed(WEIGHTS, bags, columns, |position| position))
                .transpose()?,
        })
    }

    /// Builds the lists from a vector of ids that has `given` features one after another. Only the
    /// features at the positions `picks` are kept, in that order.
    pub(crate) fn of_features(
        ids: &[u64],
        all_offsets: Vec<usize>,
        weights: Option<&[f32]>,
        given: usize,
        picks: &[usize],
    ) -> PyResult<Self> {
        let (len, bags) = (
            all_offsets.len(),
            all_offsets.len().saturating_sub(1) / given.max(1),
        );
        if len != given * bags + 1 {
            let reason = format!(
                "{given} features need {given} offsets for each example and one for the end, but there are {len}"
            );
            return Err(PyValueError::new_err(reason));
        }
        let all_offsets = without_the_last(all_offsets, ids.len())?;
        Bags::new(ids, &all_offsets).or_raise()?;
        let span = |pick: usize| {
            let [start, end] = [pick, pick + 1].map(|feature| {
                all_offsets
                    .get(feature * bags)
                    .copied()
                    .unwrap_or(ids.len())
            });
            start..end
        };
        let count = picks.iter().map(|&pick| span(pick).len()).sum();
        let mut lists = Self {
            ids: memory::with_capacity(IDS, count)?,
            starts: vec![0],
            bags,
            ..Self::default()
        };
        for &pick in picks {
            lists.ids.extend_from_slice(&ids[span(pick)]);
            lists.starts.push(lists.ids.len());
        }
        // If the offsets are 0, 1, 2 and so on, each bag has one id. We then leave them out, which
        // saves reading them in every later pass.
        if !(0..)
            .zip(&all_offsets)
            .fold(ids.len() == all_offsets.len(), |all, (bag, &offset)| {
                all & (offset == bag)
            })
        {
            let offsets = lists
                .offsets
                .insert(memory::with_capacity(OFFSETS, picks.len() * bags)?);
            for &pick in picks {
                let start = span(pick).start;
                offsets.extend(
                    all_offsets[pick * bags..][..bags]
                        .iter()
                        .map(|offset| offset - start),
                );
            }
        }
        if let Some(weights) = weights {
            let sources = lists.sources.insert(memory::with_capacity(WEIGHTS, count)?);
            sources.extend(picks.iter().flat_map(|&pick| span(pick)));
            lists.weights = Some(memory::collect(
                WEIGHTS,
                sources.iter().map(|&source| weights[source]),
            )?);
        }
        Ok(lists)
    }

    /// Checks and returns the bags of one feature.
    pub(crate) fn bags(&self, feature: usize, is_mean: bool) -> tensorhold::Result<Bags<'_>> {
        let positions = self.starts[feature]..self.starts[feature + 1];
        let bags = match &self.offsets {
            Some(offsets) => Bags::new(
                &self.ids[positions.clone()],
                &offsets[feature * self.bags..][..self.bags],
            )?,
            None => Bags::singletons(&self.ids[positions.clone()]),
        };
        let bags = if is_mean { bags.mean() } else { bags };
        self.weights
            .as_ref()
            .map_or(Ok(bags), |weights| bags.weighted(&weights[positions]))
    }

    /// Returns the positions in `ids` of one bag. The offsets must have been checked.
    pub(crate) fn span(&self, feature: usize, bag: usize) -> std::ops::Range<usize> {
        let start = |bag: usize| match &self.offsets {
            _ if bag == self.bags => self.starts[feature + 1],
            Some(offsets) => self.starts[feature] + offsets[feature * self.bags + bag],
            None => self.starts[feature] + bag,
        };
        start(bag)..start(bag + 1)
    }

    /// Maps a position in `ids` to the position in the caller's input. It is valid only if there
    /// are weights.
    pub(crate) fn source(&self, position: usize) -> usize {
        self.sources
            .as_ref()
            .map_or(position, |sources| sources[position])
    }

    /// Returns the same bags without the id `padding`. The offsets must have been checked.
    pub(crate) fn without(&self, padding: u64) -> PyResult<Self> {
        let features = self.starts.len() - 1;
        let (mut kept, mut starts) = (memory::with_capacity(IDS, self.ids.len())?, vec![0]);
        let mut offsets = memory::with_capacity(OFFSETS, features * self.bags)?;
        for feature in 0..features {
            for bag in 0..self.bags {
                offsets.push(kept.len() - starts[feature]);
                kept.extend(
                    self.span(feature, bag)
                        .filter(|&position| self.ids[position] != padding),
                );
            }
            starts.push(kept.len());
        }
        let source = |&position: &usize| self.source(position);
        let weights = self.weights.as_ref();
        Ok(Self {
            ids: memory::collect(IDS, kept.iter().map(|&position| self.ids[position]))?,
            starts,
            bags: self.bags,
            offsets: Some(offsets),
            weights: weights
                .map(|weights| {
                    memory::collect(WEIGHTS, kept.iter().map(|&position| weights[position]))
                })
                .transpose()?,
            sources: weights
                .map(|_| memory::collect(WEIGHTS, kept.iter().map(source)))
                .transpose()?,
        })
    }
}
