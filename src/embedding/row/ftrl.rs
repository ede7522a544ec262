//! FTRL-Proximal, in a form that starts from the weights that a row has.
//!
//! The paper keeps `z` and `n` for each weight, and derives `w` from them. With the rate `r = α / (β + √n + α·λ₂)`, its rule
//! always has `z = -w/r - p`, where the penalty's pull `p` is `λ₁·sign(w)`, or lies between `-λ₁` and `λ₁` while `w` is zero.
//! So this keeps `p` in place of `z`. The results are the paper's, and an initial row, an assignment or a new rate, of which
//! `z` would know nothing, all take effect.

/// The least denominator of a rate, for a `β` of zero.
const LEAST: f32 = 1e-10;

#[derive(Clone, Copy, Default)]
pub(super) struct Ftrl {
    pub(super) alpha: f32,
    /// `β + α·λ₂`.
    pub(super) damping: f32,
    pub(super) l1: f32,
}

impl Ftrl {
    /// The new weight, pull and sum of squares. It has no branch that the compiler cannot make a selection.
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
