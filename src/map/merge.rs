//! Builds the next version of a trie from a list of edits.
//!
//! One recursion serves a single insert, a removal and a batch of any size: the edits are sorted
//! by hash, so each child of a branch gets a contiguous run of them. A branch with edits below it
//! is copied once, and everything else is shared. The shape of the result depends on its keys
//! alone, so a trie that has shrunk is as small as one that never grew.

use super::key::Key;
use super::node::{BITS, Branch, Entry, FANOUT, Node, View, digit};

pub(super) enum Edit<K, V> {
    Put(Entry<K, V>),
    /// Removes whichever entry has this one's key.
    Remove(Entry<K, V>),
}

impl<K, V> Edit<K, V> {
    fn entry(&self) -> &Entry<K, V> {
        let (Self::Put(entry) | Self::Remove(entry)) = self;
        entry
    }

    fn hash(&self) -> u64 {
        self.entry().hash()
    }
}

/// Edits that are ready to apply to any version. Of two for one key, the later wins.
pub(crate) struct Edits<K, V>(pub(super) Vec<Edit<K, V>>);

impl<K, V> Edits<K, V> {
    /// Removes the keys of `removed`, then stores `stored`.
    pub(crate) fn new(
        removed: impl IntoIterator<Item = Entry<K, V>>,
        stored: impl IntoIterator<Item = Entry<K, V>>,
    ) -> Self {
        let removals = removed.into_iter().map(Edit::Remove);
        let mut edits: Vec<_> = removals.chain(stored.into_iter().map(Edit::Put)).collect();
        edits.sort_by_key(Edit::hash);
        Self(edits)
    }

    /// The entries that the edits name.
    pub(crate) fn entries(&self) -> impl Iterator<Item = &Entry<K, V>> {
        self.0.iter().map(Edit::entry)
    }
}

/// Returns `node` with `edits` applied, and keeps `len` in step.
pub(super) fn merge<K: Key, V>(
    node: Option<&Node<K, V>>,
    mut edits: &[Edit<K, V>],
    len: &mut usize,
) -> Option<Node<K, V>> {
    let (Some(first), Some(last)) = (edits.first(), edits.last()) else {
        return node.cloned();
    };
    let prefix = first.hash();
    let (hash, branch, entries) = match node.map(Node::view) {
        Some(View::Branch(branch)) => (branch.prefix, Some(branch), &[][..]),
        Some(View::Entries(entries)) => (entries[0].hash(), None, entries),
        None => (prefix, None, &[][..]),
    };

    // The result branches at the highest digit in which any two of the hashes differ.
    let differing = (prefix ^ last.hash()) | (prefix ^ hash);
    let parting = differing.checked_ilog2().map(|bit| bit / BITS * BITS);
    let Some(shift) = parting.max(branch.map(|branch| branch.shift)) else {
        return merge_colliding(entries, edits, len);
    };
    let old_child = |index: usize| match branch {
        Some(branch) if branch.shift == shift => branch.children[index].as_ref(),
        _ => node.filter(|_| digit(hash, shift) == index),
    };

    let mut children = [const { None }; FANOUT];
    let mut edited = 0_u32;
    while let Some(edit) = edits.first() {
        let index = digit(edit.hash(), shift);
        let run;
        (run, edits) = edits.split_at(edits.partition_point(|e| digit(e.hash(), shift) == index));
        children[index] = merge(old_child(index), run, len);
        edited |= 1 << index;
    }
    let mut occupied = 0;
    for (index, child) in children.iter_mut().enumerate() {
        if edited & (1 << index) == 0 {
            *child = old_child(index).cloned();
        }
        occupied += usize::from(child.is_some());
    }
    if occupied < 2 {
        return children.into_iter().flatten().next();
    }
    Some(Node::branch(Branch {
        prefix,
        shift,
        children,
    }))
}

/// Merges edits into entries where all have one hash.
fn merge_colliding<K: Key, V>(
    old: &[Entry<K, V>],
    edits: &[Edit<K, V>],
    len: &mut usize,
) -> Option<Node<K, V>> {
    let same_key = |a: &Entry<K, V>, b: &Entry<K, V>| a.is(b) || a.key().matches(b.key());
    *len -= old.len();

    // Nearly always one key is involved, which needs no list.
    if let [edit] = edits
        && old.iter().all(|entry| same_key(entry, edit.entry()))
    {
        let Edit::Put(entry) = edit else { return None };
        *len += 1;
        return Some(Node::leaf(entry.clone()));
    }

    let mut entries = old.to_vec();
    for edit in edits {
        entries.retain(|entry| !same_key(entry, edit.entry()));
        if let Edit::Put(entry) = edit {
            entries.push(entry.clone());
        }
    }
    *len += entries.len();
    match entries.len() {
        0 | 1 => entries.pop().map(Node::leaf),
        _ => Some(Node::bucket(entries[0].hash(), entries.into())),
    }
}
