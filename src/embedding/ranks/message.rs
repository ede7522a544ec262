//! A message is numbers, and lists that start with their length. Values travel as they lie in memory.

use bytemuck::{Pod, cast_slice, pod_collect_to_vec, pod_read_unaligned};

use crate::error::{Error, Result};

const NUMBER: usize = size_of::<u64>();

/// A message that is being written. It starts with two numbers that are given last.
pub(crate) struct Message(Vec<u8>);

impl Message {
    pub(super) fn new() -> Self {
        Self(vec![0; 2 * NUMBER])
    }

    pub(super) fn finish(mut self, header: [u64; 2]) -> Vec<u8> {
        self.0[..2 * NUMBER].copy_from_slice(cast_slice(&header));
        self.0
    }

    pub(crate) fn number(&mut self, number: u64) {
        self.0.extend_from_slice(&number.to_ne_bytes());
    }

    pub(crate) fn list<T: Pod>(&mut self, items: &[T]) {
        self.list_with(|bytes| bytes.extend_from_slice(cast_slice(items)));
    }

    /// A list of the bytes that `append` adds.
    #[inline(always)]
    pub(super) fn list_with<R>(&mut self, append: impl FnOnce(&mut Vec<u8>) -> R) -> R {
        self.number(0);
        let start = self.0.len();
        let outcome = append(&mut self.0);
        let len = (self.0.len() - start) as u64;
        self.0[start - NUMBER..start].copy_from_slice(&len.to_ne_bytes());
        outcome
    }

    #[cfg(feature = "checkpoint")]
    pub(crate) fn json(&mut self, value: &impl serde::Serialize) {
        self.list_with(|bytes| serde_json::to_writer(bytes, value))
            .expect("keys are text");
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

    pub(super) fn bytes(&mut self) -> Result<&[u8]> {
        let len = self.number()?;
        self.take(len as usize)
    }

    pub(crate) fn list<T: Pod>(&mut self) -> Result<Vec<T>> {
        self.bytes().map(pod_collect_to_vec)
    }

    pub(super) fn text(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(self.bytes()?).into_owned())
    }

    #[cfg(feature = "checkpoint")]
    pub(crate) fn json<T: serde::de::DeserializeOwned>(&mut self) -> Result<T> {
        well_formed(serde_json::from_slice(self.bytes()?).ok())
    }
}
