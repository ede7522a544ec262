//! One gradient step for a set of context words against a set of targets.
//!
//! Every context is scored against every target, and then both sides move: three small matrix
//! products, as in Ji et al., "Parallelizing Word2Vec in Shared and Distributed Memory" (2016).
//!
//! Rows are padded with zeros to whole blocks of 16 lanes, however wide the processor's vectors
//! are. Sums run in one fixed order and the sigmoid is a ratio of polynomials, so every
//! instruction set gives the same bits. Functions are `inline(always)` because only code inlined
//! into the dispatched function is compiled for the instruction set that was picked.

use std::array;
use std::ops::IndexMut;

use pulp::Simd;

const LANES: usize = 16;
type Block = [f32; LANES];

/// Targets handled at once. Their running sums fit in the vector registers.
const TILE: usize = 6;

/// The width of a table whose vectors have `dim` numbers.
pub fn padded_width(dim: usize) -> usize {
    dim.next_multiple_of(LANES)
}

/// Rows that can be changed one at a time. Two positions may be the same row.
pub trait RowSet: IndexMut<usize, Output = [f32]> {}
impl<R: IndexMut<usize, Output = [f32]>> RowSet for R {}

/// What a step is to learn.
#[derive(Clone, Copy, Debug)]
pub struct Step<'a> {
    /// Positions of the context words among the input rows.
    pub contexts: &'a [usize],
    /// The word at each position of the output rows: the true one, then the negatives.
    pub targets: &'a [usize],
    pub rate: f32,
}

/// Scratch space for steps on rows of one width.
#[derive(Debug)]
pub struct Kernel {
    /// For each context, its scores against a tile of targets, and then their gradients.
    scores: Vec<[f32; 8]>,
    /// The contexts as they were before the step, one after another.
    before: Vec<Aligned<Block>>,
    /// For each block of a row, the change to each target of the tile.
    changes: Vec<Aligned<[Block; TILE]>>,
}

#[derive(Clone, Debug)]
#[repr(align(64))]
struct Aligned<T>(T);

impl Kernel {
    pub fn new(width: usize) -> Self {
        let changes = vec![Aligned([[0.0; LANES]; TILE]); width / LANES];
        Self {
            scores: Vec::new(),
            before: Vec::new(),
            changes,
        }
    }

    #[inline(always)]
    pub fn step<S: Simd>(
        &mut self,
        simd: S,
        step: Step<'_>,
        inputs: &mut impl RowSet,
        outputs: &mut impl RowSet,
    ) {
        for first in (0..step.targets.len()).step_by(TILE) {
            match step.targets.len() - first {
                1 => self.tile::<S, 1>(simd, step, first, inputs, outputs),
                2 => self.tile::<S, 2>(simd, step, first, inputs, outputs),
                3 => self.tile::<S, 3>(simd, step, first, inputs, outputs),
                4 => self.tile::<S, 4>(simd, step, first, inputs, outputs),
                5 => self.tile::<S, 5>(simd, step, first, inputs, outputs),
                _ => self.tile::<S, TILE>(simd, step, first, inputs, outputs),
            }
        }
    }

    /// Trains all contexts against the `N` targets from position `first` on.
    #[inline(always)]
    fn tile<S: Simd, const N: usize>(
        &mut self,
        simd: S,
        step: Step<'_>,
        first: usize,
        inputs: &mut impl RowSet,
        outputs: &mut impl RowSet,
    ) {
        let changes = &mut self.changes[..];
        let blocks = changes.len();
        let mut targets: [&[Block]; N] = [&[]; N];
        let (mut labels, mut rates) = ([0.0; 8], [0.0; 8]);
        for t in 0..N {
            targets[t] = &outputs[first + t].as_chunks().0[..blocks];
            let is_true_word = first + t == 0;
            labels[t] = f32::from(is_true_word);
            // A negative that happens to be the true word teaches nothing.
            if is_true_word || step.targets[first + t] != step.targets[0] {
                rates[t] = step.rate;
            }
        }

        if self.scores.len() < step.contexts.len() {
            self.scores.resize(step.contexts.len(), [0.0; 8]);
            self.before
                .resize(step.contexts.len() * blocks, Aligned([0.0; LANES]));
        }
        let scores = &mut self.scores[..step.contexts.len()];
        let before = &mut self.before[..step.contexts.len() * blocks];

        for (c, scores) in scores.iter_mut().enumerate() {
            let context = &inputs[step.contexts[c]].as_chunks().0[..blocks];
            let before = &mut before[c * blocks..][..blocks];
            let mut sums = [[0.0; LANES]; N];
            for b in 0..blocks {
                before[b].0 = context[b];
                for t in 0..N {
                    add_product(simd, &mut sums[t], &context[b], &targets[t][b]);
                }
            }
            for t in 0..N {
                scores[t] = sum_lanes(simd, sums[t]);
            }
        }

        for scores in &mut *scores {
            for t in 0..8 {
                scores[t] = (labels[t] - sigmoid(scores[t])) * rates[t];
            }
        }

        for (&context, gradients) in step.contexts.iter().zip(&*scores) {
            let context = &mut inputs[context].as_chunks_mut().0[..blocks];
            let gradients: [Block; N] = array::from_fn(|t| [gradients[t]; LANES]);
            for b in 0..blocks {
                let mut after = context[b];
                for t in 0..N {
                    add_product(simd, &mut after, &gradients[t], &targets[t][b]);
                }
                context[b] = after;
            }
        }

        if let [gradients] = scores {
            for t in 0..N {
                let target = &mut outputs[first + t].as_chunks_mut().0[..blocks];
                for (target, before) in target.iter_mut().zip(&*before) {
                    add_product(simd, target, &[gradients[t]; LANES], &before.0);
                }
            }
            return;
        }
        // Each block's changes stay in registers while all the contexts add to them.
        for (b, changes) in changes.iter_mut().enumerate() {
            let mut sums = [[0.0; LANES]; N];
            for (c, gradients) in scores.iter().enumerate() {
                let before = &before[c * blocks + b].0;
                for t in 0..N {
                    add_product(simd, &mut sums[t], &[gradients[t]; LANES], before);
                }
            }
            changes.0[..N].copy_from_slice(&sums);
        }
        for t in 0..N {
            let target = &mut outputs[first + t].as_chunks_mut().0[..blocks];
            for (target, changes) in target.iter_mut().zip(&*changes) {
                add_product(simd, target, &[1.0; LANES], &changes.0[t]);
            }
        }
    }
}

/// `sum += a * b` in every lane.
#[inline(always)]
fn add_product<S: Simd>(simd: S, sum: &mut Block, a: &Block, b: &Block) {
    let (a, b) = (S::as_simd_f32s(a).0, S::as_simd_f32s(b).0);
    for (i, sum) in S::as_mut_simd_f32s(sum).0.iter_mut().enumerate() {
        *sum = simd.add_f32s(*sum, simd.mul_f32s(a[i], b[i]));
    }
}

/// Adds the upper half of the lanes to the lower half until one lane is left.
#[inline(always)]
fn sum_lanes<S: Simd>(simd: S, mut block: Block) -> f32 {
    if cfg!(target_arch = "x86_64") {
        // On x86, pulp folds a vector in this same order.
        let vectors = S::as_mut_simd_f32s(&mut block).0;
        let mut half = vectors.len() / 2;
        while half > 0 {
            for i in 0..half {
                vectors[i] = simd.add_f32s(vectors[i], vectors[i + half]);
            }
            half /= 2;
        }
        return simd.reduce_sum_f32s(vectors[0]);
    }
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            block[i] += block[i + half];
        }
    }
    block[0]
}

/// The logistic function to within 0.001, from a Padé approximant of `tanh(x / 2)`.
#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    // The approximant reaches 1 here.
    const SATURATION: f32 = 3.6467;
    let z = (0.5 * x).clamp(-SATURATION, SATURATION);
    let square = z * z;
    let above = z * (945.0 + square * (105.0 + square));
    let below = 945.0 + square * (420.0 + square * 15.0);
    0.5 + 0.5 * (above / below)
}

#[cfg(test)]
mod tests {
    use std::ops::Index;

    use super::*;
    use crate::random::Random;

    const WIDTH: usize = 48;

    #[derive(Clone, Debug, PartialEq)]
    struct Matrix(Vec<[f32; WIDTH]>);

    impl Matrix {
        fn random(rows: usize, seed: u64) -> Self {
            let mut random = Random::for_initial_vectors(seed);
            Self(
                (0..rows)
                    .map(|_| array::from_fn(|_| random.signed_unit()))
                    .collect(),
            )
        }
    }

    impl Index<usize> for Matrix {
        type Output = [f32];
        fn index(&self, row: usize) -> &[f32] {
            &self.0[row]
        }
    }

    impl IndexMut<usize> for Matrix {
        fn index_mut(&mut self, row: usize) -> &mut [f32] {
            &mut self.0[row]
        }
    }

    fn after_step(simd: impl Simd, targets: &[usize]) -> [Matrix; 2] {
        let (mut inputs, mut outputs) = (Matrix::random(3, 1), Matrix::random(targets.len(), 2));
        let step = Step {
            contexts: &[0, 2],
            targets,
            rate: 0.1,
        };
        Kernel::new(WIDTH).step(simd, step, &mut inputs, &mut outputs);
        [inputs, outputs]
    }

    #[test]
    fn sigmoid_is_close_to_the_logistic_function() {
        for x in (-2000..=2000).map(|hundredths| hundredths as f32 / 100.0) {
            assert!(
                (sigmoid(x) - 1.0 / (1.0 + (-x).exp())).abs() < 1e-3,
                "at {x}"
            );
        }
    }

    #[test]
    fn a_step_follows_the_textbook_gradient() {
        let (inputs, outputs) = (Matrix::random(3, 1), Matrix::random(4, 2));
        let mut expected = [inputs.clone(), outputs.clone()];
        for c in [0, 2] {
            // The negative at position 2 is the true word, and must be passed over.
            for (t, label) in [(0, 1.0), (1, 0.0), (3, 0.0)] {
                let score: f32 = inputs[c].iter().zip(&outputs[t]).map(|(x, y)| x * y).sum();
                let gradient = 0.1 * (label - 1.0 / (1.0 + (-score).exp()));
                for i in 0..WIDTH {
                    expected[0][c][i] += gradient * outputs[t][i];
                    expected[1][t][i] += gradient * inputs[c][i];
                }
            }
        }
        let got = after_step(pulp::Scalar::new(), &[7, 8, 7, 9]);
        for (got, expected) in got.iter().zip(&expected) {
            for (got, expected) in got.0.as_flattened().iter().zip(expected.0.as_flattened()) {
                assert!((got - expected).abs() < 3e-4, "{got} is not {expected}");
            }
        }
    }

    #[test]
    fn every_instruction_set_gives_the_same_bits() {
        struct Best<'a>(&'a [usize]);
        impl pulp::WithSimd for Best<'_> {
            type Output = [Matrix; 2];
            fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
                after_step(simd, self.0)
            }
        }

        for count in 2..=2 * TILE + 1 {
            let targets: Vec<usize> = (0..count).collect();
            let scalar = after_step(pulp::Scalar::new(), &targets);
            assert_eq!(pulp::Arch::new().dispatch(Best(&targets)), scalar);
            #[cfg(target_arch = "x86_64")]
            if let Some(avx2) = pulp::x86::V3::try_new() {
                assert_eq!(after_step(avx2, &targets), scalar);
            }
        }
    }
}
