//! What a pinned thread may do with a node to which it holds no reference.

use std::ptr;

use super::{BITS, BRANCH, Branch, LEAF, Leaf, Node, digit};
use crate::map::counted::Counted;

/// A node's value was dropped before a pinned reader could take a reference to it.
pub(in crate::map) struct Dropped;

/// A node that a pin keeps allocated, and that may have been dropped already.
pub(in crate::map) struct Pinned<'pin, K, V>(&'pin Node<K, V>);

impl<'pin, K, V> Pinned<'pin, K, V> {
    /// Restricts `node` to the uses that need no reference.
    #[inline]
    pub(in crate::map) fn new(node: &'pin Node<K, V>) -> Self {
        Self(node)
    }

    /// The leaf or bucket that has `hash`.
    #[inline]
    pub(in crate::map) fn descend(self, hash: u64) -> Option<Self> {
        self.0.descend(hash).map(Self)
    }

    #[inline]
    pub(in crate::map) fn is(self, other: &Node<K, V>) -> bool {
        self.0.is(other)
    }

    /// Whether this is the leaf or bucket that has `hash`.
    #[inline]
    pub(in crate::map) fn is_terminal_for(self, hash: u64) -> bool {
        self.0.split().1 != BRANCH && self.descend(hash).is_some()
    }

    /// Points at the key and the value, if this is a leaf. Both may have been dropped.
    #[inline]
    pub(in crate::map) fn leaf(self) -> Option<(*const K, *const V)> {
        let (block, LEAF) = self.0.split() else {
            return None;
        };
        // SAFETY: the pin keeps the block allocated, and nothing is read.
        unsafe {
            let leaf = Counted::<Leaf<K, V>>::peek(block);
            Some((&raw const (*leaf).key, &raw const (*leaf).value))
        }
    }

    /// This node, if it is a branch and `hash` belongs below it.
    #[inline]
    pub(in crate::map) fn branch_over(self, hash: u64) -> Option<PinnedBranch<'pin, K, V>> {
        let (block, BRANCH) = self.0.split() else {
            return None;
        };
        // SAFETY: the pin keeps the block allocated, and a branch holds only numbers and pointers
        // to blocks, which the pin keeps allocated too.
        let branch = unsafe { &*Counted::<Branch<K, V>>::peek(block) };
        ((hash ^ branch.prefix) >> branch.shift >> BITS == 0).then_some(PinnedBranch(branch))
    }

    #[inline]
    pub(in crate::map) fn acquire(self) -> Result<Node<K, V>, Dropped> {
        // SAFETY: the pin keeps the block allocated, and the alias gets the reference just taken.
        unsafe {
            let alive = self.0.split().0.as_ref().ref_count.try_retain();
            if alive {
                Ok(self.0.alias())
            } else {
                Err(Dropped)
            }
        }
    }
}

/// A [`Pinned`] node that is known to be a branch.
pub(in crate::map) struct PinnedBranch<'pin, K, V>(&'pin Branch<K, V>);

impl<'pin, K, V> PinnedBranch<'pin, K, V> {
    #[inline]
    pub(in crate::map) fn child(self, hash: u64) -> Option<Pinned<'pin, K, V>> {
        self.0.children[digit(hash, self.0.shift)]
            .as_ref()
            .map(Pinned)
    }

    /// The one child that does not lead towards `hash`, unless there are several.
    #[inline]
    pub(in crate::map) fn only_sibling(self, hash: u64) -> Option<Pinned<'pin, K, V>> {
        let (before, after) = self.0.children.split_at(digit(hash, self.0.shift));
        let mut siblings = before.iter().chain(&after[1..]).flatten();
        siblings
            .next()
            .filter(|_| siblings.next().is_none())
            .map(Pinned)
    }

    /// A copy that has `child` towards `hash`, and no reference to its other children.
    ///
    /// # Safety
    ///
    /// Before the copy is dropped, it gets those references from [`Node::into_child`] on this
    /// branch, or is itself retired by that method. Until then, nothing follows its children unless
    /// they are alive.
    #[inline]
    pub(in crate::map) unsafe fn borrow(self, hash: u64, child: Option<Node<K, V>>) -> Node<K, V> {
        // SAFETY: the bytes of a branch stay valid after its drop, and the caller provides the
        // references. The copy is not yet shared, so it may be written to.
        unsafe {
            let copy = Counted::with(|| ptr::read(self.0));
            let children =
                &raw mut (*Counted::<Branch<K, V>>::peek(copy.as_raw()).cast_mut()).children;
            (&raw mut (*children)[digit(hash, self.0.shift)]).write(child);
            Node::tag(copy, BRANCH)
        }
    }
}

impl<K, V> Copy for Pinned<'_, K, V> {}
impl<K, V> Copy for PinnedBranch<'_, K, V> {}

impl<K, V> Clone for Pinned<'_, K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Clone for PinnedBranch<'_, K, V> {
    fn clone(&self) -> Self {
        *self
    }
}
