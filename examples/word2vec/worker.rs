//! What one worker does in one round: slide a window over its share of the text.

use pulp::{Simd, WithSimd};
use tensorhold::Writer;

use crate::kernel::{Kernel, RowSet, Step, padded_width};
use crate::random::Random;
use crate::sampler::{NegativeSampler, Subsampler};
use crate::settings::{Sampling, Settings};

/// Centre words planned at once. Bounds the plan's memory however long a line is.
const BATCH: usize = 256;
/// How many steps ahead output rows are fetched into the cache.
const LOOKAHEAD: usize = 2;

/// A table as one worker sees it. The benchmarks put a table with no synchronisation in its place.
pub trait Table {
    fn rows(&mut self, rows: &[usize]) -> tensorhold::Result<impl RowSet>;
    fn prefetch(&self, row: usize);
}

impl Table for Writer<'_, f32> {
    #[inline(always)]
    fn rows(&mut self, rows: &[usize]) -> tensorhold::Result<impl RowSet> {
        self.rows(rows)
    }

    #[inline(always)]
    fn prefetch(&self, row: usize) {
        self.prefetch(row);
    }
}

pub struct Worker<'a> {
    pub settings: &'a Settings,
    pub negatives: &'a NegativeSampler,
    pub subsampler: &'a Subsampler,
    pub random: Random,
    pub rate: f32,
}

/// The steps for a batch of centre words, with every random choice already made, so that rows can
/// be fetched before they are needed.
#[derive(Default)]
struct Plan {
    /// Each step's context words, as positions in the batch's part of the line.
    contexts: Vec<usize>,
    /// Where each step's contexts end.
    ends: Vec<usize>,
    /// Each step's centre word and negatives.
    targets: Vec<usize>,
}

impl Worker<'_> {
    pub fn train<'c>(
        mut self,
        lines: impl Iterator<Item = &'c [u32]>,
        [input, output]: &mut [impl Table; 2],
    ) -> tensorhold::Result<()> {
        let mut kernel = Kernel::new(padded_width(self.settings.dim));
        let (mut words, mut plan) = (Vec::new(), Plan::default());
        for line in lines {
            words.clear();
            let all = line.iter().map(|&word| word as usize);
            words.extend(all.filter(|&word| self.subsampler.keeps(word, &mut self.random)));
            if words.len() < 2 {
                continue;
            }
            for first in (0..words.len()).step_by(BATCH) {
                let start = first.saturating_sub(self.settings.window);
                let end = words.len().min(first + BATCH + self.settings.window);
                let centres = first - start..words.len().min(first + BATCH) - start;
                self.plan(&words[start..end], centres, &mut plan);
                pulp::Arch::new().dispatch(Batch {
                    words: &words[start..end],
                    plan: &plan,
                    rate: self.rate,
                    kernel: &mut kernel,
                    input,
                    output,
                })?;
            }
        }
        Ok(())
    }

    fn plan(&mut self, words: &[usize], centres: std::ops::Range<usize>, plan: &mut Plan) {
        plan.contexts.clear();
        plan.ends.clear();
        plan.targets.clear();
        for centre in centres {
            let reach = 1 + self.random.below(self.settings.window);
            let planned = plan.contexts.len();
            plan.contexts.extend(centre.saturating_sub(reach)..centre);
            plan.contexts
                .extend(centre + 1..words.len().min(centre + 1 + reach));
            let first_end = match self.settings.sampling {
                Sampling::Shared => plan.contexts.len(),
                Sampling::PerPair => planned + 1,
            };
            for end in first_end..plan.contexts.len() + 1 {
                plan.ends.push(end);
                plan.targets.push(words[centre]);
                let draws = 0..self.settings.negative;
                plan.targets
                    .extend(draws.map(|_| self.negatives.draw(&mut self.random)));
            }
        }
    }
}

/// A plan and all that is needed to carry it out, in the form that pulp dispatches.
struct Batch<'a, T> {
    words: &'a [usize],
    plan: &'a Plan,
    rate: f32,
    kernel: &'a mut Kernel,
    input: &'a mut T,
    output: &'a mut T,
}

impl<T: Table> WithSimd for Batch<'_, T> {
    type Output = tensorhold::Result<()>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
        let Self {
            words,
            plan,
            rate,
            kernel,
            input,
            output,
        } = self;
        let steps = plan
            .targets
            .chunks_exact(plan.targets.len() / plan.ends.len());
        let mut upcoming = steps.clone().skip(LOOKAHEAD);
        let mut inputs = input.rows(words)?;
        let mut start = 0;
        for (targets, &end) in steps.zip(&plan.ends) {
            for &row in upcoming.next().unwrap_or_default() {
                output.prefetch(row);
            }
            let step = Step {
                contexts: &plan.contexts[start..end],
                targets,
                rate,
            };
            kernel.step(simd, step, &mut inputs, &mut output.rows(targets)?);
            start = end;
        }
        Ok(())
    }
}
