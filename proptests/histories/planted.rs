//! Shows that the check can fail.

use std::sync::Barrier;

use tensorhold_reference::holder::{Model, Op, Real, Setup};
use tensorhold_reference::{Answer, Pick, Reference, Subject, table};

use crate::check::linearizable;
use crate::record::{Call, Recorder, Script, overlapping};

/// A holder on which `Snapshot` always falls in the middle of `Rename`.
struct Staged<const ATOMIC: bool> {
    holder: Real,
    meeting: Barrier,
}

impl<const ATOMIC: bool> Staged<ATOMIC> {
    fn let_the_snapshot_happen(&self) {
        self.meeting.wait();
        self.meeting.wait();
    }
}

impl<const ATOMIC: bool> Subject for Staged<ATOMIC> {
    type Model = Model;

    fn new(setup: &Setup) -> Self {
        Self {
            holder: Real::new(setup),
            meeting: Barrier::new(2),
        }
    }

    fn apply(&self, op: &Op) -> Answer {
        match *op {
            Op::Rename(..) if ATOMIC => {
                let answer = self.holder.apply(op);
                self.let_the_snapshot_happen();
                answer
            }
            Op::Rename(from, to) => {
                let Answer::Number(value) = self.holder.apply(&Op::Get(from)) else {
                    panic!("the prologue binds the name");
                };
                self.holder.apply(&Op::Set(to, Pick(value.0 as u8)));
                self.let_the_snapshot_happen();
                self.holder.apply(&Op::Remove(from));
                Answer::Nothing
            }
            Op::Snapshot => {
                self.meeting.wait();
                let answer = self.holder.apply(op);
                self.meeting.wait();
                answer
            }
            _ => self.holder.apply(op),
        }
    }
}

fn rename_is_linearizable<const ATOMIC: bool>() -> bool {
    let script = Script::<Staged<ATOMIC>> {
        setup: Setup::default(),
        prologue: vec![Op::Set(Pick(0), Pick(5))],
        programs: [
            vec![Op::Rename(Pick(0), Pick(1))],
            vec![Op::Snapshot],
            vec![],
        ],
        odds: None,
    };
    let history = Recorder::new().record(&script);
    assert_eq!(overlapping(&history), 2);
    linearizable(Model::new(&script.setup), &history, |_| 1)
}

#[test]
fn a_rename_by_get_set_and_remove_is_rejected() {
    assert!(!rename_is_linearizable::<false>());
}

#[test]
fn the_real_rename_is_accepted_on_the_same_schedule() {
    assert!(rename_is_linearizable::<true>());
}

#[test]
fn a_commit_may_be_missed_during_its_call_but_not_after() {
    let start = table::Model::new(&table::Setup::default());
    let may_be_missed_at = |time| {
        let call = |thread, began, ended, op| {
            let answer = start.clone().apply(&op);
            Call {
                thread,
                began,
                ended,
                op,
                answer,
            }
        };
        let history = [
            call(0, 0, 10, table::Op::add(0, 0, 1)),
            call(1, time, time + 1, table::Op::PendingCopies),
        ];
        linearizable(start.clone(), &history, |_| 2)
    };
    assert!(may_be_missed_at(8));
    assert!(!may_be_missed_at(11));
}
