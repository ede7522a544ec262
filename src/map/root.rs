//! The shared map: one atomic pointer to the current version.
//!
//! # Protocol
//!
//! The pointer owns one reference to its version, and so keeps that version's whole trie alive.
//!
//! A **writer** takes a reference to the current version, builds the next one aside, and installs
//! it with one compare-and-swap, at which the write takes effect. It then releases the pointer's
//! reference to the old version, so what it displaced is dropped as soon as no handle is left. The
//! swap fails only if another write succeeded. It cannot suffer ABA: the writer's reference keeps
//! the expected address from being reused, and no version is installed twice. A writer of one key
//! takes a [fast path](super::splice), on which a pin prevents the reuse.
//!
//! A **reader** pins, loads the pointer, at which the read takes effect, and walks down without
//! references. Every block that it meets was alive at that load, which came after the pin, so none
//! is freed before it unpins. It takes a reference to the one node it wants. If that node's value
//! has been dropped, a write has succeeded since the load, and the reader starts again. Keys are
//! compared after unpinning, while the reference is held, so no caller's code ever runs pinned. (A
//! get of a tensor [compares a short name pinned](super::part), which runs none either, and takes
//! its reference to the tensor itself.)
//!
//! A **batch** takes long to build, and would lose every race against quick writers. So its owner
//! first *announces* it, with a swap as quick as any: the same trie, plus the batch. Readers ignore
//! the batch. A writer that finds an announcement *helps*: it applies the batch first, so the only
//! successor that an announcement can have is the batch's result, and the batch takes effect when
//! anyone installs that. Nobody waits for the owner.
//!
//! Loads and swaps of all roots are `SeqCst`, so that they fall in a **single total order**. With
//! less, two threads that each write one map and then read the other could both miss the other's
//! write, and operations on several maps would not be linearizable together. On x86-64 it costs
//! nothing.

#![allow(unsafe_code)]

use std::convert::Infallible;
use std::marker::PhantomData;
use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;

use super::counted::{Counted, Header};
use super::key::Query;
use super::node::pinned::{Dropped, Pinned};
use super::node::{Entry, Node};
use super::trie::Trie;
use crate::sync::{self, AtomicPtr, Ordering, Pin, SchedulingPoint};

/// A change that any thread can make on its owner's behalf. It is pure, so no panic can spoil it.
type Batch<K, V> = AssertUnwindSafe<Box<dyn Fn(&mut Trie<K, V>) + Send + Sync>>;

pub(super) struct VersionData<K, V, T> {
    pub(super) trie: Trie<K, V>,
    totals: T,
    announced: Option<Batch<K, V>>,
    /// Whether there is a batch, for pinned threads, which may not look at the box.
    is_announcement: bool,
}

impl<K, V, T> VersionData<K, V, T> {
    fn new(trie: Trie<K, V>, totals: T, announced: Option<Batch<K, V>>) -> Counted<Self> {
        Counted::new(Self {
            trie,
            totals,
            is_announcement: announced.is_some(),
            announced,
        })
    }

    #[inline]
    pub(super) fn plain(trie: Trie<K, V>, totals: T) -> Counted<Self> {
        Self::new(trie, totals, None)
    }
}

/// One reference to a version.
pub(super) type VersionRef<K, V, T> = Counted<VersionData<K, V, T>>;

/// What a pinned thread can see of a version without a reference.
pub(super) struct PinnedVersion<'pin, K, V> {
    pub(super) address: NonNull<Header>,
    pub(super) root: Option<Pinned<'pin, K, V>>,
    pub(super) len: usize,
    pub(super) is_announcement: bool,
}

/// One state of a [`Map`], kept alive.
pub(crate) struct MapVersion<K, V, T = ()>(VersionRef<K, V, T>);

impl<K, V, T> MapVersion<K, V, T> {
    #[inline]
    pub(crate) fn trie(&self) -> &Trie<K, V> {
        &self.0.trie
    }

    /// Whether this version also keeps alive what a batch is about to store.
    pub(crate) fn is_announcement(&self) -> bool {
        self.0.is_announcement
    }

    pub(crate) fn totals(&self) -> &T {
        &self.0.totals
    }
}

impl<K, V, T> Clone for MapVersion<K, V, T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

pub(super) type Invariant<T> = PhantomData<fn(T) -> T>;

/// A lock-free map, with `totals` that change at the same instant as its entries.
pub(crate) struct Map<K, V, T = ()> {
    /// Never null.
    current: AtomicPtr<Header>,
    owns: PhantomData<VersionRef<K, V, T>>,
    /// Whatever can be written through `&self` must not be covariant.
    invariant: Invariant<(K, V, T)>,
    point: SchedulingPoint,
}

impl<K, V, T: Clone + PartialEq> Map<K, V, T> {
    pub(crate) fn new(trie: Trie<K, V>, totals: T) -> Self {
        super::initialize();
        let version = VersionData::plain(trie, totals);
        Self {
            current: AtomicPtr::new(version.into_raw().as_ptr()),
            owns: PhantomData,
            invariant: PhantomData,
            point: SchedulingPoint::new(),
        }
    }

    /// The current version, allocated for as long as the pin lasts but perhaps dropped.
    #[inline]
    fn protect(&self, _: &Pin) -> NonNull<Header> {
        // ORDERING: SeqCst, for the single total order of accesses to all roots. As an Acquire it
        // pairs with `install`: whoever sees a version sees every node and value in it.
        let current = self.current.load(Ordering::SeqCst);
        // SAFETY: only pointers to blocks are ever stored.
        unsafe { NonNull::new_unchecked(current) }
    }

    #[inline]
    pub(super) fn load_pinned<'pin>(&self, pin: &'pin Pin) -> PinnedVersion<'pin, K, V> {
        let address = self.protect(pin);
        // SAFETY: the pin keeps the version and its nodes allocated. A trie is a number and a
        // pointer to a block, and `Pinned` allows only what is sound without a reference.
        let (trie, is_announcement) = unsafe {
            let contents = Counted::<VersionData<K, V, T>>::peek(address);
            (&(*contents).trie, (*contents).is_announcement)
        };
        let (root, len) = (trie.root.as_ref().map(Pinned::new), trie.len);
        PinnedVersion {
            address,
            root,
            len,
            is_announcement,
        }
    }

    /// Runs `attempt` pinned on the current version, and retries while it meets a dropped value.
    #[inline]
    pub(super) fn read<R>(
        &self,
        attempt: impl Fn(PinnedVersion<'_, K, V>) -> Result<R, Dropped>,
    ) -> R {
        self.point.reach();
        loop {
            let pin = sync::pin();
            if let Ok(seen) = attempt(self.load_pinned(&pin)) {
                return seen;
            }
        }
    }

    /// The terminal node (a leaf or bucket) that has `hash`.
    #[inline]
    pub(super) fn find_terminal(&self, hash: u64) -> Option<Node<K, V>> {
        self.read(|version| {
            let terminal = version.root.and_then(|root| root.descend(hash));
            terminal.map(Pinned::acquire).transpose()
        })
    }

    #[inline]
    pub(crate) fn get<Q: Query<K> + ?Sized>(&self, query: &Q) -> Option<Entry<K, V>> {
        let hash = query.key_hash();
        self.find_terminal(hash)?.into_entry(hash, query)
    }

    pub(crate) fn len(&self) -> usize {
        self.read(|version| Ok(version.len))
    }

    /// The current entries, in O(1).
    pub(crate) fn snapshot(&self) -> Trie<K, V> {
        self.read(|PinnedVersion { root, len, .. }| {
            let root = root.map(Pinned::acquire).transpose()?;
            Ok(Trie { root, len })
        })
    }

    pub(crate) fn version(&self) -> MapVersion<K, V, T> {
        self.point.reach();
        loop {
            let pin = sync::pin();
            let version = self.protect(&pin);
            // SAFETY: the pin keeps the block allocated, and we hand over the reference just taken.
            unsafe {
                if version.as_ref().ref_count.try_retain() {
                    return MapVersion(Counted::from_raw(version));
                }
            }
        }
    }

    /// Whether no write has succeeded since `version`. This writes nothing.
    #[inline]
    pub(crate) fn is_current(&self, version: &MapVersion<K, V, T>) -> bool {
        self.point.reach();
        // ORDERING: SeqCst, only for the single total order of accesses to all roots: the pointer
        // is not followed.
        // UNMODELLED: loom treats SeqCst accesses as AcqRel, so it has no such order to break.
        self.current.load(Ordering::SeqCst) == version.0.as_raw().as_ptr()
    }

    /// Lets `change` edit the current state and installs the result, trying again on a newer
    /// state if another write came first. An error or a panic installs nothing.
    pub(crate) fn try_update<R, E>(
        &self,
        mut change: impl FnMut(&mut Trie<K, V>, &mut T) -> Result<R, E>,
    ) -> Result<R, E> {
        loop {
            let base = self.writable_version();
            let (mut trie, mut totals) = (base.trie().clone(), base.totals().clone());
            let outcome = change(&mut trie, &mut totals)?;
            let unchanged = trie.is(base.trie()) && totals == *base.totals();
            if unchanged || self.install(&base, trie, totals, None).is_some() {
                // If a destructor panics during a `return`, Rust leaks the value being returned.
                drop(base);
                return Ok(outcome);
            }
        }
    }

    /// [`Map::try_update`] for a change that cannot fail.
    pub(crate) fn update<R>(&self, mut change: impl FnMut(&mut Trie<K, V>, &mut T) -> R) -> R {
        let Ok(outcome) = self.try_update(|trie, totals| Ok::<_, Infallible>(change(trie, totals)));
        outcome
    }

    /// Applies a long `change` without being starved, and returns the entries it was applied to.
    ///
    /// Other writers may run `change` too, so it must be a pure function of its argument, and
    /// must neither panic nor call code from outside this crate.
    pub(crate) fn batch(
        &self,
        change: impl Fn(&mut Trie<K, V>) + Clone + Send + Sync + 'static,
    ) -> Trie<K, V> {
        loop {
            // First, to keep the race short.
            let batch: Batch<K, V> = AssertUnwindSafe(Box::new(change.clone()));
            let base = self.writable_version();
            let trie = base.trie().clone();
            if let Some(announcement) =
                self.install(&base, trie, base.totals().clone(), Some(batch))
            {
                self.help_batch(&announcement);
                return base.trie().clone();
            }
        }
    }

    /// The current version, once it announces no batch.
    pub(super) fn writable_version(&self) -> MapVersion<K, V, T> {
        loop {
            let version = self.version();
            if !self.help_batch(&version) {
                return version;
            }
        }
    }

    /// Helps the batch that `version` announces to take effect. False if it announces none.
    fn help_batch(&self, version: &MapVersion<K, V, T>) -> bool {
        let Some(batch) = &version.0.announced else {
            return false;
        };
        let mut trie = version.trie().clone();
        batch(&mut trie);
        // Failure means that another thread has installed the same result.
        self.install(version, trie, version.totals().clone(), None);
        true
    }

    /// Makes a new version current if `base` still is, and returns it.
    fn install(
        &self,
        base: &MapVersion<K, V, T>,
        trie: Trie<K, V>,
        totals: T,
        announced: Option<Batch<K, V>>,
    ) -> Option<MapVersion<K, V, T>> {
        let next = VersionData::new(trie, totals, announced);
        // SAFETY: `base` is a reference to a version of this map.
        let installed = unsafe { self.exchange(base.0.as_raw(), &next) }.is_ok();
        installed.then_some(MapVersion(next))
    }

    /// Makes `next` current if the version at `old` still is. Returns the pointer's reference to
    /// the old version, or on failure the reference to `next` that was meant for the pointer.
    ///
    /// # Safety
    ///
    /// `old` was loaded from this map, and a reference or a pin has kept it allocated since.
    #[inline]
    pub(super) unsafe fn exchange(
        &self,
        old: NonNull<Header>,
        next: &VersionRef<K, V, T>,
    ) -> Result<VersionRef<K, V, T>, VersionRef<K, V, T>> {
        // The pointer's reference must exist before the swap, after which anyone may release it.
        let new = next.clone().into_raw();
        // ORDERING: SeqCst, for the single total order of accesses to all roots. As a Release it
        // pairs with `protect` and publishes the new nodes. Relaxed on failure, since nothing is
        // read.
        let (success, failure) = (Ordering::SeqCst, Ordering::Relaxed);
        let swap = (self.current).compare_exchange(old.as_ptr(), new.as_ptr(), success, failure);
        // SAFETY: a successful swap passed the pointer's reference to `old` to us. After a failed
        // one we still have the reference that was meant for the pointer.
        unsafe {
            VersionRef::<K, V, T>::peek(old); // Free of cost, and loom checks that `old` was kept.
            swap.map(|_| Counted::from_raw(old))
                .map_err(|_| Counted::from_raw(new))
        }
    }
}

/// An independent map with the current state, in O(1).
impl<K, V, T: Clone + PartialEq> Clone for Map<K, V, T> {
    fn clone(&self) -> Self {
        let version = self.version();
        Self::new(version.trie().clone(), version.totals().clone())
    }
}

impl<K, V, T: Clone + PartialEq + Default> Default for Map<K, V, T> {
    fn default() -> Self {
        Self::new(Trie::new(), T::default())
    }
}

impl<K, V, T> Drop for Map<K, V, T> {
    fn drop(&mut self) {
        // ORDERING: Relaxed, since whatever gave us `&mut self` came after every other access.
        let current = self.current.load(Ordering::Relaxed);
        // SAFETY: the pointer is not null and owns one reference, which nobody else can now take
        // over.
        drop(unsafe { Counted::<VersionData<K, V, T>>::from_raw(NonNull::new_unchecked(current)) });
    }
}
