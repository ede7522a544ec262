//! A pool is a queue of buffer sizes, oldest first.

use std::collections::VecDeque;

use arbitrary::Arbitrary;
use tensorhold::ndarray::Array1;
use tensorhold::{BufferPool, Element, Tensor};

use crate::{Answer, Pick, Reference, Subject, ToAnswer};

/// The budget in bytes.
pub type Setup = Pick<16>;

/// A number of elements of `u8`, or of `u16` if wide.
#[derive(Arbitrary, Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Size {
    pub len: Pick<4>,
    pub wide: bool,
}

impl Size {
    fn bytes(&self) -> usize {
        self.len.index() * if self.wide { 2 } else { 1 }
    }

    fn dirty_tensor(self) -> Tensor {
        match self.wide {
            true => Array1::from_elem(self.len.index(), 9_u16).into(),
            false => Array1::from_elem(self.len.index(), 9_u8).into(),
        }
    }
}

#[derive(Arbitrary, Clone, Debug)]
pub enum Op {
    /// Answers with the number of zeros.
    Take(Size),
    TakeTooMuch,
    Give(Size),
    /// Gives a tensor that the caller still holds.
    GiveShared(Size),
    Stats,
    Clear,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Model {
    budget: usize,
    idle: VecDeque<Size>,
    hits: u64,
    misses: u64,
    evictions: u64,
}

impl Model {
    fn bytes(&self) -> usize {
        self.idle.iter().map(Size::bytes).sum()
    }
}

impl Reference for Model {
    type Setup = Setup;
    type Op = Op;

    fn new(budget: &Setup) -> Self {
        let budget = budget.index();
        Self {
            budget,
            ..Self::default()
        }
    }

    fn step(&mut self, op: &Op, _: &mut Vec<Answer>) -> Option<Answer> {
        Some(match *op {
            Op::Take(size) => {
                let oldest = self.idle.iter().position(|&idle| idle == size);
                match oldest.and_then(|oldest| self.idle.remove(oldest)) {
                    Some(_) => self.hits += 1,
                    None => self.misses += 1,
                }
                size.len.answer()
            }
            Op::TakeTooMuch => Answer::refused("Invalid"),
            Op::Give(size) if 0 < size.bytes() && size.bytes() <= self.budget => {
                self.idle.push_back(size);
                while self.bytes() > self.budget {
                    self.idle.pop_front();
                    self.evictions += 1;
                }
                true.answer()
            }
            Op::Give(_) | Op::GiveShared(_) => false.answer(),
            Op::Stats => (
                (self.bytes(), self.idle.len()),
                vec![self.hits, self.misses, self.evictions],
            )
                .answer(),
            Op::Clear => self.idle.clear().answer(),
        })
    }

    fn inspection() -> Vec<Op> {
        vec![Op::Stats]
    }
}

pub struct Real(BufferPool);

impl Real {
    fn zeros<T: Element>(&self, shape: &[usize]) -> Answer {
        let array = self.0.take::<T>(shape);
        array
            .map(|array| array.iter().filter(|&x| *x == T::default()).count())
            .answer()
    }
}

impl Subject for Real {
    type Model = Model;

    fn new(budget: &Setup) -> Self {
        Self(BufferPool::new(budget.index()))
    }

    fn apply(&self, op: &Op) -> Answer {
        match *op {
            Op::Take(Size { len, wide: true }) => self.zeros::<u16>(&[1, len.index()]),
            Op::Take(Size { len, wide: false }) => self.zeros::<u8>(&[len.index()]),
            Op::TakeTooMuch => self.zeros::<u8>(&[usize::MAX, 2]),
            Op::Give(size) => self.0.give(size.dirty_tensor()).answer(),
            Op::GiveShared(size) => {
                let held = size.dirty_tensor();
                self.0.give(held.clone()).answer()
            }
            Op::Stats => {
                let stats = self.0.stats();
                (
                    (stats.bytes, stats.buffers),
                    vec![stats.hits, stats.misses, stats.evictions],
                )
                    .answer()
            }
            Op::Clear => self.0.clear().answer(),
        }
    }
}
