//! The store as maps that are cloned for each step and each snapshot.

use super::table::{Counts, Now, Settings, Table, floats, id};
use super::*;
use crate::{Answer, Reference, ToAnswer};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Published {
    step: u64,
    tables: [Table; 2],
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Model {
    setup: Setup,
    has_second: bool,
    /// Those for the next step.
    settings: [Settings; 2],
    rates: [Pick<3>; 2],
    newest: Published,
    pending: Vec<Commit>,
    /// The commits that the running step has taken, and what it will publish unless it has failed.
    running: Option<(Vec<Commit>, Option<Published>)>,
    hands: [Option<Published>; 5],
    /// The ids that the open writer has looked up.
    open: Option<Vec<Id>>,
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

    /// A step has five instants: it excludes others, takes the commits, reads the settings, publishes or
    /// gives the commits back, and ends.
    fn advance_step(&mut self, is_load: bool, progress: &mut Vec<Answer>) -> Option<Answer> {
        let mut answer = Answer::Nothing;
        match (progress.len(), self.running.take()) {
            (0, Some(running)) => {
                self.running = Some(running);
                return Some(Answer::refused("Busy"));
            }
            (0, None) => self.running = Some(Default::default()),
            (1, _) => self.running = Some((std::mem::take(&mut self.pending), None)),
            (2, Some((commits, _))) => {
                let (next, report) = self.next(commits.clone(), is_load).unzip();
                answer = report.unwrap_or(Answer::refused("NotFiniteEmbedding"));
                self.running = Some((commits, next));
            }
            (3, Some((commits, next))) => {
                match next {
                    Some(next) => self.newest = next,
                    None => drop(self.pending.splice(..0, commits)),
                }
                self.running = Some(Default::default());
            }
            _ => return Some(progress.swap_remove(2)),
        }
        progress.push(answer);
        None
    }

    /// The next step and its report.
    fn next(&self, mut commits: Vec<Commit>, is_load: bool) -> Option<(Published, Answer)> {
        commits.sort_by_key(|commit| commit.key);
        let (mut next, mut counts, mut evicted) =
            (self.newest.clone(), Counts::default(), Vec::new());
        next.step += 1;
        let now = Now {
            step: next.step,
            is_load,
        };
        for (number, table) in next
            .tables
            .iter_mut()
            .enumerate()
            .take(1 + usize::from(self.has_second))
        {
            let calls = Vec::from_iter(commits.iter().map(|commit| {
                let ours = commit
                    .calls
                    .iter()
                    .filter(|(table, _)| table.index() == number);
                ours.map(|(_, call)| call).collect()
            }));
            evicted.extend(table.step(
                &self.settings[number],
                rate(self.rates[number]),
                now,
                &calls,
                &mut counts,
            )?);
        }
        let evicted = Answer::list(evicted.iter().map(u64::to_string));
        Some((next, (now.step, (counts.to_vec(), evicted)).answer()))
    }

    fn reconfigure(&mut self, table: TableNumber, setup: TableSetup) {
        let old = std::mem::replace(&mut self.settings[table.index()].0, setup);
        if rule_of(&old) != rule_of(&self.settings[table.index()].0) {
            self.rates[table.index()] = Pick(0);
        }
    }

    /// Nothing that has been committed to the second table, or computed for it, reaches one that is added later.
    fn drop_table(&mut self) {
        let (running, next) = self
            .running
            .as_mut()
            .map(|(commits, next)| (commits, next))
            .unzip();
        for Commit { calls, .. } in self.pending.iter_mut().chain(running.into_iter().flatten()) {
            calls.retain(|(table, _)| table.0 == 0);
        }
        for published in next.into_iter().flatten().chain([&mut self.newest]) {
            published.tables[1] = Table::default();
        }
        (self.has_second, self.rates[1]) = (false, Pick(0));
        self.settings[1] = (self.setup.tables[1].clone(), 0);
    }

    fn snapshot(&self, hand: Option<Hand>) -> Option<&Published> {
        hand.map_or(Some(&self.newest), |hand| self.hands[hand.index()].as_ref())
    }
}

/// Momentum is a setting of SGD, so adding it leaves the learning rate as it is.
fn rule_of(setup: &TableSetup) -> Method {
    match setup.method {
        Method::Momentum => Method::Sgd,
        method => method,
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
            settings: setup.tables.clone().map(|setup| (setup, 0)),
            setup,
            ..Self::default()
        }
    }

    fn step(&mut self, op: &Op, progress: &mut Vec<Answer>) -> Option<Answer> {
        Some(match op {
            Op::Commit(commit) => self.commit(commit),
            Op::Step | Op::Load => return self.advance_step(matches!(op, Op::Load), progress),
            Op::Train(commit) => (self.commit(commit), self.apply(&Op::Step)).answer(),
            Op::Discard => self.pending.clear().answer(),
            Op::DiscardGradients => {
                for Commit { calls, .. } in &mut self.pending {
                    calls.retain(|(_, call)| {
                        matches!(
                            call,
                            Call::Assign(_) | Call::AssignKeepingState(_) | Call::Remove(_)
                        )
                    });
                }
                Answer::Nothing
            }
            Op::AddTable if std::mem::replace(&mut self.has_second, true) => {
                Answer::refused("TableExists")
            }
            Op::AddTable => Answer::Nothing,
            Op::SetRate(table, _)
            | Op::Reconfigure(table, _)
            | Op::Adjust(table, _)
            | Op::RestartOptimizer(table)
                if !self.has(*table) =>
            {
                Answer::refused("NotFound")
            }
            Op::DropTable if !self.has_second => Answer::refused("NotFound"),
            Op::DropTable => self.drop_table().answer(),
            Op::Reconfigure(table, setup) => self.reconfigure(*table, setup.clone()).answer(),
            Op::Adjust(table, max_rows) => self
                .reconfigure(*table, adjusted(&self.settings[table.index()].0, *max_rows))
                .answer(),
            Op::RestartOptimizer(table) => {
                let (setup, restarts) = &mut self.settings[table.index()];
                (*restarts = restarts.wrapping_add((setup.method != Method::Sgd).into())).answer()
            }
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
            Op::GetSecond(pick) => {
                let row = || floats(&self.newest.tables[1].row(id(*pick), 0.0));
                self.has_second.then(|| (self.newest.step, row())).answer()
            }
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
