//! Plain, sequential models of tensorhold's types, shared by proptest, loom, the fuzzers and the
//! linearizability check.
//!
//! Each module has an `Op`, a `Real` [`Subject`] that performs it through the public API, and a
//! `Model`, a [`Reference`] that performs it on standard collections. Both give an [`Answer`].

mod answer;
mod interleave;

pub mod dependency;
pub mod device_local;
pub mod flow;
pub mod holder;
pub mod list;
pub mod pool;
pub mod stash;
pub mod store;
pub mod table;
pub mod variables;

use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Weak;

use arbitrary::{Arbitrary, Unstructured};

pub use answer::{Answer, ToAnswer};
pub use interleave::{Outcome, allowed_outcomes};

/// A value that a generator can make and a thread can be given.
pub trait Input: for<'a> Arbitrary<'a> + Clone + Debug + Send + Sync + 'static {}

impl<T: for<'a> Arbitrary<'a> + Clone + Debug + Send + Sync + 'static> Input for T {}

/// What a type should do, written to be obviously right.
pub trait Reference: Clone + Debug + Eq + Hash + Send + Sync + 'static {
    /// The choices made at construction.
    type Setup: Input + Default;
    type Op: Input;

    fn new(setup: &Self::Setup) -> Self;

    /// Takes the next atomic step of `op`, and answers if it was the last. A linearizable operation
    /// has one step. Any other keeps notes in `progress`, which starts empty.
    fn step(&mut self, op: &Self::Op, progress: &mut Vec<Answer>) -> Option<Answer>;

    /// Queries that together show the whole state.
    fn inspection() -> Vec<Self::Op>;

    /// Performs all of `op`.
    fn apply(&mut self, op: &Self::Op) -> Answer {
        let mut progress = Vec::new();
        loop {
            if let Some(answer) = self.step(op, &mut progress) {
                return answer;
            }
        }
    }
}

pub type SetupOf<S> = <<S as Subject>::Model as Reference>::Setup;
pub type OpOf<S> = <<S as Subject>::Model as Reference>::Op;

/// A shipped type, driven through its public API. A subject adds no synchronisation to hide a race
/// behind, other than the counts of its census.
pub trait Subject: Send + Sync + Sized + 'static {
    type Model: Reference;

    fn new(setup: &SetupOf<Self>) -> Self;

    fn apply(&self, op: &OpOf<Self>) -> Answer;

    /// A handle that dies with the last of the values of ours that the subject was given.
    fn census(&self) -> Weak<()> {
        Weak::new()
    }

    /// Drops the subject, and checks that it took all those values with it.
    fn finish(self) {
        let census = self.census();
        drop(self);
        assert_eq!(census.strong_count(), 0, "values outlived their container");
    }
}

/// Runs `ops` on a subject and on its model, and panics at the first answer that differs.
pub fn compare<S: Subject>(setup: &SetupOf<S>, ops: &[OpOf<S>]) {
    let (real, mut model) = (S::new(setup), S::Model::new(setup));
    for (number, op) in ops.iter().chain(&S::Model::inspection()).enumerate() {
        assert_eq!(real.apply(op), model.apply(op), "call {number}: {op:?}");
    }
    real.finish();
}

/// A number below `N`. Small ranges make operations meet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pick<const N: u8>(pub u8);

impl<const N: u8> Pick<N> {
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        (0..N).map(Self)
    }

    pub fn index(self) -> usize {
        self.0.into()
    }

    /// Sorts as the number does.
    pub fn name(self) -> String {
        format!("n{:02}", self.0)
    }

    /// The next number, going round.
    pub fn next(self) -> Self {
        Self((self.0 + 1) % N)
    }
}

impl<const N: u8> Arbitrary<'_> for Pick<N> {
    fn arbitrary(bytes: &mut Unstructured<'_>) -> arbitrary::Result<Self> {
        Ok(Self(u8::arbitrary(bytes)? % N))
    }
}

/// At most `N` of something.
fn few<'a, T: Arbitrary<'a>, const N: u8>(
    bytes: &mut Unstructured<'a>,
) -> arbitrary::Result<Vec<T>> {
    let count = bytes.int_in_range(0..=N)?;
    (0..count).map(|_| T::arbitrary(bytes)).collect()
}

/// The tensor that stands for a number.
fn tensor<const N: u8>(value: Pick<N>) -> tensorhold::Tensor {
    tensorhold::ndarray::arr0(value.0).into()
}

fn number<const N: u8>(tensor: &tensorhold::Tensor) -> Pick<N> {
    Pick(tensor.view::<u8>().unwrap().sum())
}
