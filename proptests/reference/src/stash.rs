//! A stash is a map.

use std::collections::BTreeMap;

use arbitrary::Arbitrary;
use tensorhold::Stash;

use crate::{Answer, Pick, Reference, Subject, ToAnswer, tensor};

pub type Node = Pick<3>;
pub type Name = Pick<3>;
pub type Value = Pick<8>;

#[derive(Arbitrary, Clone, Debug)]
pub enum Op {
    Store(Node, Name, Value),
    Get(Node, Name),
    Contains(Node, Name),
    Remove(Node, Name),
    Len,
    IsEmpty,
    Clear,
    /// Stores in a clone, and answers with what that displaced.
    StoreInClone(Node, Name, Value),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Model(BTreeMap<(Node, Name), Value>);

impl Reference for Model {
    type Setup = ();
    type Op = Op;

    fn new((): &()) -> Self {
        Self(BTreeMap::new())
    }

    fn step(&mut self, op: &Op, _: &mut Vec<Answer>) -> Option<Answer> {
        Some(match *op {
            Op::Store(node, name, value) => self.0.insert((node, name), value).answer(),
            Op::Get(node, name) | Op::StoreInClone(node, name, _) => {
                self.0.get(&(node, name)).answer()
            }
            Op::Contains(node, name) => self.0.contains_key(&(node, name)).answer(),
            Op::Remove(node, name) => self.0.remove(&(node, name)).answer(),
            Op::Len => self.0.len().answer(),
            Op::IsEmpty => self.0.is_empty().answer(),
            Op::Clear => self.0.clear().answer(),
        })
    }

    fn inspection() -> Vec<Op> {
        Node::all()
            .flat_map(|node| Name::all().map(move |name| Op::Get(node, name)))
            .collect()
    }
}

pub struct Real(Stash);

impl Subject for Real {
    type Model = Model;

    fn new((): &()) -> Self {
        Self(Stash::new())
    }

    fn apply(&self, op: &Op) -> Answer {
        match *op {
            Op::Store(node, name, value) => self
                .0
                .store(node.0.into(), &name.name(), tensor(value))
                .answer(),
            Op::Get(node, name) => self.0.get(node.0.into(), &name.name()).answer(),
            Op::Contains(node, name) => self.0.contains(node.0.into(), &name.name()).answer(),
            Op::Remove(node, name) => self.0.remove(node.0.into(), &name.name()).answer(),
            Op::Len => self.0.len().answer(),
            Op::IsEmpty => self.0.is_empty().answer(),
            Op::Clear => self.0.clear().answer(),
            Op::StoreInClone(node, name, value) => {
                Self(self.0.clone()).apply(&Op::Store(node, name, value))
            }
        }
    }
}
