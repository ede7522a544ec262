//! The three kinds of node, behind one tagged pointer.
//!
//! A *leaf* holds one entry, a *bucket* holds the leaves that share a whole hash, and a *branch*
//! tells hashes apart by one digit. Leaves and buckets are the *terminal* nodes. A node is never
//! changed once made, not even by its only owner, because pinned readers walk it without holding a
//! reference.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop};
use std::ptr::NonNull;
use std::slice;

pub(super) mod pinned;

use super::counted::{Counted, Header};
use super::key::{Key, MODEL_OR_FUZZING, Query};

/// The bits in one digit of a hash.
pub(super) const BITS: u32 = if MODEL_OR_FUZZING { 1 } else { 4 };
pub(super) const FANOUT: usize = 1 << BITS;

#[inline]
pub(super) fn digit(hash: u64, shift: u32) -> usize {
    (hash >> shift) as usize % FANOUT
}

/// Returns `actual`. When `guess` is right, the processor goes on without waiting for the load of
/// `actual`, which halves the chain of loads in a walk through levels that are not skipped.
#[inline]
fn guessed(guess: u32, actual: u32) -> u32 {
    #[cold]
    fn corrected(actual: u32) -> u32 {
        std::hint::black_box(actual) // Or the optimiser would see that the guess is idle.
    }
    if guess == actual {
        guess
    } else {
        corrected(actual)
    }
}

struct Leaf<K, V> {
    hash: u64,
    key: K,
    value: V,
}

struct Bucket<K, V> {
    hash: u64,
    /// At least two, oldest first.
    entries: Box<[Entry<K, V>]>,
}

/// Has at least two children. Levels that would have one are skipped.
#[repr(C)]
pub(super) struct Branch<K, V> {
    /// Every hash below agrees with this one above the digit at `shift`.
    pub(super) prefix: u64,
    pub(super) shift: u32,
    pub(super) children: [Option<Node<K, V>>; FANOUT],
}

/// A key and its value, shared by every version of a trie that contains them.
#[repr(transparent)]
pub(crate) struct Entry<K, V>(Counted<Leaf<K, V>>);

impl<K, V> Entry<K, V> {
    #[inline]
    pub(crate) fn new(key: K, value: V) -> Self
    where
        K: Key,
    {
        let hash = key.key_hash();
        Self(Counted::new(Leaf { hash, key, value }))
    }

    #[inline]
    pub(crate) fn key(&self) -> &K {
        &self.0.key
    }

    #[inline]
    pub(crate) fn value(&self) -> &V {
        &self.0.value
    }

    /// Whether both came from one call of [`Entry::new`].
    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        self.0.as_raw() == other.0.as_raw()
    }

    #[inline]
    pub(super) fn hash(&self) -> u64 {
        self.0.hash
    }

    /// # Safety
    ///
    /// `raw` is the block of an entry of this type, kept allocated by a reference or a pin.
    #[inline]
    pub(super) unsafe fn hash_at(raw: NonNull<Header>) -> u64 {
        // SAFETY: a number stays valid after its entry has been dropped.
        unsafe { (*Counted::<Leaf<K, V>>::peek(raw)).hash }
    }

    #[inline]
    pub(super) fn as_raw(&self) -> NonNull<Header> {
        self.0.as_raw()
    }

    /// # Safety
    ///
    /// `raw` is the block of an entry of this type, and the caller hands over one reference to it.
    #[inline]
    pub(super) unsafe fn from_raw(raw: NonNull<Header>) -> Self {
        // SAFETY: the contract is the same.
        Self(unsafe { Counted::from_raw(raw) })
    }
}

/// An entry finds its own key, without hashing it again.
impl<K: Key, V> Query<K> for Entry<K, V> {
    #[inline]
    fn key_hash(&self) -> u64 {
        self.hash()
    }

    #[inline]
    fn matches(&self, key: &K) -> bool {
        self.key().matches(key)
    }
}

impl<K, V> Clone for Entry<K, V> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// A leaf's tag is zero, so a leaf `Node` and an `Entry` have the same bits.
const LEAF: usize = 0;
const BUCKET: usize = 1;
const BRANCH: usize = 2;
const TAG: usize = 3;
const _: () = assert!(align_of::<Header>() > TAG);

/// One reference to a node of any kind.
#[repr(transparent)]
pub(super) struct Node<K, V> {
    tagged: NonNull<Header>,
    owns: PhantomData<Entry<K, V>>,
}

// SAFETY: a node is a `Counted` of keys, values and other nodes, and has the same bounds.
unsafe impl<K: Send + Sync, V: Send + Sync> Send for Node<K, V> {}
// SAFETY: a shared node lends its keys and values (`Sync`), and a clone may drop them (`Send`).
unsafe impl<K: Send + Sync, V: Send + Sync> Sync for Node<K, V> {}

/// What a node holds.
pub(super) enum View<'a, K, V> {
    Branch(&'a Branch<K, V>),
    /// The entries that have one hash: a leaf's one, or a bucket's several.
    Entries(&'a [Entry<K, V>]),
}

impl<K, V> Node<K, V> {
    #[inline]
    pub(super) fn leaf(entry: Entry<K, V>) -> Self {
        Self::tag(entry.0, LEAF)
    }

    pub(super) fn bucket(hash: u64, entries: Box<[Entry<K, V>]>) -> Self {
        Self::tag(Counted::new(Bucket { hash, entries }), BUCKET)
    }

    #[inline]
    pub(super) fn branch(branch: Branch<K, V>) -> Self {
        Self::tag(Counted::new(branch), BRANCH)
    }

    #[inline]
    fn tag<T>(node: Counted<T>, tag: usize) -> Self {
        Self {
            tagged: node.into_raw().map_addr(|address| address | tag),
            owns: PhantomData,
        }
    }

    #[inline]
    fn split(&self) -> (NonNull<Header>, usize) {
        let tag = self.tagged.addr().get() & TAG;
        let block = self.tagged.as_ptr().map_addr(|address| address & !TAG);
        // SAFETY: clearing the tag gives back the address of a block, which is not null.
        (unsafe { NonNull::new_unchecked(block) }, tag)
    }

    /// The branch over two nodes whose hashes part above both.
    #[inline]
    pub(super) fn pair(a: Self, b: Self) -> Self {
        let (prefix, other) = (a.some_hash(), b.some_hash());
        let shift = (prefix ^ other).ilog2() / BITS * BITS;
        let mut children = [const { None }; FANOUT];
        children[digit(prefix, shift)] = Some(a);
        children[digit(other, shift)] = Some(b);
        Self::branch(Branch {
            prefix,
            shift,
            children,
        })
    }

    /// A hash that agrees with all those at or below this node, as far as they agree.
    #[inline]
    fn some_hash(&self) -> u64 {
        match self.view() {
            View::Branch(branch) => branch.prefix,
            View::Entries(entries) => entries[0].hash(),
        }
    }

    /// Releases this branch and returns its child towards `hash`. One reference to each other child
    /// is left over, for a copy that has [borrowed](pinned::PinnedBranch::borrow) them.
    #[inline]
    pub(super) fn into_child(self, hash: u64) -> Option<Self> {
        let (block, BRANCH) = ManuallyDrop::new(self).split() else {
            unreachable!("a path has only branches");
        };
        // SAFETY: the block is a branch, and takes over the reference that `self` had.
        let branch = unsafe { Counted::<Branch<K, V>>::from_raw(block) };
        let child = &branch.children[digit(hash, branch.shift)];
        // SAFETY: the child gets the branch's reference to it if the branch is forgotten, and
        // otherwise one of those that the clone takes.
        let child = ManuallyDrop::new(child.as_ref().map(|child| unsafe { child.alias() }));
        if let Err(shared) = branch.try_forget() {
            mem::forget(shared.children.clone());
        }
        ManuallyDrop::into_inner(child)
    }

    /// A second handle on this node.
    ///
    /// # Safety
    ///
    /// The caller provides a reference for it before it is used or dropped.
    #[inline]
    unsafe fn alias(&self) -> Self {
        Self {
            tagged: self.tagged,
            owns: PhantomData,
        }
    }

    #[inline]
    pub(super) fn is(&self, other: &Self) -> bool {
        self.tagged == other.tagged
    }

    #[inline]
    pub(super) fn view(&self) -> View<'_, K, V> {
        let (block, tag) = self.split();
        // SAFETY: the tag names the block's type, and our reference keeps its value alive while
        // `self` is borrowed. An untagged `Node` and an `Entry` are both transparent wrappers of
        // the same pointer.
        unsafe {
            match tag {
                BRANCH => View::Branch(&*Counted::peek(block)),
                LEAF => View::Entries(slice::from_ref(&*(&raw const *self).cast())),
                _ => View::Entries(&(*Counted::<Bucket<K, V>>::peek(block)).entries),
            }
        }
    }

    /// Follows `hash` down to the leaf or bucket that has it. The walk reads only what stays valid
    /// after a drop, so it serves pinned readers too.
    #[inline]
    fn descend(&self, hash: u64) -> Option<&Self> {
        let (mut node, mut next_shift) = (self, u64::BITS - BITS);
        loop {
            let (block, tag) = node.split();
            // SAFETY: the tag names the block's type, and whatever keeps `self` allocated, a
            // reference or a pin, keeps its descendants allocated too. A branch holds only numbers
            // and pointers to blocks, and of the other kinds we read one number.
            let found = unsafe {
                match tag {
                    BRANCH => {
                        let branch = &*Counted::<Branch<K, V>>::peek(block);
                        let shift = guessed(next_shift, branch.shift);
                        node = branch.children[digit(hash, shift)].as_ref()?;
                        next_shift = shift.wrapping_sub(BITS);
                        continue;
                    }
                    LEAF => (*Counted::<Leaf<K, V>>::peek(block)).hash,
                    _ => (*Counted::<Bucket<K, V>>::peek(block)).hash,
                }
            };
            return (found == hash).then_some(node);
        }
    }

    /// The entry at or below this node that `query` finds. `hash` is the query's.
    #[inline]
    pub(super) fn find<Q: Query<K> + ?Sized>(&self, hash: u64, query: &Q) -> Option<&Entry<K, V>> {
        match self.descend(hash)?.view() {
            View::Entries(entries) => entries.iter().find(|entry| query.matches(entry.key())),
            View::Branch(_) => unreachable!("a descent ends below the branches"),
        }
    }

    /// Like [`Node::find`], but a leaf becomes the entry without a second reference.
    #[inline]
    pub(super) fn into_entry<Q>(self, hash: u64, query: &Q) -> Option<Entry<K, V>>
    where
        Q: Query<K> + ?Sized,
    {
        let (block, LEAF) = self.split() else {
            return self.find(hash, query).cloned();
        };
        let _ = ManuallyDrop::new(self);
        // SAFETY: the block is a leaf, and the reference that `self` had passes to the entry.
        let entry = Entry(unsafe { Counted::from_raw(block) });
        query.matches(entry.key()).then_some(entry)
    }
}

impl<K, V> Clone for Node<K, V> {
    #[inline]
    fn clone(&self) -> Self {
        // SAFETY: our reference keeps the block allocated, and the alias gets the new one.
        unsafe {
            self.split().0.as_ref().ref_count.retain();
            self.alias()
        }
    }
}

impl<K, V> Drop for Node<K, V> {
    #[inline]
    fn drop(&mut self) {
        let (block, tag) = self.split();
        // SAFETY: our reference keeps the block allocated until we release it. If it was the last
        // we destroy the block, as the type that its tag names.
        unsafe {
            if block.as_ref().ref_count.release() {
                match tag {
                    BRANCH => Counted::<Branch<K, V>>::destroy(block),
                    LEAF => Counted::<Leaf<K, V>>::destroy(block),
                    _ => Counted::<Bucket<K, V>>::destroy(block),
                }
            }
        }
    }
}
