//! The set of (tensor, group, element) triples.
//!
//! A tensor's id chooses one of a fixed number of [buckets](super::bucket), so all that is known
//! about it is behind one atomic pointer, and changes to different tensors seldom meet. A cell for
//! each tensor would leak, since ids never recur.

use std::convert::Infallible;
use std::hash::Hash;
use std::{array, fmt, iter};

use foldhash::HashMap;

use super::Group;
use super::bucket::{Bucket, Label, Scope};
use super::found::{Added, Element, Found};
use super::pin::LazyPin;
use crate::map::{self, Entry, MODEL_OR_FUZZING};
use crate::sync::{self, OnceSlot, SchedulingPoint};
use crate::tensor::TensorId;

/// A prime, so that ids at any regular distance use them all.
const BUCKETS: usize = if MODEL_OR_FUZZING { 2 } else { 16_381 };

/// Buckets are allocated this many at a time, when the first of them is needed.
const BLOCK: usize = if MODEL_OR_FUZZING { 2 } else { 256 };

/// Tracks which consumers still need which tensors, and tells one caller when a tensor is free.
///
/// It is a set of triples (tensor, [`Group`], element), where an element is any value that names a
/// consumer. Methods come in two families. Those named `…_group` match a group's own triples, and
/// other groups add only a logarithm to their cost. Those named `…_members` match every triple on
/// the group's tensors, whichever group added it.
///
/// Every method is lock-free and **linearizable per tensor**: each triple is removed by one caller,
/// and one caller sees a tensor freed. A call is *not* atomic across a group's members, which it
/// visits in ascending order. So **add every consumer before starting any**: otherwise a quick
/// consumer can free a tensor that a later one was about to claim.
///
/// A write may [yield its core](crate#what-lock-free-means-here), which waits for nothing.
///
/// Lists of elements have no duplicates, and are in the order in which the elements were added.
///
/// ```
/// use tensorhold::{DependencyMap, Group, Tensor, ndarray::arr0};
///
/// let (a, b) = (Tensor::from(arr0(1)), Tensor::from(arr0(2)));
/// let (add, negate) = (Group::new([&a, &b]), Group::new([&b]));
/// let map = DependencyMap::new();
/// map.add(&add, "add");
/// map.add(&negate, "negate");
/// assert_eq!(map.dependants_of_members(&negate), ["add", "negate"]);
///
/// assert_eq!(map.remove_group(&add).freed, [a.id()]);
/// assert_eq!(map.remove_group(&negate).freed, [b.id()]);
/// assert!(map.is_empty());
/// ```
#[doc(alias = "IDependencyMap")]
pub struct DependencyMap<E> {
    blocks: Box<[OnceSlot<[Bucket<E>; BLOCK]>; BUCKETS.div_ceil(BLOCK)]>,
    point: SchedulingPoint,
}

/// What one call removed from a [`DependencyMap`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Removed<E> {
    /// The elements of the removed triples.
    pub elements: Vec<E>,
    /// The members whose last triple this call removed, in ascending order. No consumer needs them,
    /// but other handles may remain, so a [pool](crate::BufferPool::give) may still refuse one.
    pub freed: Vec<TensorId>,
}

impl<E: Clone + Eq + Hash + Send + Sync + 'static> DependencyMap<E> {
    /// An empty map.
    pub fn new() -> Self {
        map::initialize();
        let blocks = Box::new(array::from_fn(|_| OnceSlot::empty()));
        let point = SchedulingPoint::new();
        Self { blocks, point }
    }

    /// Records that `element` needs each member of `group`.
    ///
    /// Returns false if that recorded nothing: the group has no members, or all its triples with
    /// this element were there already.
    pub fn add(&self, group: &Group, element: E) -> bool {
        sync::yield_if_stalled();
        let added = Entry::new(Element(element), sync::unique_id());
        let (mut pin, mut recorded) = (LazyPin::new(), false);
        // The last member takes our own reference, so none is left to drop while pinned.
        for (added, &member) in iter::repeat_n(added, group.members().len()).zip(group.members()) {
            self.point.reach();
            let (index, label) = locate(member, group);
            let new_block = || Ok::<_, Infallible>(array::from_fn(|_| Bucket::new()));
            let Ok(block) =
                sync::with_enough_stack(|| self.blocks[index / BLOCK].get_or_try_fill(new_block));
            recorded |= block[index % BLOCK].add(&mut pin, label, added);
        }
        recorded
    }

    /// The elements that this group added to its members.
    #[doc(alias = "getDependantsForGroup")]
    pub fn dependants_of_group(&self, group: &Group) -> Vec<E> {
        self.find(group, Scope::Group).distinct()
    }

    /// The elements that any group added to this group's members.
    #[doc(alias = "getDependantsForEach")]
    pub fn dependants_of_members(&self, group: &Group) -> Vec<E> {
        self.find(group, Scope::Tensor).distinct()
    }

    /// Whether this group has a triple on any of its members.
    #[doc(alias = "containsAnyForGroup")]
    pub fn contains_group(&self, group: &Group) -> bool {
        self.contains(group, Scope::Group)
    }

    /// Whether any group has a triple on any of this group's members.
    #[doc(alias = "containsAny")]
    pub fn contains_members(&self, group: &Group) -> bool {
        self.contains(group, Scope::Tensor)
    }

    /// Removes this group's triples. Other groups keep theirs.
    #[doc(alias = "removeGroupReturn")]
    pub fn remove_group(&self, group: &Group) -> Removed<E> {
        self.remove(group, |bucket, pin, label, found| {
            bucket.remove(pin, label, Scope::Group, found)
        })
    }

    /// Removes those of this group's triples whose element `accept` accepts.
    ///
    /// `accept` is asked once for each [`add`](Self::add) that has triples here. It is asked about
    /// all that are here at the start before any is removed, so if it panics then, none is.
    pub fn remove_group_if(&self, group: &Group, mut accept: impl FnMut(&E) -> bool) -> Removed<E> {
        let mut answers = HashMap::default();
        let mut accepted = |added: &Added<E>| {
            *answers
                .entry(*added.value())
                .or_insert_with(|| accept(&added.key().0))
        };
        for added in self.find(group, Scope::Group).in_order() {
            accepted(&added);
        }
        self.remove(group, |bucket, pin, label, found| {
            bucket.remove_if(pin, label, &mut accepted, found)
        })
    }

    /// Removes every triple on this group's members, other groups' too.
    #[doc(alias = "removeForEach", alias = "removeForEachResult")]
    pub fn remove_members(&self, group: &Group) -> Removed<E> {
        self.remove(group, |bucket, pin, label, found| {
            bucket.remove(pin, label, Scope::Tensor, found)
        })
    }

    /// Whether there is no triple.
    ///
    /// `false` is always exact: there was a triple at some instant of the call. `true` is exact
    /// unless an [`add`](Self::add) overlaps the call. This looks at up to 16,381 buckets.
    pub fn is_empty(&self) -> bool {
        self.buckets().all(Bucket::is_empty)
    }

    /// Removes every triple, and reports no tensor as freed. Those of an overlapping
    /// [`add`](Self::add) may stay.
    pub fn clear(&self) {
        self.buckets().for_each(Bucket::clear);
    }

    /// Each member whose bucket exists.
    #[inline]
    fn members(&self, group: &Group) -> impl Iterator<Item = (TensorId, &Bucket<E>, Label)> {
        group.members().iter().filter_map(|&member| {
            self.point.reach();
            let (index, label) = locate(member, group);
            Some((
                member,
                &self.blocks[index / BLOCK].get()?[index % BLOCK],
                label,
            ))
        })
    }

    #[inline]
    fn contains(&self, group: &Group, scope: Scope) -> bool {
        let mut pin = LazyPin::new();
        (self.members(group)).any(|(_, bucket, label)| bucket.contains(&mut pin, label, scope))
    }

    #[inline]
    fn find(&self, group: &Group, scope: Scope) -> Found<E> {
        let (mut found, mut pin) = (Found::new(), LazyPin::new());
        for (_, bucket, label) in self.members(group) {
            bucket.find(&mut pin, label, scope, &mut found);
        }
        found
    }

    /// Lets `remove` take triples off each member, and say whether that freed it.
    #[inline]
    fn remove(
        &self,
        group: &Group,
        mut remove: impl FnMut(&Bucket<E>, &mut LazyPin, Label, &mut Found<E>) -> bool,
    ) -> Removed<E> {
        sync::yield_if_stalled();
        let (mut found, mut freed, mut pin) = (Found::new(), Vec::new(), LazyPin::new());
        for (member, bucket, label) in self.members(group) {
            if remove(bucket, &mut pin, label, &mut found) {
                freed.push(member);
            }
        }
        pin.release();
        let elements = found.distinct();
        Removed { elements, freed }
    }
}

impl<E> DependencyMap<E> {
    fn buckets(&self) -> impl Iterator<Item = &Bucket<E>> {
        self.point.reach();
        self.blocks.iter().filter_map(OnceSlot::get).flatten()
    }
}

/// The number of `member`'s bucket, and the label of `group`'s triples on it.
#[inline]
fn locate(TensorId(member): TensorId, group: &Group) -> (usize, Label) {
    let (tensor, group) = (member / BUCKETS as u64, group.id);
    ((member % BUCKETS as u64) as usize, Label { tensor, group })
}

impl<E: Clone + Eq + Hash + Send + Sync + 'static> Default for DependencyMap<E> {
    fn default() -> Self {
        Self::new()
    }
}

impl<E> fmt::Debug for DependencyMap<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tensors: usize = self.buckets().map(Bucket::count_tensors).sum();
        f.debug_struct("DependencyMap")
            .field("tensors", &tensors)
            .finish()
    }
}
