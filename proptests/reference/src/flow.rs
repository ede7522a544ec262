//! A flow path is an array of nodes and an array of frames. One field stands for each state.

use arbitrary::Arbitrary;
use tensorhold::FlowPath;

use crate::{Answer, Pick, Reference, Subject, ToAnswer};

/// Ids run from -1 to 1.
pub type Id = Pick<3>;

#[derive(Arbitrary, Clone, Debug)]
pub enum Op {
    IsActive(Id),
    Toggle(Id),
    Cycles(Id),
    CountCycle(Id),
    ForgetFrame(Id),
    CountCycleInClone(Id),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Model {
    active: [bool; 3],
    cycles: [u64; 3],
}

impl Reference for Model {
    type Setup = ();
    type Op = Op;

    fn new((): &()) -> Self {
        let (active, cycles) = ([true; 3], [0; 3]);
        Self { active, cycles }
    }

    fn step(&mut self, op: &Op, _: &mut Vec<Answer>) -> Option<Answer> {
        match *op {
            Op::Toggle(id) => self.active[id.index()] ^= true,
            Op::CountCycle(id) => self.cycles[id.index()] += 1,
            Op::ForgetFrame(id) => self.cycles[id.index()] = 0,
            _ => {}
        }
        Some(match *op {
            Op::IsActive(id) | Op::Toggle(id) => self.active[id.index()].answer(),
            Op::Cycles(id) | Op::CountCycle(id) => self.cycles[id.index()].answer(),
            Op::ForgetFrame(_) => Answer::Nothing,
            Op::CountCycleInClone(id) => (self.cycles[id.index()] + 1).answer(),
        })
    }

    fn inspection() -> Vec<Op> {
        Id::all()
            .flat_map(|id| [Op::IsActive(id), Op::Cycles(id)])
            .collect()
    }
}

pub struct Real(FlowPath);

impl Subject for Real {
    type Model = Model;

    fn new((): &()) -> Self {
        Self(FlowPath::new())
    }

    fn apply(&self, op: &Op) -> Answer {
        let signed = |id: Id| i64::from(id.0) - 1;
        match *op {
            Op::IsActive(id) => self.0.node(signed(id)).active.answer(),
            Op::Toggle(id) => self
                .0
                .update_node(signed(id), |node| node.active ^= true)
                .active
                .answer(),
            Op::Cycles(id) => self.0.frame(signed(id)).cycles.answer(),
            Op::CountCycle(id) => self
                .0
                .update_frame(signed(id), |frame| frame.cycles += 1)
                .cycles
                .answer(),
            Op::ForgetFrame(id) => self.0.forget_frame(signed(id)).answer(),
            Op::CountCycleInClone(id) => Self(self.0.clone()).apply(&Op::CountCycle(id)),
        }
    }
}
