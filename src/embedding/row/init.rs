//! Initial rows.

use std::f32::consts::TAU;

use super::noise::{Noise, unit};
use crate::error::{Error, Result};

/// What a row holds before its first update. It is a function of the store's seed, the table's name
/// and the id, and of nothing else.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// All zeros.
    Zeros,
    /// Uniform between a low and a high bound.
    Uniform(f32, f32),
    /// Normal, with a mean and a standard deviation.
    Normal(f32, f32),
}

impl Init {
    /// Checks the parameters, and that no initial weight can exceed `largest`, the largest
    /// magnitude that the table can hold.
    pub(crate) fn check(self, largest: f32) -> Result<()> {
        let (disordered, reach) = match self {
            Self::Zeros => (false, 0.0),
            Self::Uniform(low, high) if (high - low).is_finite() => (low > high, high.max(-low)),
            Self::Uniform(..) => (false, f32::INFINITY),
            // With 24 random bits, a sample is at most 5.8 standard deviations from the mean.
            Self::Normal(mean, deviation) => (deviation < 0.0, mean.abs() + 6.0 * deviation),
        };
        let fault = match self {
            Self::Uniform(..) if disordered => "has its bounds in the wrong order",
            _ if disordered => "has a negative deviation",
            _ if reach <= largest => return Ok(()),
            _ => "is not finite, or too wide for the element type",
        };
        Err(Error::invalid("initial row", format!("{self:?} {fault}")))
    }

    /// Writes an initial row, drawn from the `noise` stream of its id.
    #[inline(always)]
    pub(crate) fn fill(self, noise: Noise, row: &mut [f32]) {
        match self {
            Self::Zeros => row.fill(0.0),
            Self::Uniform(low, high) => {
                for (column, value) in row.iter_mut().enumerate() {
                    *value = (low + (high - low) * unit(noise.bits(column))).min(high);
                }
            }
            Self::Normal(mean, deviation) => {
                // The Box-Muller transform, with functions that give the same bits on every
                // platform.
                for (pair, values) in row.chunks_mut(2).enumerate() {
                    let radius = (-2.0 * libm::logf(1.0 - unit(noise.bits(2 * pair)))).sqrt();
                    let (sine, cosine) = libm::sincosf(TAU * unit(noise.bits(2 * pair + 1)));
                    for (value, factor) in values.iter_mut().zip([cosine, sine]) {
                        *value = mean + deviation * radius * factor;
                    }
                }
            }
        }
    }
}
