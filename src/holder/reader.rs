//! A cached snapshot that refreshes itself.

use std::fmt;

use super::Snapshot;
use super::binding::Binding;
use crate::device::{Device, Devices, Host};
use crate::error::{Error, Result};
use crate::map::{Map, MapVersion, Memo, Name, Trie};
use crate::tensor::Tensor;

/// The fastest way to read a [`ConcurrentHolder`](crate::ConcurrentHolder) again and again.
///
/// Each call sees the newest version. While nobody writes, a call is one load and a look-up, and
/// writes no shared memory, so readers do not slow each other down. Otherwise it is lock-free.
///
/// [`get`](Self::get) is quickest when it is asked with the same strings each time, rather than with
/// text that is formatted anew. What it remembers takes up to 256 bytes for each string and
/// 1,024 for each name in the holder, whichever is less, until the reader is dropped.
///
/// A reader keeps the last version that it saw allocated, until its next call or its drop.
///
/// ```
/// use tensorhold::{ConcurrentHolder, Holder, Tensor, ndarray::arr0};
///
/// let holder = ConcurrentHolder::new();
/// let mut reader = holder.reader();
/// for step in 0..3 {
///     holder.set("step", Tensor::from(arr0(step)))?;
///     assert_eq!(*reader.get("step")?, Tensor::from(arr0(step)));
/// }
/// # Ok::<(), tensorhold::Error>(())
/// ```
#[must_use = "a reader does nothing until it is asked"]
pub struct Reader<'holder, D: Device = Host> {
    map: &'holder Map<Name, Binding<D>>,
    /// The version that `snapshot` holds. Holding it keeps its address from being reused.
    seen: Option<MapVersion<Name, Binding<D>>>,
    snapshot: Snapshot<D>,
    /// Caches look-ups in the version that `seen` holds.
    memo: Memo<Binding<D>>,
}

impl<'holder, D: Device> Reader<'holder, D> {
    pub(super) fn new(map: &'holder Map<Name, Binding<D>>, devices: Devices<D>) -> Self {
        Self {
            map,
            seen: None,
            snapshot: Snapshot::new(Trie::new(), devices),
            memo: Memo::new(),
        }
    }

    /// The newest tensor named `name`.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if there is none.
    #[inline]
    pub fn get(&mut self, name: &str) -> Result<&Tensor> {
        self.current();
        let version = self.memo.get(name).and_then(Binding::stored);
        Ok(&version.ok_or_else(|| Error::not_found(name))?.tensor)
    }

    /// The newest version, for several reads that must agree.
    #[inline]
    pub fn current(&mut self) -> &Snapshot<D> {
        if !self
            .seen
            .as_ref()
            .is_some_and(|seen| self.map.is_current(seen))
        {
            self.refresh();
        }
        &self.snapshot
    }

    #[cold]
    fn refresh(&mut self) {
        // Release the old version first, so that a reader never keeps two versions alive.
        self.seen = None;
        self.snapshot.bindings = Trie::new();
        self.memo.set_trie(Trie::new());

        let version = self.map.version();
        self.snapshot.bindings = version.trie().clone();
        self.memo.set_trie(version.trie().clone());
        self.seen = (!version.is_announcement()).then_some(version);
    }
}

impl<D: Device> fmt::Debug for Reader<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").finish_non_exhaustive()
    }
}
