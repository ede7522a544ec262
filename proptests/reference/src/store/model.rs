//! The store as maps that are cloned for each step and each snapshot.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::optimizer::{Floats, update};
use super::*;
use crate::{Answer, Reference, ToAnswer};

/// By id, the step that last wrote it, and a value.
type Aged<T> = BTreeMap<u64, (u64, T)>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Table {
    /// The bits of the weights and the optimiser's state.
    rows: Aged<[[u32; DIM]; 3]>,
    /// The occurrences so far, and the class.
    waiting: Aged<(u8, usize)>,
    updates: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Published {
    step: u64,
    tables: [Table; 2],
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Model {
    setup: Setup,
    has_second: bool,
    rates: [Pick<3>; 2],
    newest: Published,
    pending: Vec<Commit>,
    /// The commits and the rates that the running step has taken.
    running: Option<(Vec<Commit>, [Pick<3>; 2])>,
    hands: [Option<Published>; 5],
    /// The ids that the open writer has looked up.
    open: Option<Vec<Id>>,
}

/// Updated, admitted, assigned, removed, evicted and dropped.
type Counts = [usize; 6];

const FRESH: [Floats; 3] = [[INITIAL; DIM], [0.0; DIM], [0.0; DIM]];

fn id(pick: Id) -> u64 {
    IDS[pick.index()]
}

fn add(sum: Floats, weight: f32, row: Floats) -> Floats {
    [0, 1].map(|i| sum[i] + weight * row[i])
}

impl Call {
    fn is_finite(&self) -> bool {
        let finite = |value: &Value| value.row().iter().all(|value| value.is_finite());
        match self {
            Self::Push(rows) | Self::Assign(rows) => rows.iter().all(|(_, value)| finite(value)),
            Self::PushPooled { gradient, .. } => finite(gradient),
            Self::Remove(_) => true,
            Self::PushMany { examples, .. } => {
                examples.iter().flatten().all(|(_, value)| finite(value))
            }
        }
    }

    fn edits(&self) -> Vec<(u64, Option<Floats>)> {
        match self {
            Self::Assign(rows) => rows
                .iter()
                .map(|&(pick, value)| (id(pick), Some(value.row())))
                .collect(),
            Self::Remove(ids) => ids.iter().map(|&pick| (id(pick), None)).collect(),
            _ => Vec::new(),
        }
    }

    /// Ids, weights and rows.
    fn gradients(&self) -> Vec<(u64, f32, Floats)> {
        match self {
            Self::Push(rows) => rows
                .iter()
                .map(|&(pick, value)| (id(pick), 1.0, value.row()))
                .collect(),
            Self::PushPooled {
                ids,
                mean,
                gradient,
            } => {
                let row = gradient
                    .row()
                    .map(|g| if *mean { g / ids.len() as f32 } else { g });
                ids.iter()
                    .enumerate()
                    .map(|(position, &pick)| (id(pick), bag_weight(position), row))
                    .collect()
            }
            Self::PushMany { examples, .. } => (0..2)
                .flat_map(|feature| examples.iter().map(move |example| example[feature]))
                .map(|(pick, value)| (id(pick), 1.0, value.row()))
                .collect(),
            _ => Vec::new(),
        }
    }
}

/// Removes what is idle, and then the oldest of the fullest class while the table is past its limit. Returns how many went.
fn evict<T>(
    map: &mut Aged<T>,
    now: u64,
    idle: Option<Pick<6>>,
    most: Option<usize>,
    class: impl Fn(&T) -> usize,
) -> usize {
    let before = map.len();
    map.retain(|_, (written, _)| idle.is_none_or(|idle| now - *written <= idle.0.into()));
    while let Some(most) = most.filter(|&most| map.len() > most + 1) {
        let class = |value| class(value).min(most);
        let members = |of| map.values().filter(|(_, value)| class(value) == of).count();
        let order = map.iter().map(|(&id, (written, value))| {
            (Reverse(members(class(value))), class(value), *written, id)
        });
        let (.., id) = order.min().expect("there are some");
        map.remove(&id);
    }
    before - map.len()
}

impl Table {
    /// `commits` has each commit's calls. Fails if a row is not finite.
    fn step(
        &mut self,
        setup: &TableSetup,
        rate: f64,
        now: u64,
        commits: &[Vec<&Call>],
        counts: &mut Counts,
    ) -> Option<()> {
        let [updated, admitted, assigned, removed, evicted, dropped] = counts;
        let bits = |row: [Floats; 3]| (now, row.map(|floats| floats.map(f32::to_bits)));
        for (id, edit) in
            BTreeMap::from_iter(commits.iter().flatten().flat_map(|call| call.edits()))
        {
            self.waiting.remove(&id);
            *assigned += usize::from(edit.is_some());
            *removed += usize::from(self.rows.remove(&id).is_some() && edit.is_none());
            self.rows
                .extend(edit.map(|weights| (id, bits([weights, FRESH[1], FRESH[2]]))));
        }

        let mut totals = BTreeMap::<u64, (u8, Floats)>::new();
        for calls in commits {
            let mut sums = BTreeMap::<u64, Floats>::new();
            for (id, weight, row) in calls.iter().flat_map(|call| call.gradients()) {
                let sum = sums.entry(id).or_default();
                *sum = add(*sum, weight, row);
                let (occurrences, _) = totals.entry(id).or_default();
                *occurrences = occurrences.saturating_add(1);
            }
            for (id, sum) in sums {
                totals
                    .entry(id)
                    .and_modify(|(_, total)| *total = add(*total, 1.0, sum));
            }
        }
        self.updates += u64::from(!totals.is_empty());

        for (id, (occurrences, gradient)) in totals {
            let drawn = mix(id ^ mix(now)).leading_zeros() as usize;
            let (_, (count, class)) = self.waiting.remove(&id).unwrap_or((now, (0, drawn)));
            let count = occurrences.saturating_add(count);
            let old = match self.rows.get(&id) {
                Some((_, row)) => row.map(|bits| bits.map(f32::from_bits)),
                None if count > setup.admit_after.0 => {
                    *admitted += 1;
                    FRESH
                }
                None => {
                    self.waiting.insert(id, (now, (count, class)));
                    continue;
                }
            };
            let new = update(setup, rate, self.updates, gradient, old);
            new.as_flattened()
                .iter()
                .all(|value| value.is_finite())
                .then_some(())?;
            self.rows.insert(id, bits(new));
            *updated += 1;
        }

        let max_rows = setup.max_rows.map(Pick::index);
        *evicted += evict(&mut self.rows, now, setup.evict_idle, max_rows, |_| 0);
        *dropped += evict(
            &mut self.waiting,
            now,
            setup.evict_idle,
            setup.max_waiting.map(Pick::index).or(max_rows),
            |&(_, class)| class,
        );
        Some(())
    }

    fn row(&self, id: u64, unknown: f32) -> Floats {
        self.rows
            .get(&id)
            .map_or([unknown; DIM], |(_, row)| row[0].map(f32::from_bits))
    }

    fn read(&self) -> Answer {
        let rows = self
            .rows
            .keys()
            .map(|&id| (id.to_string(), floats(&self.row(id, 0.0))));
        let sum = (IDS.iter().enumerate()).fold([0.0; DIM], |sum, (position, &id)| {
            add(sum, bag_weight(position), self.row(id, 0.0))
        });
        (
            Answer::list(rows),
            ((self.rows.len(), self.waiting.len()), floats(&sum)),
        )
            .answer()
    }
}

pub(super) fn floats<'a>(values: impl IntoIterator<Item = &'a f32>) -> Answer {
    Answer::list(values.into_iter().map(|&value| f64::from(value)))
}

impl Model {
    fn has(&self, table: TableNumber) -> bool {
        table.0 == 0 || self.has_second
    }

    fn commit(&mut self, Commit { key, calls }: &Commit) -> Answer {
        let verdict = |(table, call): &(TableNumber, Call)| match () {
            () if !self.has(*table) => Err("NotFound"),
            () if !call.is_finite() => Err("NotFiniteEmbedding"),
            () => Ok(()),
        };
        let answer = Answer::list(calls.iter().map(verdict));
        let calls = calls
            .iter()
            .filter(|call| verdict(call).is_ok())
            .cloned()
            .collect();
        self.pending.push(Commit { key: *key, calls });
        answer
    }

    /// A step has five instants: it excludes others, takes the commits, reads the rates, publishes or
    /// gives the commits back, and ends.
    fn advance_step(&mut self, progress: &mut Vec<Answer>) -> Option<Answer> {
        let mut answer = Answer::Nothing;
        match (progress.len(), &mut self.running) {
            (0, Some(_)) => return Some(Answer::refused("Busy")),
            (0, running) => *running = Some(Default::default()),
            (1, Some((commits, _))) => *commits = std::mem::take(&mut self.pending),
            (2, Some((_, rates))) => *rates = self.rates,
            (3, Some(running)) => {
                let (commits, rates) = std::mem::take(running);
                answer = self.publish(commits.clone(), rates).unwrap_or_else(|| {
                    self.pending.splice(..0, commits);
                    Answer::refused("NotFiniteEmbedding")
                });
            }
            (_, running) => {
                *running = None;
                return progress.pop();
            }
        }
        progress.push(answer);
        None
    }

    fn publish(&mut self, mut commits: Vec<Commit>, rates: [Pick<3>; 2]) -> Option<Answer> {
        commits.sort_by_key(|commit| commit.key);
        let (mut next, mut counts) = (self.newest.clone(), Counts::default());
        next.step += 1;
        for (number, table) in next.tables.iter_mut().enumerate() {
            let calls = Vec::from_iter(commits.iter().map(|commit| {
                let ours = commit
                    .calls
                    .iter()
                    .filter(|(table, _)| table.index() == number);
                ours.map(|(_, call)| call).collect()
            }));
            table.step(
                &self.setup.tables[number],
                rate(rates[number]),
                next.step,
                &calls,
                &mut counts,
            )?;
        }
        self.newest = next;
        Some((self.newest.step, counts.to_vec()).answer())
    }

    fn snapshot(&self, hand: Option<Hand>) -> Option<&Published> {
        hand.map_or(Some(&self.newest), |hand| self.hands[hand.index()].as_ref())
    }
}

impl Published {
    fn get(&self, pick: Id, unknown: f32) -> Answer {
        self.rows(&[pick], unknown)
    }

    fn rows(&self, picks: &[Id], unknown: f32) -> Answer {
        let rows = Vec::from_iter(
            picks
                .iter()
                .map(|&pick| self.tables[0].row(id(pick), unknown)),
        );
        (self.step, floats(rows.as_flattened())).answer()
    }
}

impl Reference for Model {
    type Setup = Setup;
    type Op = Op;

    fn new(setup: &Setup) -> Self {
        let setup = setup.clone();
        Self {
            setup,
            ..Self::default()
        }
    }

    fn step(&mut self, op: &Op, progress: &mut Vec<Answer>) -> Option<Answer> {
        Some(match op {
            Op::Commit(commit) => self.commit(commit),
            Op::Step => return self.advance_step(progress),
            Op::Train(commit) => (self.commit(commit), self.apply(&Op::Step)).answer(),
            Op::Discard => self.pending.clear().answer(),
            Op::DiscardGradients => {
                for Commit { calls, .. } in &mut self.pending {
                    calls.retain(|(_, call)| matches!(call, Call::Assign(_) | Call::Remove(_)));
                }
                Answer::Nothing
            }
            Op::AddTable if std::mem::replace(&mut self.has_second, true) => {
                Answer::refused("Invalid")
            }
            Op::AddTable => Answer::Nothing,
            Op::SetRate(table, _) if !self.has(*table) => Answer::refused("NotFound"),
            Op::SetRate(table, rate) => (self.rates[table.index()] = *rate).answer(),
            Op::Read(hand) => {
                let read = |snapshot: &Published| {
                    (
                        snapshot.step,
                        Answer::list(snapshot.tables.iter().map(Table::read)),
                    )
                };
                self.snapshot(*hand).map(read).answer()
            }
            Op::Get(hand, id) => self
                .snapshot(*hand)
                .map(|snapshot| snapshot.get(*id, 0.0))
                .answer(),
            Op::Ids => Answer::list(self.newest.tables[0].rows.keys().map(u64::to_string)),
            Op::WriterGet(id) => self.newest.get(*id, INITIAL),
            Op::Open(ids) => self.newest.rows(self.open.insert(ids.clone()), INITIAL),
            Op::Finish(value, other) => {
                let finish = |ids: Vec<Id>| {
                    let ids = other.map_or(ids, |id| vec![id]);
                    let push = Call::Push(ids.into_iter().map(|id| (id, *value)).collect());
                    let (key, calls) = (Pick(0), vec![(Pick(0), push)]);
                    Commit { key, calls }
                };
                let commit = self.open.take().map(finish);
                commit.map(|commit| self.commit(&commit)).answer()
            }
            Op::PoolMany(examples) => self.newest.rows(examples.as_flattened(), INITIAL),
            Op::Hold(hand) => (self.hands[hand.index()] = Some(self.newest.clone())).answer(),
            Op::Release(hand) => (self.hands[hand.index()] = None).answer(),
        })
    }

    /// Two gradients for every id bring out the optimisers' state, and the counts of waiting ids.
    fn inspection() -> Vec<Op> {
        let everything = Call::Push(Id::all().map(|id| (id, Value(Pick(7)))).collect());
        let calls = TableNumber::all()
            .map(|table| (table, everything.clone()))
            .collect();
        let train = Op::Train(Commit {
            key: Pick(1),
            calls,
        });
        let mut ops = vec![Op::Read(None), Op::Step, Op::Read(None), Op::Discard];
        ops.extend([train.clone(), Op::Read(None), train, Op::Read(None)]);
        ops.extend(Hand::all().map(|hand| Op::Read(Some(hand))));
        ops
    }
}
