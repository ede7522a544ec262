//! Keys, the borrowed forms that find them, and their hashes.

use std::hash::{Hash, Hasher};
use std::ops::Deref;

use arrayvec::ArrayString;
use foldhash::SharedSeed;
use foldhash::fast::FoldHasher;

/// Whether this is a loom or fuzzing build. Those use a fixed seed, hashes that often collide and
/// narrow nodes that soon split, so that a few keys reach every code path.
pub(crate) const MODEL_OR_FUZZING: bool = cfg!(any(tensorhold_model, fuzzing));

/// Something that finds a key of type `K`.
pub(crate) trait Query<K> {
    /// The hash of the key that this finds. A trie iterates in ascending order of it.
    fn key_hash(&self) -> u64;

    fn matches(&self, key: &K) -> bool;
}

/// A key: something that finds itself.
pub(crate) trait Key: Query<Self> + Sized {}

impl<K: Query<K>> Key for K {}

/// The seed of every hash in this process.
#[inline]
pub(super) fn seed() -> &'static SharedSeed {
    if MODEL_OR_FUZZING {
        SharedSeed::global_fixed()
    } else {
        SharedSeed::global_random()
    }
}

/// The hash of a key that is not a number. Loom models use it to give a trie a shape.
#[inline]
pub fn hash_of<T: Hash + ?Sized>(value: &T) -> u64 {
    let mut hasher = FoldHasher::with_seed(0x9e37_79b9_7f4a_7c15, seed());
    value.hash(&mut hasher);
    hasher.finish() >> if MODEL_OR_FUZZING { 60 } else { 0 }
}

/// A number is its own hash: numbers never collide, and they iterate in order.
impl Query<u64> for u64 {
    #[inline]
    fn key_hash(&self) -> u64 {
        *self
    }

    #[inline]
    fn matches(&self, key: &u64) -> bool {
        self == key
    }
}

/// Text as a key. Most fits in place, which saves a write an allocation and a read a cache miss.
pub(crate) enum Name {
    Short(ArrayString<56>),
    Long(Box<str>),
}

impl Name {
    #[inline]
    pub(crate) fn is(&self, text: &str) -> bool {
        **self == *text
    }
}

impl From<&str> for Name {
    #[inline]
    fn from(text: &str) -> Self {
        ArrayString::from(text).map_or_else(|_| Self::Long(text.into()), Self::Short)
    }
}

impl Deref for Name {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        match self {
            Self::Short(text) => text,
            Self::Long(text) => text,
        }
    }
}

impl Query<Name> for str {
    #[inline]
    fn key_hash(&self) -> u64 {
        hash_of(self)
    }

    #[inline]
    fn matches(&self, key: &Name) -> bool {
        key.is(self)
    }
}

impl Query<Name> for Name {
    #[inline]
    fn key_hash(&self) -> u64 {
        str::key_hash(self)
    }

    #[inline]
    fn matches(&self, key: &Name) -> bool {
        key.is(self)
    }
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn names_spread_over_the_top_of_the_hash_and_hash_as_their_borrowed_form() {
        let names: Vec<Name> = (0..1000)
            .map(|i| Name::from(&*format!("layers.{i}.weight")))
            .collect();
        let top_digits: BTreeSet<_> = names.iter().map(|name| name.key_hash() >> 60).collect();
        assert_eq!(top_digits.len(), 16);
        assert!(
            names
                .iter()
                .all(|name| name.key_hash() == str::key_hash(name))
        );
    }

    #[test]
    fn a_query_matches_its_own_key_alone() {
        let (a, b) = (Name::from("a"), Name::from("b"));
        assert!(Query::matches("a", &a) && !Query::matches("a", &b));
        assert!(Query::matches(&a, &a) && !Query::matches(&a, &b));
        assert!(7.matches(&7) && !7.matches(&8));
    }
}
