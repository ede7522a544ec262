//! A message is numbers, and lists that start with their length. Values travel as they lie in memory.

use bytemuck::{Pod, cast_slice, cast_slice_mut, pod_read_unaligned, try_zeroed_vec};

use crate::error::{Error, Result};

const NUMBER: usize = size_of::<u64>();

/// The error for any list that a collective call cannot allocate.
fn out_of_memory() -> Error {
    Error::out_of_memory("the ids and rows that travel between ranks")
}

/// A message that is being written. It starts with two numbers that are given last.
///
/// If memory runs out it ignores all further writes, and [`check`](Self::check) reports that.
pub(crate) struct Message {
    bytes: Vec<u8>,
    is_exhausted: bool,
}

impl Message {
    pub(super) fn new() -> Self {
        Self {
            bytes: vec![0; 2 * NUMBER],
            is_exhausted: false,
        }
    }

    /// Refuses a message that lacks something that was written to it.
    pub(super) fn check(&self) -> Result<()> {
        match self.is_exhausted {
            true => Err(out_of_memory()),
            false => Ok(()),
        }
    }

    pub(super) fn finish(mut self, header: [u64; 2]) -> Vec<u8> {
        self.bytes[..2 * NUMBER].copy_from_slice(cast_slice(&header));
        self.bytes
    }

    /// Adds `items` to the list that [`list_with`](Self::list_with) is writing.
    #[inline(always)]
    pub(super) fn append<T: Pod>(&mut self, items: &[T]) {
        self.is_exhausted =
            self.is_exhausted || self.bytes.try_reserve(size_of_val(items)).is_err();
        if !self.is_exhausted {
            self.bytes.extend_from_slice(cast_slice(items));
        }
    }

    /// Makes room for so many more `bytes` at once, if it can.
    pub(super) fn reserve(&mut self, bytes: usize) {
        // A refusal is left for `append` to meet, since the writer may need less than it asked for.
        let _ = self.bytes.try_reserve(bytes);
    }

    pub(crate) fn number(&mut self, number: u64) {
        self.append(&[number]);
    }

    pub(crate) fn list<T: Pod>(&mut self, items: &[T]) {
        self.list_with(|list| list.append(items));
    }

    /// A list of all that `fill` appends.
    #[inline(always)]
    pub(super) fn list_with<R>(&mut self, fill: impl FnOnce(&mut Self) -> R) -> R {
        self.number(0);
        let start = self.bytes.len();
        let outcome = fill(self);
        if !self.is_exhausted {
            let len = (self.bytes.len() - start) as u64;
            self.bytes[start - NUMBER..start].copy_from_slice(&len.to_ne_bytes());
        }
        outcome
    }

    #[cfg(feature = "checkpoint")]
    pub(crate) fn json(&mut self, value: &impl serde::Serialize) {
        self.list(&serde_json::to_vec(value).expect("keys are text"));
    }
}

/// A message that is being read.
pub(crate) struct Received {
    bytes: Vec<u8>,
    position: usize,
}

/// Refuses what no rank writes.
pub(super) fn well_formed<T>(value: Option<T>) -> Result<T> {
    let reason = "it delivered a message that no rank wrote for this call";
    value.ok_or_else(|| Error::invalid("transport", reason))
}

impl Received {
    pub(super) fn new(bytes: Vec<u8>) -> Self {
        Self { bytes, position: 0 }
    }

    fn take(&mut self, len: usize) -> Result<&[u8]> {
        let taken = well_formed(self.bytes[self.position..].get(..len))?;
        self.position += len;
        Ok(taken)
    }

    pub(crate) fn number(&mut self) -> Result<u64> {
        self.take(NUMBER).map(pod_read_unaligned)
    }

    fn bytes(&mut self) -> Result<&[u8]> {
        let len = self.number()?;
        self.take(len as usize)
    }

    /// The bytes of the next two lists.
    pub(super) fn two_lists(&mut self) -> Result<(&[u8], &[u8])> {
        let first = self.bytes()?.len();
        let first = self.position - first..self.position;
        let second = self.bytes()?.len();
        Ok((
            &self.bytes[first],
            &self.bytes[self.position - second..self.position],
        ))
    }

    pub(crate) fn list<T: Pod>(&mut self) -> Result<Vec<T>> {
        let bytes =
            well_formed(Some(self.bytes()?).filter(|bytes| bytes.len() % size_of::<T>() == 0))?;
        let mut list =
            try_zeroed_vec(bytes.len() / size_of::<T>()).map_err(|()| out_of_memory())?;
        cast_slice_mut(&mut list).copy_from_slice(bytes);
        Ok(list)
    }

    /// Reads a list that has the length of `out`.
    pub(super) fn list_into<T: Pod>(&mut self, out: &mut [T]) -> Result<()> {
        let bytes =
            well_formed(Some(self.bytes()?).filter(|bytes| bytes.len() == size_of_val(out)))?;
        cast_slice_mut(out).copy_from_slice(bytes);
        Ok(())
    }

    pub(super) fn text(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(self.bytes()?).into_owned())
    }

    #[cfg(feature = "checkpoint")]
    pub(crate) fn json<T: serde::de::DeserializeOwned>(&mut self) -> Result<T> {
        well_formed(serde_json::from_slice(self.bytes()?).ok())
    }
}
