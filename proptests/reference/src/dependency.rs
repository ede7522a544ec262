//! A dependency map is a set of (tensor, group, element) triples. An operation takes one step for
//! each member of its group.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};

use arbitrary::Arbitrary;
use tensorhold::{DependencyMap, Group, Removed, Tensor, TensorId};

use crate::{Answer, Pick, Reference, Subject, ToAnswer, few, tensor};

pub type Member = Pick<10>;
pub type GroupNumber = Pick<6>;
/// Elements 0 to 2 have one hash, as have 3 to 5, and so on.
pub type Element = Pick<12>;

/// The members of a group, perhaps repeated or none.
#[derive(Arbitrary, Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Members(#[arbitrary(with = few::<_, 4>)] pub Vec<Member>);

pub type Setup = [Members; 6];

#[derive(Arbitrary, Clone, Debug)]
pub enum Op {
    Add(GroupNumber, Element),
    /// The same as `Add`. Having it twice makes generated maps fuller.
    AddToo(GroupNumber, Element),
    DependantsOfGroup(GroupNumber),
    DependantsOfMembers(GroupNumber),
    ContainsGroup(GroupNumber),
    ContainsMembers(GroupNumber),
    RemoveGroup(GroupNumber),
    /// Accepts the elements whose bit is set.
    RemoveGroupIf(GroupNumber, u16),
    RemoveMembers(GroupNumber),
    /// One step here, but atomic in the subject only while no `Add` overlaps.
    IsEmpty,
    /// One step here, but atomic in the subject only for each tensor.
    Clear,
    /// The number of tensors that `Debug` shows. Atomic in the subject only while no write overlaps.
    CountTensors,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Model {
    groups: [Vec<Member>; 6],
    triples: BTreeSet<(Member, GroupNumber, Element)>,
}

impl Op {
    pub fn group(&self) -> Option<GroupNumber> {
        use Op::*;
        match *self {
            Add(group, _) | AddToo(group, _) | RemoveGroupIf(group, _) => Some(group),
            DependantsOfGroup(group) | ContainsGroup(group) | RemoveGroup(group) => Some(group),
            DependantsOfMembers(group) | ContainsMembers(group) | RemoveMembers(group) => {
                Some(group)
            }
            IsEmpty | Clear | CountTensors => None,
        }
    }

    fn removes(&self) -> bool {
        matches!(
            self,
            Op::RemoveGroup(_) | Op::RemoveGroupIf(..) | Op::RemoveMembers(_)
        )
    }

    /// Whether the operation concerns a triple that is on one of its members.
    fn matches(&self, group: GroupNumber, element: Element) -> bool {
        match *self {
            Op::DependantsOfMembers(_) | Op::ContainsMembers(_) | Op::RemoveMembers(_) => true,
            Op::RemoveGroupIf(own, mask) => own == group && mask >> element.0 & 1 == 1,
            _ => self.group() == Some(group),
        }
    }
}

impl Model {
    /// Performs `op` on one member. Gives the elements found or added, and the member if freed.
    pub fn visit(&mut self, op: &Op, member: Member) -> (Vec<Element>, Option<Member>) {
        if let Op::Add(group, element) | Op::AddToo(group, element) = *op {
            let added = self.triples.insert((member, group, element));
            (added.then_some(element).into_iter().collect(), None)
        } else {
            let concerned = |&(m, g, e): &(_, _, _)| m == member && op.matches(g, e);
            let found: Vec<_> = self
                .triples
                .iter()
                .copied()
                .filter(concerned)
                .map(|t| t.2)
                .collect();
            self.triples
                .retain(|triple| !(op.removes() && concerned(triple)));
            let freed = !found.is_empty() && self.triples.iter().all(|triple| triple.0 != member);
            (found, freed.then_some(member))
        }
    }
}

impl Reference for Model {
    type Setup = Setup;
    type Op = Op;

    fn new(setup: &Setup) -> Self {
        let distinct = |Members(members)| Vec::from_iter(BTreeSet::from_iter(members));
        Self {
            groups: setup.clone().map(distinct),
            triples: BTreeSet::new(),
        }
    }

    fn step(&mut self, op: &Op, visits: &mut Vec<Answer>) -> Option<Answer> {
        let Some(group) = op.group() else {
            return Some(match op {
                Op::Clear => self.triples.clear().answer(),
                Op::CountTensors => BTreeSet::from_iter(self.triples.iter().map(|triple| triple.0))
                    .len()
                    .answer(),
                _ => self.triples.is_empty().answer(),
            });
        };
        let members = self.groups[group.index()].clone();
        if let Some(&member) = members.get(visits.len()) {
            visits.push(self.visit(op, member).answer());
        }
        if visits.len() < members.len() {
            return None;
        }
        let found: BTreeSet<_> = visits
            .iter()
            .flat_map(|visit| visit.items()[0].items())
            .collect();
        let freed = visits.iter().map(|visit| &visit.items()[1]);
        let freed = Answer::list(freed.filter(|&freed| *freed != Answer::Nothing));
        Some(match op {
            Op::DependantsOfGroup(_) | Op::DependantsOfMembers(_) => Answer::list(found),
            _ if op.removes() => (Answer::list(found), freed).answer(),
            _ => (!found.is_empty()).answer(),
        })
    }

    fn inspection() -> Vec<Op> {
        let queries = |group| [Op::DependantsOfGroup(group), Op::DependantsOfMembers(group)];
        GroupNumber::all()
            .flat_map(queries)
            .chain([Op::IsEmpty])
            .collect()
    }
}

thread_local! {
    /// Runs whenever this thread hashes an element, as `add` does between its load and its swap.
    /// Yielding there makes real threads meet.
    pub static BEFORE_HASHING: Cell<fn()> = const { Cell::new(|| ()) };
}

/// An element that is counted and that collides with its neighbours.
#[derive(Clone, PartialEq, Eq)]
struct Colliding(Element, Arc<()>);

impl Hash for Colliding {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        BEFORE_HASHING.get()();
        hasher.write_u8(self.0.0 / 3);
    }
}

pub struct Real {
    map: DependencyMap<Colliding>,
    ids: Vec<TensorId>,
    groups: [Group; 6],
    census: Arc<()>,
}

/// Racing calls have no one order, so elements are sorted. Duplicates would still show.
fn sorted(elements: &[Colliding]) -> Vec<Element> {
    let mut elements: Vec<_> = elements.iter().map(|element| element.0).collect();
    elements.sort();
    elements
}

impl Real {
    fn removed(&self, removed: Removed<Colliding>) -> Answer {
        let freed = removed
            .freed
            .iter()
            .map(|id| self.ids.binary_search(id).unwrap());
        (sorted(&removed.elements), Answer::list(freed)).answer()
    }
}

impl Subject for Real {
    type Model = Model;

    fn new(setup: &Setup) -> Self {
        let tensors = Vec::from_iter(Member::all().map(tensor));
        let ids = tensors.iter().map(Tensor::id).collect();
        let group = |Members(members): &_| Group::new(members.iter().map(|m| &tensors[m.index()]));
        Self {
            map: DependencyMap::default(),
            groups: setup.each_ref().map(group),
            ids,
            census: Arc::new(()),
        }
    }

    fn apply(&self, op: &Op) -> Answer {
        let (map, group) = (
            &self.map,
            &self.groups[op.group().unwrap_or_default().index()],
        );
        match *op {
            Op::Add(_, element) | Op::AddToo(_, element) => map
                .add(group, Colliding(element, self.census.clone()))
                .answer(),
            Op::DependantsOfGroup(_) => sorted(&map.dependants_of_group(group)).answer(),
            Op::DependantsOfMembers(_) => sorted(&map.dependants_of_members(group)).answer(),
            Op::ContainsGroup(_) => map.contains_group(group).answer(),
            Op::ContainsMembers(_) => map.contains_members(group).answer(),
            Op::RemoveGroup(_) => self.removed(map.remove_group(group)),
            Op::RemoveGroupIf(_, mask) => {
                self.removed(map.remove_group_if(group, |element| mask >> element.0.0 & 1 == 1))
            }
            Op::RemoveMembers(_) => self.removed(map.remove_members(group)),
            Op::IsEmpty => map.is_empty().answer(),
            Op::Clear => map.clear().answer(),
            Op::CountTensors => {
                let shown =
                    format!("{map:?}").replace(|character: char| !character.is_ascii_digit(), "");
                shown.parse::<usize>().unwrap().answer()
            }
        }
    }

    fn census(&self) -> Weak<()> {
        Arc::downgrade(&self.census)
    }
}
