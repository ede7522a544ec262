//! An averaging proxy is a list of rows and a map of copies. A row here is one number, which the
//! subject stores twice so that a torn row shows.
//!
//! A collapse is one step here and two in the subject. They differ only for a thread that commits
//! between those two and then looks again before the second.

use std::collections::BTreeMap;

use arbitrary::Arbitrary;
use ordered_float::OrderedFloat;
use tensorhold::ndarray::Array2;
use tensorhold::{AveragingProxy, Combine, Error, Round, TableSnapshot, Writer};

use crate::{Answer, Pick, Reference, Subject, ToAnswer, few};

type Number = OrderedFloat<f64>;
type Refusable<T> = Result<T, &'static str>;

/// The table starts with two rows of zero.
pub type Row = Pick<3>;
pub type Key = Pick<3>;

#[derive(Arbitrary, Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Rule {
    /// Exact on these small integers, however often a change is moved.
    #[default]
    Sum,
    Mean,
    /// A custom rule that shows the order of the copies: the first plus twice the last.
    Lopsided,
}

#[derive(Arbitrary, Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Setup {
    pub rule: Rule,
    pub norm_limit: bool,
    pub copy_limit: bool,
}

const NORM_LIMIT: f64 = 40.0;

/// The bytes that the limit counts for a copy, and for each key after the first.
const COPY_BYTES: usize = 2 * size_of::<[f64; 2]>() + 128;
const KEY_BYTES: usize = 512;
const COPY_LIMIT: usize = 3 * COPY_BYTES + KEY_BYTES;

/// Adds a number to a row: its own value up to 14, and NaN for 15.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Change(pub Row, pub Pick<16>);

impl Change {
    fn amount(self) -> f64 {
        if self.1 == Pick(15) {
            f64::NAN
        } else {
            self.1.0.into()
        }
    }
}

#[derive(Arbitrary, Clone, Debug)]
pub struct Changes(#[arbitrary(with = few::<_, 3>)] pub Vec<Change>);

#[derive(Arbitrary, Clone, Debug)]
pub enum Op {
    /// Two steps. The first opens a writer, makes the changes and performs `meanwhile`. The second
    /// drops the writer if `ending` is 3, and otherwise commits.
    Write {
        key: Key,
        changes: Changes,
        #[arbitrary(with = few::<_, 2>)]
        meanwhile: Vec<Op>,
        ending: Pick<4>,
    },
    Collapse,
    Snapshot,
    IsWritten(Row, Key),
    PendingCopies,
    Discard,
    /// Appends this many rows of one.
    Grow(Pick<2>),
    /// A worker for each list of changes. One step here, though the subject is busy meanwhile.
    Round(#[arbitrary(with = few::<_, 3>)] Vec<Changes>),
}

impl Op {
    /// Opens a writer, adds `amount` to `row`, and commits.
    pub fn add(key: u8, row: u8, amount: u8) -> Self {
        Self::Write {
            key: Pick(key),
            changes: Changes(vec![Change(Pick(row), Pick(amount))]),
            meanwhile: Vec::new(),
            ending: Pick(0),
        }
    }
}

/// An open writer: the rows that it saw at first, and its copies.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Open {
    start: Vec<Number>,
    copies: BTreeMap<usize, Number>,
}

impl Open {
    /// Makes the changes, with `room` bytes for copies, and answers with each new value.
    fn change(&mut self, Changes(changes): &Changes, room: usize) -> Vec<Refusable<Number>> {
        let one = |change: &Change| {
            let row = change.0.index();
            let start = *self.start.get(row).ok_or("NoSuchRow")?;
            if !self.copies.contains_key(&row) && self.copies.len() >= room / COPY_BYTES {
                return Err("CopyLimit");
            }
            let copy = self.copies.entry(row).or_insert(start);
            *copy += change.amount();
            Ok(*copy)
        };
        changes.iter().map(one).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Model {
    setup: Setup,
    rows: Vec<Number>,
    pending: BTreeMap<(usize, Key), Number>,
    open: BTreeMap<Key, Open>,
}

impl Model {
    fn room(&self) -> usize {
        if self.setup.copy_limit {
            COPY_LIMIT
        } else {
            usize::MAX
        }
    }

    fn check(&self, value: Number) -> Refusable<Number> {
        match value.0 {
            value if !value.is_finite() => Err("NotFinite"),
            value if self.setup.norm_limit && value.hypot(value) > NORM_LIMIT => Err("NormLimit"),
            _ => Ok(value),
        }
    }

    fn seen_by(&self, key: Key, row: usize) -> Number {
        *self.pending.get(&(row, key)).unwrap_or(&self.rows[row])
    }

    fn writer(&self, key: Key) -> Open {
        Open {
            start: (0..self.rows.len())
                .map(|row| self.seen_by(key, row))
                .collect(),
            copies: BTreeMap::new(),
        }
    }

    /// The pending copies, with those of `writer` added.
    fn merged(&self, key: Key, writer: Open) -> Refusable<BTreeMap<(usize, Key), Number>> {
        let mut pending = self.pending.clone();
        for (row, copy) in writer.copies {
            let (start, current) = (writer.start[row], self.seen_by(key, row));
            let copy = if current == start {
                copy
            } else {
                current + (copy - start)
            };
            pending.insert((row, key), self.check(copy)?);
        }
        Ok(pending)
    }

    fn commit(&mut self, key: Key, writer: Open) -> Refusable<()> {
        let pending = self.merged(key, writer)?;
        let keys = Key::all().filter(|key| pending.keys().any(|(_, owner)| owner == key));
        if pending.len() * COPY_BYTES + keys.skip(1).count() * KEY_BYTES > self.room() {
            return Err("CopyLimit");
        }
        self.pending = pending;
        Ok(())
    }

    fn collapse(&mut self) -> Refusable<bool> {
        let mut rows = self.rows.clone();
        for (number, row) in rows.iter_mut().enumerate() {
            let of_row = self.pending.iter().filter(|((r, _), _)| *r == number);
            let copies: Vec<_> = of_row.map(|(_, &copy)| copy).collect();
            *row = self.check(match (&copies[..], self.setup.rule) {
                ([], _) => *row,
                ([only], _) => *only,
                (_, Rule::Sum) => *row + copies.iter().map(|&copy| copy - *row).sum::<Number>(),
                (_, Rule::Mean) => copies.iter().sum::<Number>() / copies.len() as f64,
                ([first, .., last], Rule::Lopsided) => *first + *last * 2.0,
            })?;
        }
        self.rows = rows;
        Ok(!std::mem::take(&mut self.pending).is_empty())
    }

    fn round(&mut self, workers: &[Changes]) -> Refusable<Answer> {
        if workers.is_empty() {
            return Err("Invalid");
        }
        if !(self.open.is_empty() && self.pending.is_empty()) {
            return Err("Busy");
        }
        let (mut next, mut results) = (self.clone(), Vec::new());
        for (key, changes) in Key::all().zip(workers) {
            let mut writer = self.writer(key);
            let values = writer.change(changes, self.room() / workers.len());
            results.push(values.into_iter().collect::<Refusable<Vec<_>>>()?);
            next.pending = next.merged(key, writer)?;
        }
        let copies = next.pending.len();
        next.collapse()?;
        *self = next;
        Ok(((results, copies), &self.rows).answer())
    }
}

impl Reference for Model {
    type Setup = Setup;
    type Op = Op;

    fn new(&setup: &Setup) -> Self {
        Self {
            setup,
            rows: vec![Number::default(); 2],
            pending: BTreeMap::new(),
            open: BTreeMap::new(),
        }
    }

    fn step(&mut self, op: &Op, progress: &mut Vec<Answer>) -> Option<Answer> {
        Some(match op {
            Op::Write {
                key,
                changes,
                meanwhile,
                ..
            } if progress.is_empty() => {
                if self.open.contains_key(key) {
                    return Some(Answer::refused("KeyInUse"));
                }
                let mut writer = self.writer(*key);
                progress.push(writer.change(changes, self.room()).answer());
                self.open.insert(*key, writer);
                progress.extend(meanwhile.iter().map(|op| self.apply(op)));
                return None;
            }
            Op::Write { key, ending, .. } => {
                let writer = self.open.remove(key).unwrap();
                (
                    &*progress,
                    (ending.0 < 3).then(|| self.commit(*key, writer)),
                )
                    .answer()
            }
            Op::Collapse => self.collapse().answer(),
            Op::Snapshot => self.rows.answer(),
            Op::IsWritten(row, key) => self.pending.contains_key(&(row.index(), *key)).answer(),
            Op::PendingCopies => self.pending.len().answer(),
            Op::Discard => (!std::mem::take(&mut self.pending).is_empty()).answer(),
            Op::Grow(count) => {
                let first = self.rows.len();
                self.rows.resize(first + count.index(), OrderedFloat(1.0));
                (first, self.rows.len()).answer()
            }
            Op::Round(workers) => self.round(workers).answer(),
        })
    }

    fn inspection() -> Vec<Op> {
        vec![Op::Snapshot, Op::PendingCopies, Op::Collapse, Op::Snapshot]
    }
}

pub struct Real(AveragingProxy<f64>);

fn whole(row: &[f64]) -> f64 {
    assert_eq!(OrderedFloat(row[0]), OrderedFloat(row[1]), "a torn row");
    row[0]
}

fn rows(snapshot: &TableSnapshot<f64>) -> Answer {
    Answer::list(snapshot.as_slice().chunks(2).map(whole))
}

fn change(writer: &mut Writer<'_, f64>, change: Change) -> tensorhold::Result<f64> {
    let row = change.0.index();
    writer.rows([row, row])?[1]
        .iter_mut()
        .for_each(|value| *value += change.amount());
    assert!(writer.is_written(row));
    writer.readable(row).map(whole)
}

impl Real {
    fn round(&self, workers: &[Changes]) -> Result<Answer, Error> {
        let outcome = Round::new(workers.len())?.run([&self.0], |worker, [writer]| {
            workers[worker]
                .0
                .iter()
                .map(|&c| change(writer, c))
                .collect::<Result<Vec<_>, _>>()
        })?;
        Ok((
            (outcome.results, outcome.stats.copies),
            rows(&outcome.snapshots[0]),
        )
            .answer())
    }
}

impl Subject for Real {
    type Model = Model;

    fn new(setup: &Setup) -> Self {
        let mut table = AveragingProxy::new(Array2::zeros((2, 2))).with_rule(match setup.rule {
            Rule::Sum => Combine::Sum,
            Rule::Mean => Combine::Mean,
            Rule::Lopsided => Combine::custom(|_, copies: &[&[f64]], out| {
                out.fill(whole(copies[0]) + whole(copies[copies.len() - 1]) * 2.0);
            }),
        });
        if setup.norm_limit {
            table = table.with_norm_limit(NORM_LIMIT).unwrap();
        }
        if setup.copy_limit {
            table = table.with_copy_memory_limit(COPY_LIMIT);
        }
        Self(table)
    }

    fn apply(&self, op: &Op) -> Answer {
        let table = &self.0;
        match op {
            Op::Write {
                key,
                changes,
                meanwhile,
                ending,
            } => {
                let write = |mut writer| {
                    let mut seen = vec![Answer::list(
                        changes.0.iter().map(|&c| change(&mut writer, c)),
                    )];
                    seen.extend(meanwhile.iter().map(|op| self.apply(op)));
                    (seen, (ending.0 < 3).then(|| writer.commit()))
                };
                table.writer(key.0.into()).map(write).answer()
            }
            Op::Collapse => table.collapse().answer(),
            Op::Snapshot => rows(&table.snapshot()),
            Op::IsWritten(row, key) => table.is_written(row.index(), key.0.into()).answer(),
            Op::PendingCopies => table.pending_copies().answer(),
            Op::Discard => table.discard_pending().answer(),
            Op::Grow(count) => {
                let added = table.grow(Array2::ones((count.index(), 2)).view());
                added.map(|added| (added.start, added.end)).answer()
            }
            Op::Round(workers) => self.round(workers).answer(),
        }
    }
}
