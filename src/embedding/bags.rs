//! Lists of ids whose rows are pooled.

use std::ops::Range;

use crate::error::{Error, Result};

/// Ids in consecutive bags, as `torch.nn.EmbeddingBag` takes them. A bag pools to the sum of its
/// rows, added in order, and an empty one to zeros.
///
/// ```
/// use tensorhold::embedding::Bags;
///
/// let bags = Bags::new(&[7, 8, 9], &[0, 2, 2])?.mean(); // {7, 8}, {} and {9}
/// assert_eq!(bags.len(), 3);
/// # Ok::<(), tensorhold::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Bags<'a> {
    pub(super) ids: &'a [u64],
    /// Where each bag starts in `ids`, or `None` if each id is a bag of its own.
    offsets: Option<&'a [usize]>,
    pub(super) weights: Option<&'a [f32]>,
    mean: bool,
}

impl<'a> Bags<'a> {
    /// Each of `offsets` is where a bag starts in `ids`. The last bag runs to the end.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless the offsets start at 0, never fall, and stay within the ids.
    pub fn new(ids: &'a [u64], offsets: &'a [usize]) -> Result<Self> {
        // The loop has no early exit, so that it vectorises.
        let rises = offsets
            .iter()
            .zip(offsets.iter().skip(1))
            .fold(true, |all, (a, b)| all & (a <= b));
        let fall = (!rises)
            .then(|| offsets.windows(2).position(|pair| pair[0] > pair[1]))
            .flatten();
        let reason = match (offsets, fall) {
            ([], _) if !ids.is_empty() => format!("there are none, for {} ids", ids.len()),
            ([first, ..], _) if *first > 0 => format!("the first is {first}, not 0"),
            (_, Some(at)) => format!(
                "they fall from {} to {} at bag {}",
                offsets[at],
                offsets[at + 1],
                at + 1
            ),
            ([.., last], _) if *last > ids.len() => {
                format!("the last is {last}, past the {} ids", ids.len())
            }
            _ => {
                return Ok(Self {
                    offsets: Some(offsets),
                    ..Self::singletons(ids)
                });
            }
        };
        Err(Error::invalid("offsets", reason))
    }

    /// A bag for each id.
    pub fn singletons(ids: &'a [u64]) -> Self {
        Self {
            ids,
            offsets: None,
            weights: None,
            mean: false,
        }
    }

    /// Divides each bag's sum by its number of ids, whatever their weights.
    #[must_use]
    pub fn mean(self) -> Self {
        Self { mean: true, ..self }
    }

    /// Multiplies each id's row by its weight.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless there is one finite weight for each id.
    pub fn weighted(self, weights: &'a [f32]) -> Result<Self> {
        let reason = if weights.len() != self.ids.len() {
            format!("there are {}, for {} ids", weights.len(), self.ids.len())
        } else if let Some(at) = weights.iter().position(|weight| !weight.is_finite()) {
            format!(
                "that of id {} at position {at} is {}",
                self.ids[at], weights[at]
            )
        } else {
            return Ok(Self {
                weights: Some(weights),
                ..self
            });
        };
        Err(Error::invalid("weights", reason))
    }

    /// The number of bags.
    pub fn len(&self) -> usize {
        self.offsets.map_or(self.ids.len(), <[usize]>::len)
    }

    /// Whether there is no bag.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether each bag's row is simply that of its one id.
    pub(super) fn are_plain_ids(&self) -> bool {
        self.offsets.is_none() && self.weights.is_none()
    }

    /// The position of a bag's first id, or the number of ids if there is no such bag. The offsets
    /// of a [part](Self::part) are relative to its first offset.
    #[inline(always)]
    fn start(&self, bag: usize) -> usize {
        match self.offsets {
            Some(offsets) => offsets
                .get(bag)
                .map_or(self.ids.len(), |offset| offset - offsets[0]),
            None => bag.min(self.ids.len()),
        }
    }

    /// For each bag, the range of its ids' positions.
    #[inline(always)]
    pub(super) fn spans(self) -> impl Iterator<Item = Range<usize>> {
        let mut start = 0;
        (1..self.len() + 1).map(
            #[inline(always)]
            move |next| std::mem::replace(&mut start, self.start(next))..start,
        )
    }

    /// The first bag that starts at `position` or later, or else the number of bags.
    pub(super) fn first_from(&self, position: usize) -> usize {
        match self.offsets {
            Some(offsets) => offsets.partition_point(|offset| offset - offsets[0] < position),
            None => position.min(self.ids.len()),
        }
    }

    /// The bags in the range `bags`, with their ids and weights.
    pub(super) fn part(&self, bags: Range<usize>) -> Self {
        let positions = self.start(bags.start)..self.start(bags.end);
        Self {
            ids: &self.ids[positions.clone()],
            offsets: self.offsets.map(|offsets| &offsets[bags]),
            weights: self.weights.map(|weights| &weights[positions]),
            mean: self.mean,
        }
    }

    /// The weight of the id at `position`, which is 1 if the bags have no weights.
    #[inline(always)]
    pub(super) fn weight(&self, position: usize) -> f32 {
        self.weights.map_or(1.0, |weights| weights[position])
    }

    /// If the bags pool to their mean, divides `row` by `count`. `row` is the sum or the gradient
    /// of a bag of `count` ids.
    #[inline(always)]
    pub(super) fn average(&self, count: usize, row: &mut [f32]) {
        if self.mean && count > 1 {
            row.iter_mut().for_each(|value| *value /= count as f32);
        }
    }
}
