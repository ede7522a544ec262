//! Lists of ids whose rows are pooled.

use std::ops::Range;

use crate::error::{Error, Result};

/// Ids in consecutive bags, as `torch.nn.EmbeddingBag` takes them. A bag pools to the sum of its rows,
/// added in order, and an empty one to zeros.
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
    offsets: &'a [usize],
    weights: Option<&'a [f32]>,
    mean: bool,
}

impl<'a> Bags<'a> {
    /// Each of `offsets` is where a bag starts in `ids`. The last bag runs to the end.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless the offsets start at 0, never fall, and stay within the ids.
    pub fn new(ids: &'a [u64], offsets: &'a [usize]) -> Result<Self> {
        let fall = offsets.windows(2).position(|pair| pair[0] > pair[1]);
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
                    ids,
                    offsets,
                    weights: None,
                    mean: false,
                });
            }
        };
        Err(Error::invalid("offsets", reason))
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
        self.offsets.len()
    }

    /// Whether there is no bag.
    pub fn is_empty(&self) -> bool {
        self.offsets.is_empty()
    }

    /// The positions of a bag's ids.
    #[inline(always)]
    pub(super) fn positions(&self, bag: usize) -> Range<usize> {
        self.offsets[bag]..self.offsets.get(bag + 1).copied().unwrap_or(self.ids.len())
    }

    #[inline(always)]
    pub(super) fn weight(&self, position: usize) -> f32 {
        self.weights.map_or(1.0, |weights| weights[position])
    }

    /// Divides a bag's sum, or its gradient, by its number of ids if it is a mean.
    #[inline(always)]
    pub(super) fn average(&self, bag: usize, row: &mut [f32]) {
        let count = self.positions(bag).len();
        if self.mean && count > 1 {
            row.iter_mut().for_each(|value| *value /= count as f32);
        }
    }
}
