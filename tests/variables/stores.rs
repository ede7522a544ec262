//! The stash and the flow path.

use std::time::Duration;

use tensorhold::{FlowPath, FrameState, Stash, Tensor};

use crate::common::scalar;
use crate::fixtures::{is_last_handle, square};

#[test]
fn a_stash_key_matches_on_both_node_and_name() {
    let stash = Stash::new();
    let stored = [(1, "alpha"), (2, "alpha"), (3, "cappa")];
    for (node, name) in stored {
        stash.store(node, name, square(5, node as f32));
    }
    for (node, name) in stored {
        assert!(stash.contains(node, name));
        assert_eq!(stash.get(node, name), Some(square(5, node as f32)));
    }
    for (node, name) in [(3, "alpha"), (2, "beta"), (1, "cappa")] {
        assert!(!stash.contains(node, name));
    }
}

#[test]
fn reads_change_neither_a_stash_nor_a_flow_path() {
    let (stash, flow) = (Stash::new(), FlowPath::new());
    assert_eq!(stash.get(1, "mean"), None);
    assert!(!stash.contains(1, "mean") && stash.is_empty());

    let (node, frame) = (flow.node(-1), flow.frame(1));
    assert_eq!((node.active, node.executed, node.branch), (true, false, 0));
    assert_eq!([node.inner_time, node.outer_time], [Duration::ZERO; 2]);
    assert!(!frame.active && !frame.rewind_planned);
    assert_eq!((frame.cycles, frame.rewind_position), (0, None));
    assert_eq!(format!("{flow:?}"), "FlowPath { ids: 0 }");
}

#[test]
fn a_stash_lets_go_of_what_is_replaced_removed_or_cleared() {
    let (stash, twice, last) = (Stash::new(), scalar(1), scalar(2));
    stash.store(1, "a", twice.clone());
    stash.store(1, "b", twice.clone());
    stash.store(1, "a", last.clone());
    assert_eq!(
        stash.remove(1, "b").as_ref().map(Tensor::id),
        Some(twice.id())
    );
    assert!(is_last_handle(twice));
    stash.clear();
    assert!(is_last_handle(last));
}

#[test]
fn forgetting_a_frame_leaves_the_node_with_its_number() {
    let flow = FlowPath::new();
    flow.update_node(7, |node| node.active = false);
    assert_eq!(flow.update_frame(7, |frame| frame.cycles += 1).cycles, 1);
    flow.forget_frame(7);
    assert_eq!(flow.frame(7), FrameState::default());
    assert!(!flow.node(7).active);
}

#[test]
fn changing_a_node_may_change_the_frame_with_its_number() {
    let flow = FlowPath::new();
    flow.update_node(7, |node| {
        node.executed = true;
        let frame = flow.update_frame(7, |frame| frame.cycles += 1);
        assert_eq!(frame.cycles, 1, "the closure ran again");
    });
    assert_eq!((flow.node(7).executed, flow.frame(7).cycles), (true, 1));
}
