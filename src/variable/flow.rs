//! Which branches and loops a run of a graph has taken.

use std::fmt;
use std::time::Duration;

use crate::map::Map;

/// What a [`FlowPath`] knows of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeState {
    /// Whether the node is on a branch that runs. It starts true.
    pub active: bool,
    /// Whether the node has run.
    pub executed: bool,
    /// The output that a switching node chose.
    pub branch: u32,
    /// The time spent in the node's own operation.
    pub inner_time: Duration,
    /// The time spent on the node, with its preparation.
    pub outer_time: Duration,
}

impl Default for NodeState {
    fn default() -> Self {
        Self {
            active: true,
            executed: false,
            branch: 0,
            inner_time: Duration::ZERO,
            outer_time: Duration::ZERO,
        }
    }
}

/// What a [`FlowPath`] knows of one loop's frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FrameState {
    /// Whether the loop is running.
    pub active: bool,
    /// How many times it has gone round.
    pub cycles: u64,
    /// Whether it is to go round again.
    pub rewind_planned: bool,
    /// Where it then starts.
    pub rewind_position: Option<usize>,
}

/// The control flow of one run of a graph: a state for each node and for each loop's frame.
///
/// Nodes and frames are numbered separately, and an unseen one has the default state. Every method
/// is lock-free and linearizable. A clone is O(1) and independent.
///
/// ```
/// let flow = tensorhold::FlowPath::new();
/// flow.update_node(7, |node| node.executed = true);
/// for position in [3, 9] {
///     flow.update_frame(7, |frame| {
///         frame.cycles += 1;
///         frame.rewind_position.get_or_insert(position); // Set once.
///     });
/// }
/// assert!(flow.node(7).executed);
/// assert_eq!((flow.frame(7).cycles, flow.frame(7).rewind_position), (2, Some(3)));
/// ```
#[derive(Clone, Default)]
pub struct FlowPath(Map<u64, States>);

/// The node and the frame with one number. Default states are not stored.
#[derive(Clone, Copy, Default, PartialEq)]
struct States {
    node: NodeState,
    frame: FrameState,
}

impl FlowPath {
    /// A path on which nothing has happened.
    pub fn new() -> Self {
        Self::default()
    }

    /// The state of a node.
    pub fn node(&self, id: i64) -> NodeState {
        self.states(id).node
    }

    /// The state of a frame.
    pub fn frame(&self, id: i64) -> FrameState {
        self.states(id).frame
    }

    /// Changes a node's state atomically, and returns the new state. `change` runs again if
    /// another write changed this node first, so it must not make such a write itself.
    pub fn update_node(&self, id: i64, change: impl FnMut(&mut NodeState)) -> NodeState {
        self.update(id, |states| &mut states.node, change)
    }

    /// Changes a frame's state atomically, and returns the new state. `change` runs again if
    /// another write changed this frame first, so it must not make such a write itself.
    pub fn update_frame(&self, id: i64, change: impl FnMut(&mut FrameState)) -> FrameState {
        self.update(id, |states| &mut states.frame, change)
    }

    /// Returns a frame to the default state.
    pub fn forget_frame(&self, id: i64) {
        self.update_frame(id, |frame| *frame = FrameState::default());
    }

    fn states(&self, id: i64) -> States {
        let entry = self.0.get(&id.cast_unsigned());
        entry.map(|entry| *entry.value()).unwrap_or_default()
    }

    /// Changes one `part` of the states at `id`, whatever happens to the other.
    fn update<S: Copy + PartialEq>(
        &self,
        id: i64,
        part: fn(&mut States) -> &mut S,
        mut change: impl FnMut(&mut S),
    ) -> S {
        let key = id.cast_unsigned();
        loop {
            // `change` runs outside the swap's loop, so that writes to other states, even those
            // that it makes, do not make it run again.
            let old = *part(&mut self.states(id));
            let mut new = old;
            change(&mut new);
            let stored = self.0.update(|all, ()| {
                let mut states = all.get(&key).copied().unwrap_or_default();
                let unchanged = std::mem::replace(part(&mut states), new) == old;
                if unchanged && states == States::default() {
                    all.remove(&key);
                } else if unchanged {
                    all.insert(key, states);
                }
                unchanged
            });
            if stored {
                return new;
            }
        }
    }
}

impl fmt::Debug for FlowPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FlowPath")
            .field("ids", &self.0.len())
            .finish()
    }
}
