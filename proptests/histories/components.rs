//! A campaign for each component. Whatever one leaves out is not promised to be atomic.

use std::collections::BTreeSet;

use tensorhold_reference::{
    Pick, dependency, device_local, flow, holder, list, pool, stash, table, variables,
};

use crate::campaign::Campaign;
use crate::sealing::Sealing;

fn holders(setup: fn(holder::Setup) -> holder::Setup) {
    Campaign::<holder::Real> {
        setup,
        // `init_from` loads its source and then swaps its target, which shows if they are the same.
        racing: |_, op| (!matches!(op, holder::Op::InitFromItself)).then_some(op),
        ..Campaign::any()
    }
    .run();
}

#[test]
fn concurrent_holder() {
    holders(|setup| holder::Setup {
        suppliers: false,
        ..setup
    });
}

#[test]
fn supplier_holder() {
    holders(|setup| holder::Setup {
        suppliers: true,
        ..setup
    });
}

#[test]
fn device_local() {
    Campaign::<device_local::Real>::any().run();
}

/// Tables have no limits here. A commit that meets one is refused at a load, and frees its key at a
/// later swap, which the model takes as one step.
fn tables() -> Campaign<table::Real> {
    Campaign {
        setup: |setup| table::Setup {
            rule: setup.rule,
            ..Default::default()
        },
        before: |op| unnested(op).filter(|op| matches!(op, table::Op::Write { .. })),
        steps: |_, op| {
            if matches!(op, table::Op::Write { .. }) {
                2
            } else {
                1
            }
        },
        ..Campaign::any()
    }
}

/// Keeps a writer to its two steps. A round is many steps to other writers.
fn unnested(mut op: table::Op) -> Option<table::Op> {
    if let table::Op::Write { meanwhile, .. } = &mut op {
        meanwhile.clear();
    }
    (!matches!(op, table::Op::Round(_))).then_some(op)
}

#[test]
fn table_with_rival_writers() {
    Campaign {
        racing: |_, op| unnested(op).filter(|op| !matches!(op, table::Op::Collapse)),
        ..tables()
    }
    .run();
}

/// With no commit between its seal and its publication, a collapse is one step.
#[test]
fn table_with_rival_collapses() {
    Campaign {
        racing: |_, mut op| {
            if let table::Op::Write { ending, .. } = &mut op {
                *ending = Pick(3);
            }
            unnested(op).or(Some(table::Op::Collapse))
        },
        ..tables()
    }
    .run();
}

#[test]
fn table_with_commits_during_collapses() {
    use table::Op::*;
    Campaign {
        setup: |_| table::Setup::default(),
        racing: |thread, op| match op {
            // The last counts a row and key twice while it has both a sealed and a later copy.
            Collapse | Discard | Round(_) | PendingCopies => (thread == 0).then_some(Collapse),
            _ => unnested(op),
        },
        steps: |_, op| {
            if matches!(op, Write { .. } | Collapse) {
                2
            } else {
                1
            }
        },
        ..tables()
    }
    .run_against::<Sealing>();
}

#[test]
fn table_read_during_rounds() {
    Campaign {
        before: |_| None,
        racing: |thread, op| match (thread, op) {
            (0, table::Op::Write { changes, .. }) => Some(table::Op::Round(vec![changes; 2])),
            (0, op) => matches!(op, table::Op::Round(_)).then_some(op),
            _ => Some(table::Op::Snapshot),
        },
        ..tables()
    }
    .run();
}

#[test]
fn dependency_map() {
    Campaign::<dependency::Real> {
        // `is_empty` and `clear` have no group, and visit the roots one by one.
        racing: |_, op| op.group().map(|_| op),
        steps: |groups, op| {
            let members = op
                .group()
                .map(|group| BTreeSet::from_iter(&groups[group.index()].0));
            members.map_or(0, |members| members.len()).max(1)
        },
        ..Campaign::any()
    }
    .run();
}

#[test]
fn buffer_pool() {
    Campaign::<pool::Real>::any().run();
}

/// The layer and the call, unless the call is on a clone of a proxy, which takes several loads.
fn call_of(op: &variables::Op) -> Option<(usize, variables::Call)> {
    use variables::Op::*;
    match *op {
        On(layer, call) | OnToo(layer, call) => Some((layer.index(), call)),
        Put(layer, key, new) => Some((layer.index(), variables::Call::Put(key, new))),
        OnClone(layer, call) => (layer.index() == 0).then_some((0, call)),
    }
}

/// A proxy's writes by name and its removals consult the backing at an earlier load. So they race
/// with anything on the proxy itself, as long as the backing stands still.
#[test]
fn variables_written_in_the_top_layer() {
    Campaign::<variables::Real> {
        racing: |_, op| call_of(&op).map(|(_, call)| variables::Op::On(Pick(2), call)),
        ..Campaign::any()
    }
    .run();
}

#[test]
fn variables_written_in_every_layer() {
    use variables::{Call::*, Key::Named};
    Campaign::<variables::Real> {
        racing: |_, op| match call_of(&op)? {
            (1.., Put(Named(_), _) | Replace(_) | Remove(_)) => None,
            _ => Some(op),
        },
        ..Campaign::any()
    }
    .run();
}

#[test]
fn stash() {
    Campaign::<stash::Real>::any().run();
}

#[test]
fn flow_path() {
    Campaign::<flow::Real>::any().run();
}

#[test]
fn tensor_list() {
    Campaign::<list::Real>::any().run();
}
