//! How several copies of one row become one.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use crate::rows::Float;
use crate::rows::kernel::{LANES, all_finite, gram, largest_magnitude, well_scaled, zip, zip2};

type Function<T> = dyn Fn(&[T], &[&[T]], &mut [T]) + Send + Sync;

/// It cannot be named outside the crate, so what a custom rule is given can grow. A panic in one
/// leaves the table as it was.
#[derive(Clone)]
#[allow(missing_debug_implementations)]
pub struct CustomRule<T>(Arc<AssertUnwindSafe<Box<Function<T>>>>);

/// How a collapse combines two or more copies of a row. A row with one copy becomes that copy.
///
/// Copies are taken in key order, so the result does not depend on timing. The built-in rules
/// give the same bits on every instruction set, and overflow only if their result does.
#[derive(Clone, Default)]
#[non_exhaustive]
pub enum Combine<T = f32> {
    /// The mean of the copies. It never overshoots them, but it divides the step by their number.
    /// It suits an optimiser's moving averages, such as Adam's moments, and keeps them in range.
    #[default]
    Mean,
    /// The row plus every copy's change. The step grows with the number of copies, so rows that
    /// many writers touch can diverge.
    ///
    /// It suits state that only accumulates: counts, and Adagrad's sum of squares. It does **not**
    /// suit a moving average, such as Adam's second moment: every copy's decay is subtracted, which
    /// can take it below zero. Give those [`Mean`](Self::Mean).
    Sum,
    /// Adaptive summation (Maleki et al., 2020): changes that agree are averaged, and orthogonal
    /// ones are added. It is the rule to try first for weights. It does not suit an optimiser's
    /// state, whose elements it can take below zero.
    ///
    /// Neighbouring changes `a` and `b` merge into `a(1 - a·b / 2|a|²) + b(1 - a·b / 2|b|²)`,
    /// level by level, an odd last one moving up. A zero change has a factor of 1.
    AdaSum,
    /// A rule of your own. See [`Combine::custom`].
    #[non_exhaustive]
    Custom(CustomRule<T>),
}

impl<T: Float> Combine<T> {
    /// A rule of your own: `rule(row, copies, out)` gets the published row and its copies in key
    /// order, and writes the new row to `out`, which starts equal to `row`.
    ///
    /// It may run on any thread, and more than once for a row, so it should be a pure function.
    /// If it calls [`collapse`](crate::AveragingProxy::collapse) on its own table, that call gets
    /// [`Error::Busy`](crate::Error::Busy), or in a round finds nothing to collapse.
    ///
    /// ```
    /// use tensorhold::Combine;
    ///
    /// let maximum = Combine::custom(|_row: &[f32], copies, out| {
    ///     for (i, out) in out.iter_mut().enumerate() {
    ///         *out = copies.iter().map(|copy| copy[i]).fold(f32::MIN, f32::max);
    ///     }
    /// });
    /// ```
    pub fn custom(rule: impl Fn(&[T], &[&[T]], &mut [T]) + Send + Sync + 'static) -> Self {
        Self::Custom(CustomRule(Arc::new(AssertUnwindSafe(Box::new(rule)))))
    }

    /// Writes the combination of two or more `copies` of `row` to `out`.
    #[inline(always)]
    pub(super) fn apply(&self, row: &[T], copies: &[&[T]], out: &mut [T], scratch: &mut Vec<T>) {
        self.apply_directly(row, copies, out, scratch);
        if !all_finite(out) && !matches!(self, Self::Custom(_)) {
            self.apply_scaled(row, copies, out, scratch);
        }
    }

    #[inline(always)]
    fn apply_directly(&self, row: &[T], copies: &[&[T]], out: &mut [T], scratch: &mut Vec<T>) {
        match self {
            Self::Mean => mean(copies, out),
            Self::Sum => sum(row, copies, out),
            Self::AdaSum => ada_sum(row, copies, out, scratch),
            Self::Custom(CustomRule(rule)) => {
                out.copy_from_slice(row);
                rule(row, copies, out);
            }
        }
    }

    /// Recomputes the elements of `out` that overflowed on the way to a result that may itself fit.
    /// Each built-in rule commutes with scaling, and scaling by a power of two is exact.
    #[cold]
    fn apply_scaled(&self, row: &[T], copies: &[&[T]], out: &mut [T], scratch: &mut Vec<T>) {
        let scale = T::narrow((1_u64 << 40) as f64);
        let shrink = |values: &[T]| {
            values
                .iter()
                .map(|&value| value / scale)
                .collect::<Vec<_>>()
        };
        let copies: Vec<_> = copies.iter().map(|copy| shrink(copy)).collect();
        let copies: Vec<_> = copies.iter().map(Vec::as_slice).collect();
        let mut small = vec![T::zero(); out.len()];
        self.apply_directly(&shrink(row), &copies, &mut small, scratch);

        for (i, out) in out
            .iter_mut()
            .enumerate()
            .filter(|(_, out)| !out.is_finite())
        {
            *out = small[i] * scale;
            if matches!(self, Self::Mean) && small[i].is_finite() {
                // A mean of finite numbers can pass the largest one by rounding alone.
                *out = out.max(T::min_value()).min(T::max_value());
            }
        }
    }
}

#[inline(always)]
fn mean<T: Float>(copies: &[&[T]], out: &mut [T]) {
    out.copy_from_slice(copies[0]);
    for copy in &copies[1..] {
        zip(out, copy, |sum, copy| sum + copy);
    }
    let count = T::narrow(copies.len() as f64);
    out.iter_mut().for_each(|sum| *sum /= count);
}

#[inline(always)]
fn sum<T: Float>(row: &[T], copies: &[&[T]], out: &mut [T]) {
    out.copy_from_slice(copies[0]);
    for copy in &copies[1..] {
        zip2(out, copy, row, |sum, copy, row| sum + (copy - row));
    }
}

#[inline(always)]
fn ada_sum<T: Float>(row: &[T], copies: &[&[T]], out: &mut [T], changes: &mut Vec<T>) {
    // Changes are padded with zeros to whole lanes, so the loops over them have no tails.
    let stride = row.len().next_multiple_of(LANES).max(LANES);
    if changes.len() < copies.len() * stride {
        changes.resize(copies.len() * stride, T::zero());
    }
    let changes = &mut changes[..copies.len() * stride];
    for (change, copy) in changes.chunks_exact_mut(stride).zip(copies) {
        change[row.len()..].fill(T::zero());
        zip2(change, copy, row, |_, copy, row| copy - row);
    }

    // After the level with a given span, every `2 * span`th change stands for those up to the next.
    let mut span = stride;
    while span < changes.len() {
        for pair in changes
            .chunks_mut(2 * span)
            .filter(|pair| pair.len() > span)
        {
            let (a, b) = pair.split_at_mut(span);
            merge(&mut a[..stride], &b[..stride]);
        }
        span *= 2;
    }
    zip2(out, row, changes, |_, row, change| row + change);
}

/// Merges the change `b` into `a`.
#[inline(always)]
fn merge<T: Float>(a: &mut [T], b: &[T]) {
    let [aa, ab, bb] = gram(a, b);
    if !(well_scaled(aa) && well_scaled(bb)) {
        return merge_scaled(a, b);
    }
    let (of_a, of_b) = (T::one() - ab / (aa + aa), T::one() - ab / (bb + bb));
    zip(a, b, |a, b| a * of_a + b * of_b);
}

/// [`merge`] for changes that are zero, or whose squares overflow or underflow. Dividing each by
/// its largest element keeps every intermediate value in range.
#[cold]
fn merge_scaled<T: Float>(a: &mut [T], b: &[T]) {
    let (a_max, b_max) = (largest_magnitude(a), largest_magnitude(b));
    if a_max == T::zero() || b_max == T::zero() {
        return zip(a, b, |a, b| a + b);
    }
    let (mut aa, mut ab, mut bb) = (T::zero(), T::zero(), T::zero());
    for (&a, &b) in a.iter().zip(b) {
        let (a, b) = (a / a_max, b / b_max);
        (aa, ab, bb) = (aa + a * a, ab + a * b, bb + b * b);
    }
    let (from_a, from_b) = (ab / (aa + aa) * b_max, ab / (bb + bb) * a_max);
    zip(a, b, |a, b| {
        (a - a / a_max * from_a) + (b - b / b_max * from_b)
    });
}

impl<T> fmt::Debug for Combine<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Mean => "Mean",
            Self::Sum => "Sum",
            Self::AdaSum => "AdaSum",
            Self::Custom(_) => "Custom",
        })
    }
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {

    use super::*;
    use crate::rows::kernel::{dispatch, instruction_sets};

    /// An operation that the optimiser can neither vectorise nor fuse.
    fn alone<T>(result: T) -> T {
        std::hint::black_box(result)
    }

    fn scalar_dot<T: Float>(a: &[T], b: &[T]) -> T {
        let mut lanes = vec![T::zero(); LANES];
        for i in 0..a.len() {
            lanes[i % LANES] = alone(lanes[i % LANES] + alone(a[i] * b[i]));
        }
        while lanes.len() > 1 {
            let high = lanes.split_off(lanes.len() / 2);
            lanes = lanes.iter().zip(high).map(|(&x, y)| alone(x + y)).collect();
        }
        lanes[0]
    }

    /// The rules, one scalar operation at a time.
    fn scalar<T: Float>(rule: &Combine<T>, row: &[T], copies: &[&[T]]) -> Vec<T> {
        let each = |f: &dyn Fn(usize) -> T| (0..row.len()).map(|i| alone(f(i))).collect::<Vec<_>>();
        let add = |i: usize, term: &dyn Fn(T) -> T| {
            (copies[1..].iter()).fold(copies[0][i], |sum, copy| alone(sum + term(copy[i])))
        };
        match rule {
            Combine::Mean => each(&|i| add(i, &|x| x) / T::narrow(copies.len() as f64)),
            Combine::Sum => each(&|i| add(i, &|x| alone(x - row[i]))),
            _ => {
                let mut level: Vec<_> = copies.iter().map(|c| each(&|i| c[i] - row[i])).collect();
                while level.len() > 1 {
                    let merged = level.chunks(2).map(|pair| {
                        let [a, b] = pair else { return pair[0].clone() };
                        let two = T::narrow(2.0);
                        let factor = |x| T::one() - scalar_dot(a, b) / (two * scalar_dot(x, x));
                        let (of_a, of_b) = (factor(a), factor(b));
                        each(&|i| alone(a[i] * of_a) + alone(b[i] * of_b))
                    });
                    level = merged.collect();
                }
                each(&|i| row[i] + level[0][i])
            }
        }
    }

    fn check_bits<T: Float>() {
        let mut phase = 0.0_f64;
        let mut values = |width| -> Vec<T> {
            let next = |_| {
                phase += 1.0;
                T::narrow((phase * phase).sin())
            };
            (0..width).map(next).collect()
        };
        for width in (0..=67).chain([100, 300]) {
            for count in [2, 3, 5, 8] {
                let row = values(width);
                let copies: Vec<_> = (0..count).map(|_| values(width)).collect();
                let copies: Vec<_> = copies.iter().map(Vec::as_slice).collect();
                for rule in [Combine::Mean, Combine::Sum, Combine::AdaSum] {
                    let expected = scalar(&rule, &row, &copies);
                    for arch in instruction_sets() {
                        let mut out = vec![T::nan(); width];
                        dispatch(
                            arch,
                            #[inline(always)]
                            || rule.apply(&row, &copies, &mut out, &mut Vec::new()),
                        );
                        assert_eq!(out, expected, "{rule:?}, {count} x {width}, on {arch:?}");
                    }
                }
            }
        }
    }

    #[test]
    fn every_instruction_set_gives_the_bits_of_scalar_arithmetic() {
        check_bits::<f32>();
        check_bits::<f64>();
    }
}
