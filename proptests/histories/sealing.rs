//! The table's model, with a collapse as the two steps that it really takes.
//!
//! Between the seal and the publication there are two tables: the one that callers see, and the one
//! that will be published. Each step is taken on both. That is exact under `Sum`, where only a
//! copy's change matters, and while one thread collapses and none discards.

use tensorhold_reference::table::{Model, Op, Setup};
use tensorhold_reference::{Answer, Reference};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sealing {
    visible: Model,
    next: Option<Model>,
}

impl Reference for Sealing {
    type Setup = Setup;
    type Op = Op;

    fn new(setup: &Setup) -> Self {
        Self {
            visible: Model::new(setup),
            next: None,
        }
    }

    fn step(&mut self, op: &Op, progress: &mut Vec<Answer>) -> Option<Answer> {
        match (op, &mut self.next) {
            (Op::Collapse, None) => {
                let mut next = self.visible.clone();
                match next.apply(op) {
                    Answer::Bool(true) => self.next = Some(next),
                    nothing_to_publish => return Some(nothing_to_publish),
                }
                None
            }
            (Op::Collapse, next) => {
                self.visible = next.take()?;
                Some(Answer::Bool(true))
            }
            (_, next) => {
                if let Some(next) = next {
                    next.step(op, &mut progress.clone());
                }
                self.visible.step(op, progress)
            }
        }
    }

    fn inspection() -> Vec<Op> {
        Model::inspection()
    }
}
