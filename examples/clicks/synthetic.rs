//! Impressions made up from hidden effects, for a run with no file.

use std::array;

use fastrand::Rng;

use crate::impressions::{INTEGERS, Impression, MISSING, bucket};
use crate::model::sigmoid;

/// A number from -1 to 1 that belongs to one value of one feature.
fn hidden(feature: usize, id: u64) -> f32 {
    2.0 * Rng::with_seed(id << 8 | feature as u64).f32() - 1.0
}

/// A feature has from 4 to about a million values, of which the small ones are the most common.
fn draw(feature: usize, random: &mut Rng) -> u64 {
    let bits = random.usize(1..=2 + feature * 7 % 19);
    let value = random.u32(..1 << bits);
    match random.u8(..20) {
        0 => MISSING,
        _ if feature < INTEGERS => bucket(value.into()),
        _ => value.into(),
    }
}

/// Each value moves the odds of a click a little, and two pairs of features also act together.
pub fn impressions(count: usize) -> Vec<Impression> {
    let mut random = Rng::with_seed(0);
    let make = |_| {
        let ids = array::from_fn(|feature| draw(feature, &mut random));
        let effect = |feature: usize| hidden(feature, ids[feature]);
        let alone: f32 = (0..ids.len()).map(effect).sum();
        let together = effect(0) * effect(19) + effect(11) * effect(38);
        let clicked = random.f32() < sigmoid(0.3 * alone + 2.0 * together - 1.5);
        Impression { clicked, ids }
    };
    (0..count).map(make).collect()
}
