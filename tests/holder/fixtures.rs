//! Ready-made holders, and a device that a test can watch and steer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use tensorhold::{ConcurrentHolder, Device, Error, Holder, Result, Snapshot, Tensor};

use crate::common::{number, scalar};

/// A holder of scalars.
pub fn holder_of(numbers: &[(&str, i64)]) -> ConcurrentHolder {
    let holder = ConcurrentHolder::new();
    let tensors = numbers.iter().map(|&(name, n)| (name, scalar(n)));
    holder.set_all(tensors).unwrap();
    holder
}

/// A snapshot of scalars as text, such as `a=1 b=2`.
pub fn listing<D: Device>(snapshot: &Snapshot<D>) -> String {
    let show = |(name, tensor)| format!("{name}={}", number(tensor));
    snapshot.iter().map(show).collect::<Vec<_>>().join(" ")
}

/// The [`listing`] of a holder that nobody is changing, which must agree with its length.
#[track_caller]
pub fn contents(holder: &dyn Holder) -> String {
    let snapshot = holder.resolve().unwrap();
    assert_eq!(holder.len(), snapshot.iter().count());
    listing(&snapshot)
}

/// Counts calls. Clones share the count.
#[derive(Clone, Default)]
pub struct Calls(Arc<AtomicUsize>);

impl Calls {
    /// Counts a call, and returns how many came before it.
    pub fn record(&self) -> usize {
        self.0.fetch_add(1, SeqCst)
    }

    pub fn count(&self) -> usize {
        self.0.load(SeqCst)
    }

    /// A supplier that gives 0, 1, 2 and so on.
    pub fn supplier(&self) -> impl Fn() -> Result<Tensor> + use<> {
        let calls = self.clone();
        move || Ok(scalar(calls.record() as i64))
    }
}

/// A device whose replica of a scalar is its number. Clones share their state.
#[derive(Clone, Default)]
pub struct Probe {
    pub uploads: Calls,
    full: Arc<AtomicBool>,
    hook: Option<Arc<dyn Fn(usize) + Send + Sync>>,
}

impl Probe {
    /// Calls `hook` in the middle of each upload, with the number of uploads before it.
    pub fn calling(hook: impl Fn(usize) + Send + Sync + 'static) -> Self {
        Self {
            hook: Some(Arc::new(hook)),
            ..Self::default()
        }
    }

    /// A full device refuses every upload.
    pub fn set_full(&self, full: bool) {
        self.full.store(full, SeqCst);
    }
}

impl Device for Probe {
    type Replica = i64;

    fn upload(&self, tensor: &Tensor) -> Result<i64> {
        let earlier = self.uploads.record();
        if let Some(hook) = &self.hook {
            hook(earlier);
        }
        if self.full.load(SeqCst) {
            return Err(Error::other("out of memory"));
        }
        Ok(tensor.view::<i64>()?[[]])
    }
}
