//! A read that takes a reference to a block inside a value (its *part*), and none to the leaf.
//!
//! An ordinary get takes a reference to the leaf, clones what it wants, and releases the reference.
//! Where what it wants is itself a block, as a tensor is, the pin that protects the leaf's bytes
//! protects that block too: the leaf had a reference to it when the root was loaded. So one
//! reference is enough, and readers of one name contend for one cache line instead of two.

#![allow(unsafe_code)]

use super::counted::Counted;
use super::key::{Name, Query};
use super::node::pinned::{Dropped, Pinned};
use super::node::{Entry, Node};
use super::root::Map;

/// A value that may own a block.
///
/// # Safety
///
/// `part` returns only a handle that lies in the value's own bytes and lasts as long as the value.
pub(crate) unsafe trait HasPart {
    type Part;

    /// # Safety
    ///
    /// `value` points at the bytes of a value that may have been dropped, and that last for `'a`.
    /// So an implementation reads no memory that the value owns.
    unsafe fn part<'a>(value: *const Self) -> Option<&'a Counted<Self::Part>>;
}

/// What [`Map::get_part`] acquired a reference to.
pub(crate) enum Acquired<P, E> {
    Part(Counted<P>),
    /// The value has no part, or its name is long or shares its hash.
    Whole(E),
}

impl<V: HasPart> Map<Name, V> {
    /// The part of the value at `name` if it can be had directly, and otherwise the entry.
    #[inline]
    pub(crate) fn get_part(&self, name: &str) -> Option<Acquired<V::Part, Entry<Name, V>>> {
        let hash = Query::<Name>::key_hash(name);
        let taken = self.read(|version| {
            let terminal = version.root.and_then(|root| root.descend(hash));
            terminal.map(|terminal| take(terminal, name)).transpose()
        });
        match taken? {
            Acquired::Part(part) => Some(Acquired::Part(part)),
            Acquired::Whole(terminal) => terminal.into_entry(hash, name).map(Acquired::Whole),
        }
    }
}

#[inline]
fn take<V: HasPart>(
    terminal: Pinned<'_, Name, V>,
    name: &str,
) -> Result<Acquired<V::Part, Node<Name, V>>, Dropped> {
    // SAFETY: the pin keeps the leaf's bytes, and the block that it owned, allocated. A short name
    // is nothing but those bytes, and a long one is not looked at.
    unsafe {
        if let Some((key, value)) = terminal.leaf()
            && let Name::Short(ref key) = *key
            && **key == *name
            && let Some(block) = V::part(value).map(Counted::as_raw)
        {
            let alive = block.as_ref().ref_count.try_retain();
            return alive
                .then(|| Acquired::Part(Counted::from_raw(block)))
                .ok_or(Dropped);
        }
    }
    terminal.acquire().map(Acquired::Whole)
}
