//! One table of the model, and what a step does to it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::optimizer::{Floats, update};
use super::*;
use crate::{Answer, ToAnswer};

/// By id, the step that last wrote it, and a value.
type Aged<T> = BTreeMap<u64, (u64, T)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Row {
    /// The bits of the weights and the optimiser's state.
    bits: [[u32; DIM]; 3],
    /// The bits of its count of occurrences, for eviction by frequency.
    count: u32,
}

/// A table's settings, and how often its optimiser has been restarted.
pub(super) type Settings = (TableSetup, u8);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Table {
    /// Those of its last step.
    settings: Settings,
    pub(super) rows: Aged<Row>,
    /// The occurrences so far, and the class.
    waiting: Aged<(u8, usize)>,
    updates: u64,
    /// The steps that do not count towards `evict_idle`.
    paused: Vec<u64>,
    /// The first step that pushed any id under eviction by frequency, and how many ids have been pushed from then on.
    traffic: Option<(u64, u64)>,
}

/// Updated, admitted, assigned, removed, evicted and dropped.
pub(super) type Counts = [usize; 6];

/// What one step is for all tables.
#[derive(Clone, Copy)]
pub(super) struct Now {
    pub(super) step: u64,
    pub(super) is_load: bool,
}

const ONE: u32 = 1.0_f32.to_bits();

impl Row {
    fn fresh(weights: Floats) -> Self {
        let bits = [weights.map(f32::to_bits), [0; DIM], [0; DIM]];
        Self { bits, count: ONE }
    }
}

pub(super) fn id(pick: Id) -> u64 {
    IDS[pick.index()]
}

fn add(sum: Floats, weight: f32, row: Floats) -> Floats {
    [0, 1].map(|i| sum[i] + weight * row[i])
}

impl Call {
    pub(super) fn is_finite(&self) -> bool {
        let finite = |value: &Value| value.row().iter().all(|value| value.is_finite());
        match self {
            Self::Push(rows) | Self::Assign(rows) | Self::AssignKeepingState(rows) => {
                rows.iter().all(|(_, value)| finite(value))
            }
            Self::PushPooled { gradient, .. } => finite(gradient),
            Self::Remove(_) => true,
            Self::PushMany { examples, .. } => {
                examples.iter().flatten().all(|(_, value)| finite(value))
            }
        }
    }

    fn edits(&self) -> Vec<(u64, Option<Floats>)> {
        match self {
            Self::Assign(rows) | Self::AssignKeepingState(rows) => rows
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

impl Table {
    /// Returns the ids that it evicted. `commits` has each commit's calls. Fails if a row is not finite.
    pub(super) fn step(
        &mut self,
        settings: &Settings,
        rate: f64,
        now: Now,
        commits: &[Vec<&Call>],
        counts: &mut Counts,
    ) -> Option<Vec<u64>> {
        let [updated, admitted, assigned, removed, evicted, dropped] = counts;
        self.take_up(settings);
        let (setup, is_paused) = (&settings.0, settings.0.is_frozen() || now.is_load);
        let now = now.step;
        self.paused.extend(is_paused.then_some(now));

        let mut edits = BTreeMap::new();
        for call in commits.iter().flatten() {
            for (id, edit) in call.edits() {
                let kept_so_far = edits.get(&id).is_none_or(|&(_, keeps)| keeps);
                edits.insert(
                    id,
                    (
                        edit,
                        kept_so_far && matches!(call, Call::AssignKeepingState(_)),
                    ),
                );
            }
        }
        for (id, (edit, keeps_state)) in edits {
            self.waiting.remove(&id);
            let old = self.rows.remove(&id);
            *assigned += usize::from(edit.is_some());
            *removed += usize::from(old.is_some() && edit.is_none());
            if let Some(weights) = edit {
                let mut row = old
                    .filter(|_| keeps_state)
                    .map_or(Row::fresh(weights), |(_, row)| row);
                row.bits[0] = weights.map(f32::to_bits);
                self.rows.insert(id, (now, row));
            }
        }

        let mut totals = BTreeMap::<u64, (u32, Floats)>::new();
        for calls in commits.iter().filter(|_| !setup.is_frozen()) {
            let mut sums = BTreeMap::<u64, Floats>::new();
            for (id, weight, row) in calls.iter().flat_map(|call| call.gradients()) {
                let sum = sums.entry(id).or_default();
                *sum = add(*sum, weight, row);
                totals.entry(id).or_default().0 += 1;
            }
            for (id, sum) in sums {
                totals
                    .entry(id)
                    .and_modify(|(_, total)| *total = add(*total, 1.0, sum));
            }
        }
        self.updates += u64::from(!totals.is_empty());
        if setup.is_by_frequency() && !totals.is_empty() {
            self.traffic.get_or_insert((now, 0)).1 += totals
                .values()
                .map(|&(count, _)| u64::from(count))
                .sum::<u64>();
        }
        let (first, ids) = self.traffic.unwrap_or((now, 1));
        let half_life = setup
            .max_rows
            .map_or(0, |rows| 16 * (rows.0 as u64 + 1) * (now + 1 - first) / ids)
            .max(1);

        for (id, (occurrences, gradient)) in totals {
            let drawn = mix(id ^ mix(now)).leading_zeros() as usize;
            let (_, (count, class)) = self.waiting.remove(&id).unwrap_or((now, (0, drawn)));
            let count = count.saturating_add(occurrences.min(255) as u8);
            let (written, old) = match self.rows.get(&id) {
                Some(&row) => row,
                None if count > setup.admit_after.0 => {
                    *admitted += 1;
                    (
                        now,
                        Row {
                            count: 0,
                            ..Row::fresh([INITIAL; DIM])
                        },
                    )
                }
                None => {
                    self.waiting.insert(id, (now, (count, class)));
                    continue;
                }
            };
            let new = update(
                setup,
                rate,
                self.updates,
                gradient,
                old.bits.map(|bits| bits.map(f32::from_bits)),
            );
            new.as_flattened()
                .iter()
                .all(|value| value.is_finite())
                .then_some(())?;
            // A float loses 2²³ from its bits when it is halved.
            let decay = (now - written) as f64 * (f64::from(1 << 23) / half_life as f64);
            let count = f32::from_bits(old.count.saturating_sub(decay as u32)) + occurrences as f32;
            let count = if setup.is_by_frequency() {
                count.to_bits()
            } else {
                ONE
            };
            let bits = new.map(|floats| floats.map(f32::to_bits));
            self.rows.insert(id, (now, Row { bits, count }));
            *updated += 1;
        }

        let (before, waited) = (self.rows.clone(), self.waiting.len());
        self.evict(now, half_life, is_paused);
        *dropped += waited - self.waiting.len();
        *evicted += before.len() - self.rows.len();
        Some(
            before
                .into_keys()
                .filter(|id| !self.rows.contains_key(id))
                .collect(),
        )
    }

    fn take_up(&mut self, settings: &Settings) {
        let ((old, old_restarts), (new, restarts)) = (&self.settings, settings);
        if old.method != new.method || old_restarts != restarts {
            self.rows
                .values_mut()
                .for_each(|(_, row)| row.bits[1..].fill([0; DIM]));
            self.updates = 0;
        }
        if !new.is_by_frequency() {
            self.rows.values_mut().for_each(|(_, row)| row.count = ONE);
            self.traffic = None;
        }
        if new.admit_after == Pick(0) {
            self.waiting.clear();
        }
        self.settings = settings.clone();
    }

    /// Removes what is idle, and then one row or waiting id after another while the table is past a limit.
    fn evict(&mut self, now: u64, half_life: u64, is_paused: bool) {
        let (setup, paused) = (&self.settings.0, &self.paused);
        if let Some(idle) = setup.evict_idle.filter(|_| !is_paused) {
            let stays = |written: u64| {
                (written + 1..=now)
                    .filter(|step| !paused.contains(step))
                    .count()
                    <= idle.index()
            };
            self.rows.retain(|_, &mut (written, _)| stays(written));
            self.waiting.retain(|_, &mut (written, _)| stays(written));
        }

        let max_rows = setup.max_rows.map(Pick::index);
        while max_rows.is_some_and(|most| self.rows.len() > most + 1) {
            let halvings = |row: &Row| u64::from((f32::from_bits(row.count) as u32).ilog2());
            let order = self
                .rows
                .iter()
                .map(|(&id, (written, row))| (written + halvings(row) * half_life, id));
            let (_, id) = order.min().expect("there are some");
            self.rows.remove(&id);
        }

        let (max_waiting, waiting) = (
            setup.max_waiting.map(Pick::index).or(max_rows),
            &mut self.waiting,
        );
        while let Some(most) = max_waiting.filter(|&most| waiting.len() > most + 1) {
            let members = |of| {
                waiting
                    .values()
                    .filter(|(_, (_, class))| most.min(*class) == of)
                    .count()
            };
            let order = waiting.iter().map(|(&id, &(written, (_, class)))| {
                (
                    Reverse(members(most.min(class))),
                    most.min(class),
                    written,
                    id,
                )
            });
            let (.., id) = order.min().expect("there are some");
            waiting.remove(&id);
        }
    }

    pub(super) fn row(&self, id: u64, unknown: f32) -> Floats {
        self.rows
            .get(&id)
            .map_or([unknown; DIM], |(_, row)| row.bits[0].map(f32::from_bits))
    }

    pub(super) fn read(&self) -> Answer {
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
