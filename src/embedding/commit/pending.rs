//! The commits that no step has taken yet. They form a lock-free stack: an immutable linked list
//! under one atomic pointer.
//!
//! A commit adds a node with a compare-and-swap. A step, or a discard, takes the whole list with a
//! swap, so each commit goes to exactly one of them. A step that fails returns what it took as one
//! node, marked as older than the commits that have come meanwhile.
//!
//! Discarding gradients replaces the whole list with one node that has its edits, by a
//! compare-and-swap. The edits are therefore never out of the list, and a step that races with it
//! finds them in the old list or in the new one. The new node is not marked as older: a step can
//! return commits ahead of it only if that step took the list earlier, and in that case everything
//! in the node was committed after them.

use std::convert::Infallible;
use std::sync::Arc;

use super::changes::Commit;
use crate::sync::{ArcCell, SchedulingPoint};

struct Node {
    /// The node's commits. Those with the same key are in the order that they were made.
    commits: Arc<[Arc<Commit>]>,
    /// Whether a failed step gave these commits back, which makes them older than all others.
    returned: bool,
    earlier: Option<Arc<Node>>,
}

/// Drops the earlier nodes in a loop, because recursing over a long list would overflow the stack.
impl Drop for Node {
    fn drop(&mut self) {
        while let Some(mut earlier) = self.earlier.take().and_then(Arc::into_inner) {
            self.earlier = earlier.earlier.take();
        }
    }
}

pub(crate) struct Pending {
    head: ArcCell<Option<Arc<Node>>>,
    point: SchedulingPoint,
}

impl Pending {
    pub(crate) fn new() -> Self {
        let (head, point) = (ArcCell::new(None), SchedulingPoint::new());
        Self { head, point }
    }

    pub(super) fn push(&self, commit: Commit) {
        self.link(&Arc::from([Arc::new(commit)]), false);
    }

    /// Puts back the commits that [`take`](Self::take) returned, after their step has failed.
    pub(crate) fn give_back(&self, commits: Vec<Arc<Commit>>) {
        self.link(&commits.into(), true);
    }

    /// Adds a node with `commits` to the front of the list.
    fn link(&self, commits: &Arc<[Arc<Commit>]>, returned: bool) {
        let Ok(()) = self.head.try_update(&self.point, |head| {
            let node = Node {
                commits: commits.clone(),
                returned,
                earlier: head.clone(),
            };
            Ok::<_, Infallible>((Some(Arc::new(node)), ()))
        });
    }

    /// Takes all commits, sorted by key and then in the order that they were made.
    pub(crate) fn take(&self) -> Vec<Arc<Commit>> {
        self.point.reach();
        let head = self.head.swap(None);
        let mut commits = oldest_first(head.as_deref());
        commits.sort_by_key(|commit| commit.key);
        commits
    }

    pub(crate) fn discard(&self) {
        self.point.reach();
        self.head.swap(None);
    }

    /// Drops all gradients and refusals, and keeps the edits in their order.
    pub(crate) fn discard_gradients(&self) {
        // The error only says that there was nothing to drop.
        let _ = self.head.try_update(&self.point, |head| {
            let commits = oldest_first(head.as_deref());
            if commits.iter().all(|commit| commit.has_only_edits()) {
                return Err(());
            }
            let edits = commits.iter().filter_map(|commit| commit.edits());
            let node = Node {
                commits: edits.map(Arc::new).collect(),
                returned: false,
                earlier: None,
            };
            Ok(((!node.commits.is_empty()).then(|| Arc::new(node)), ()))
        });
    }
}

/// The commits of the list that starts at `head`. Those of one key are in the order that they were
/// made.
fn oldest_first(head: Option<&Node>) -> Vec<Arc<Commit>> {
    let mut nodes = Vec::from_iter(std::iter::successors(head, |node| node.earlier.as_deref()));
    nodes.reverse();
    nodes.sort_by_key(|node| !node.returned);
    Vec::from_iter(nodes.iter().flat_map(|node| node.commits.iter().cloned()))
}
