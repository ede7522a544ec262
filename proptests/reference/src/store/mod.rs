//! `EmbeddingStore`: commits, steps, snapshots that are held across steps, admission and eviction.

mod model;
mod optimizer;
mod real;
mod table;

use std::sync::LazyLock;

use arbitrary::Arbitrary;
use tensorhold::embedding::SHARDS;

use crate::{Pick, few};

pub use model::Model;
pub use real::Real;

const DIM: usize = 2;
/// What every weight starts as. Random rows have tests of their own.
const INITIAL: f32 = 0.25;

/// One of [`IDS`].
pub type Id = Pick<16>;
/// The first table is there from the start, and the second once it has been added.
pub type TableNumber = Pick<2>;
/// A place for a snapshot. It takes four of them to give the oldest its shortcuts.
pub type Hand = Pick<5>;

/// The finaliser of SplitMix64.
fn mix(bits: u64) -> u64 {
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// The shard that the manual gives an id.
fn shard_of(id: u64) -> u64 {
    mix(id) >> (64 - SHARDS.ilog2())
}

/// Twelve of the lowest ids, starting with 0, and four of the highest.
static IDS: LazyLock<Vec<u64>> = LazyLock::new(|| {
    let low = (0..).filter(|&id| shard_of(id) == shard_of(0));
    let high = (0..=u64::MAX)
        .rev()
        .filter(|&id| shard_of(id) == shard_of(u64::MAX));
    low.take(12).chain(high.take(4)).collect()
});

/// A row of gradients or of weights. Most are inexact, so that the order of a sum shows in its bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Arbitrary)]
pub struct Value(pub Pick<64>);

impl Value {
    /// Twice this overflows.
    pub const HUGE: Self = Self(Pick(62));

    fn row(self) -> [f32; DIM] {
        match self.0.0 {
            62 => [3e38, 1.0],
            63 => [1.0, f32::NAN],
            n => [f32::from(n) * 0.37 - 9.0, 1.0 / f32::from(n + 3)],
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Arbitrary)]
pub enum Method {
    #[default]
    Sgd,
    Adagrad,
    RowwiseAdagrad,
    Adam,
    AdamW,
    Momentum,
    Ftrl,
}

/// A table's settings. Each number is one less than the setting.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Arbitrary)]
pub struct TableSetup {
    pub method: Method,
    pub weight_decay: bool,
    pub max_gradient_norm: bool,
    pub admit_after: Pick<3>,
    pub evict_idle: Option<Pick<6>>,
    pub max_rows: Option<Pick<9>>,
    /// It counts only with `max_rows`.
    pub by_frequency: bool,
    pub max_waiting: Option<Pick<3>>,
    /// The table is frozen if this is 1.
    pub frozen: Pick<5>,
}

impl TableSetup {
    fn is_by_frequency(&self) -> bool {
        self.by_frequency && self.max_rows.is_some()
    }

    fn is_frozen(&self) -> bool {
        self.frozen == Pick(1)
    }
}

const WEIGHT_DECAY: f32 = 0.01;
const MAX_GRADIENT_NORM: f32 = 5.0;
const MOMENTUM: f32 = 0.5;
const L1: f32 = 2.0;

fn rate(pick: Pick<3>) -> f64 {
    [0.5, 0.03, 2.0][pick.index()]
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Arbitrary)]
pub struct Setup {
    pub tables: [TableSetup; 2],
    /// One less than the number of threads that the store is told it has. It cuts only large calls into parts for them,
    /// and in a build for fuzzing every call is large.
    pub threads: Pick<3>,
}

/// The settings after an [`Op::Adjust`].
fn adjusted(setup: &TableSetup, max_rows: Option<Pick<9>>) -> TableSetup {
    let by_frequency = setup.is_by_frequency();
    match max_rows {
        Some(_) => TableSetup {
            max_rows,
            by_frequency,
            ..setup.clone()
        },
        None => TableSetup {
            frozen: Pick((!setup.is_frozen()).into()),
            ..setup.clone()
        },
    }
}

/// One call on a writer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Arbitrary)]
pub enum Call {
    Push(#[arbitrary(with = few::<_, 6>)] Vec<(Id, Value)>),
    /// One bag, with the weights 1, 1/2, 1/3 and so on.
    PushPooled {
        #[arbitrary(with = few::<_, 4>)]
        ids: Vec<Id>,
        mean: bool,
        gradient: Value,
    },
    Assign(#[arbitrary(with = few::<_, 3>)] Vec<(Id, Value)>),
    Remove(#[arbitrary(with = few::<_, 3>)] Vec<Id>),
    /// Two features of the one table, with an id each for each example. If they are `pooled` first, the push has plans.
    PushMany {
        #[arbitrary(with = few::<_, 4>)]
        examples: Vec<[(Id, Value); 2]>,
        pooled: bool,
    },
    AssignKeepingState(#[arbitrary(with = few::<_, 3>)] Vec<(Id, Value)>),
}

fn bag_weight(position: usize) -> f32 {
    1.0 / (position + 1) as f32
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Arbitrary)]
pub struct Commit {
    pub key: Pick<3>,
    #[arbitrary(with = few::<_, 3>)]
    pub calls: Vec<(TableNumber, Call)>,
}

#[derive(Clone, Debug, Arbitrary)]
pub enum Op {
    Commit(Commit),
    Step,
    /// A commit and a step, so that random programs make much history.
    Train(Commit),
    Discard,
    AddTable,
    SetRate(TableNumber, Pick<3>),
    /// Everything that a new snapshot, or the one in a hand, has.
    Read(Option<Hand>),
    /// Less: the step, and one row of the first table.
    Get(Option<Hand>, Id),
    /// Less: the ids of the first table, in a new snapshot.
    Ids,
    /// As `Get`, through a new writer.
    WriterGet(Id),
    Hold(Hand),
    Release(Hand),
    DiscardGradients,
    /// Opens a writer in place of any that is open, and looks up these ids in the first table.
    Open(#[arbitrary(with = few::<_, 4>)] Vec<Id>),
    /// The open writer pushes a value to the ids that it looked up, or else to this other one, and commits with key 0.
    Finish(Value, Option<Id>),
    /// A new writer pools two features of the first table, with an id each for each example.
    PoolMany(#[arbitrary(with = few::<_, 4>)] Vec<[Id; 2]>),
    Reconfigure(TableNumber, TableSetup),
    /// Changes only `max_rows`, or else freezes or thaws, so that the rows and their state mostly stay.
    Adjust(TableNumber, Option<Pick<9>>),
    RestartOptimizer(TableNumber),
    /// Drops the second table.
    DropTable,
    /// A step that is a load.
    Load,
    /// As `Get`, in the second table if a new snapshot has that.
    GetSecond(Id),
}

impl Op {
    /// A commit of one `call` on the first table.
    pub fn call(key: u8, call: Call) -> Self {
        let (key, calls) = (Pick(key), vec![(Pick(0), call)]);
        Self::Commit(Commit { key, calls })
    }

    /// A commit of one `value` for each of `ids`.
    pub fn push(key: u8, ids: &[u8], value: Value) -> Self {
        Self::call(
            key,
            Call::Push(ids.iter().map(|&id| (Pick(id), value)).collect()),
        )
    }
}
