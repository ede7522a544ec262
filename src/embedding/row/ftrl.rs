//! FTRL-Proximal, rearranged so that each update starts from the row's current weights.
//!
//! The paper keeps `z` and `n` for each weight, and derives the weight `w` from them. With the rate
//! `r = α / (β + √n + α·λ₂)`, its rule always satisfies `z = -w/r - p`. We call `p` the *pull* of
//! the L1 penalty: it is `λ₁·sign(w)`, or lies between `-λ₁` and `λ₁` while `w` is zero.
//!
//! We store `p` in place of `z`, which gives the same results as the paper. The advantage is that
//! an initial row, an assignment or a new learning rate takes effect, whereas a weight derived from
//! `z` would ignore it.

/// A lower bound on the denominator of a rate, which could otherwise be zero if `β` is zero.
const LEAST: f32 = 1e-10;

/// FTRL's constants for one step.
#[derive(Clone, Copy, Default)]
pub(super) struct Ftrl {
    pub(super) alpha: f32,
    /// `β + α·λ₂`.
    pub(super) damping: f32,
    pub(super) l1: f32,
}

impl Ftrl {
    /// Returns the new weight, pull and sum of squared gradients. Every branch is simple enough to
    /// compile to a select, so that a loop over this function vectorises.
    #[inline(always)]
    pub(super) fn apply(self, gradient: f32, [weight, pull, squares]: [f32; 3]) -> [f32; 3] {
        let Self { alpha, damping, l1 } = self;
        let within = |value: f32| {
            let value = if value > l1 { l1 } else { value };
            if value < -l1 { -l1 } else { value }
        };
        let squares = squares + gradient * gradient;
        let denominator = damping + squares.sqrt();
        let rate = alpha
            / if denominator > LEAST {
                denominator
            } else {
                LEAST
            };
        let (pull, held) = match weight == 0.0 {
            true => (within(pull), 0.0),
            false => (l1.copysign(weight), weight / rate),
        };
        let descended = weight - rate * gradient;
        let (positive, negative) = (
            descended + rate * (pull - l1),
            descended + rate * (pull + l1),
        );
        let new = if negative >= 0.0 { 0.0 } else { negative };
        let new = if positive > 0.0 { positive } else { new };
        [new, within(pull - gradient + held), squares]
    }
}
