//! Builds the next version of a trie from a list of edits.
//!
//! One recursion serves a single insert, a removal and a batch of any size: the edits are sorted
//! by hash, so each child of a branch gets a contiguous run of them. A branch with edits below it
//! is copied once, and everything else is shared. The shape of the result depends on its keys
//! alone, so a trie that has shrunk is as small as one that never grew.

use super::key::Key;
use super::node::{BITS, Branch, Entry, FANOUT, Node, View, digit};

pub(super) struct Edit<K, V> {
    /// The entry's, at hand for sorting and splitting.
    hash: u64,
    entry: Entry<K, V>,
    /// Whether to remove whichever entry has this one's key, rather than to store this one.
    removes: bool,
}

impl<K, V> Edit<K, V> {
    #[inline]
    pub(super) fn put(entry: Entry<K, V>) -> Self {
        Self {
            hash: entry.hash(),
            entry,
            removes: false,
        }
    }

    #[inline]
    pub(super) fn remove(entry: Entry<K, V>) -> Self {
        Self {
            removes: true,
            ..Self::put(entry)
        }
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
        let removals = removed.into_iter().map(Edit::remove);
        let mut edits: Vec<_> = removals.chain(stored.into_iter().map(Edit::put)).collect();
        edits.sort_by_key(|edit| edit.hash);
        Self(edits)
    }

    /// The entries that the edits name.
    pub(crate) fn entries(&self) -> impl Iterator<Item = &Entry<K, V>> {
        self.0.iter().map(|edit| &edit.entry)
    }
}

/// Returns `node` with `edits` applied, and keeps `len` in step.
#[inline]
pub(super) fn merge<K: Key, V>(
    node: Option<&Node<K, V>>,
    edits: &[Edit<K, V>],
    len: &mut usize,
) -> Option<Node<K, V>> {
    // Most calls bring one edit to its own leaf, or to an empty place.
    if let [edit] = edits {
        let displaced = match node.map(Node::view) {
            None => Some(0),
            Some(View::Entries([old])) if old.hash() == edit.hash && same_key(old, &edit.entry) => {
                Some(1)
            }
            Some(_) => None,
        };
        if let Some(displaced) = displaced {
            *len = *len - displaced + usize::from(!edit.removes);
            return (!edit.removes).then(|| Node::leaf(edit.entry.clone()));
        }
    }
    merge_several(node, edits, len)
}

fn same_key<K: Key, V>(a: &Entry<K, V>, b: &Entry<K, V>) -> bool {
    a.is(b) || a.key().matches(b.key())
}

/// Merges where more than one key is involved.
fn merge_several<K: Key, V>(
    node: Option<&Node<K, V>>,
    mut edits: &[Edit<K, V>],
    len: &mut usize,
) -> Option<Node<K, V>> {
    let (Some(first), Some(last)) = (edits.first(), edits.last()) else {
        return node.cloned();
    };
    let prefix = first.hash;
    let (hash, branch, entries) = match node.map(Node::view) {
        Some(View::Branch(branch)) => (branch.prefix, Some(branch), &[][..]),
        Some(View::Entries(entries)) => (entries[0].hash(), None, entries),
        None => (prefix, None, &[][..]),
    };

    // The result branches at the highest digit in which any two of the hashes differ.
    let differing = (prefix ^ last.hash) | (prefix ^ hash);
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
        let index = digit(edit.hash, shift);
        let length = edits
            .iter()
            .take_while(|edit| digit(edit.hash, shift) == index)
            .count();
        let run;
        (run, edits) = edits.split_at(length);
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
    *len -= old.len();
    let mut entries = old.to_vec();
    for edit in edits {
        entries.retain(|entry| !same_key(entry, &edit.entry));
        if !edit.removes {
            entries.push(edit.entry.clone());
        }
    }
    *len += entries.len();
    match entries.len() {
        0 | 1 => entries.pop().map(Node::leaf),
        _ => Some(Node::bucket(entries[0].hash(), entries.into())),
    }
}
