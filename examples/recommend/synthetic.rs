//! Ratings made up from hidden tastes, for a run with no file.

use fastrand::Rng;

use crate::ratings::Ratings;

const USERS: u64 = 400;
const ITEMS: u64 = 200;
const FACTORS: usize = 3;

/// From 1 to 5. Each user rates about a quarter of the items.
pub fn ratings() -> Ratings {
    let hidden = |seed| {
        let mut random = Rng::with_seed(seed);
        [(); FACTORS].map(|()| 2.0 * random.f32() - 1.0)
    };
    let (mut ratings, mut random) = (Ratings::default(), Rng::with_seed(0));
    for _ in 0..USERS * ITEMS / 4 {
        let (user, item) = (random.u64(..USERS), random.u64(..ITEMS));
        let (taste, traits) = (hidden(2 * user), hidden(2 * item + 1));
        let liking: f32 = taste.iter().zip(traits).map(|(a, b)| a * b).sum();
        let value = (3.0 + 2.0 * liking + random.f32() - 0.5)
            .round()
            .clamp(1.0, 5.0);
        ratings.add(
            format!("user{user}").as_bytes(),
            format!("item{item}").as_bytes(),
            value,
        );
    }
    ratings
}
