//! The layout of a message: 64-bit numbers, and lists that start with their length in bytes.
//!
//! All ranks have one byte order, so values travel as they lie in memory. Each list is padded to a
//! multiple of 8 bytes, so that the receiver can read it where it arrived, without a copy.

use std::cell::Cell;

use bytemuck::{Pod, cast_slice, try_cast_slice};

use crate::error::{Error, Result};
use crate::rows::room;

const NUMBER: usize = size_of::<u64>();

/// What an error says that memory was needed for.
const WHAT: &str = "the ids and rows that travel between ranks";

/// A message that is being written. It starts with room for a header of two numbers.
///
/// If memory runs out, it ignores all further writes, and [`check`](Self::check) reports that.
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

    /// Fails if memory ran out while the message was written.
    pub(super) fn check(&self) -> Result<()> {
        match self.is_exhausted {
            true => Err(Error::out_of_memory(WHAT)),
            false => Ok(()),
        }
    }

    pub(super) fn finish(mut self, header: [u64; 2]) -> Vec<u8> {
        self.bytes[..2 * NUMBER].copy_from_slice(cast_slice(&header));
        self.bytes
    }

    /// Appends `items` with no length before them. They are either 64-bit numbers, or part of the
    /// list that [`list_with`](Self::list_with) is writing.
    #[inline(always)]
    pub(crate) fn append<T: Pod>(&mut self, items: &[T]) {
        self.is_exhausted =
            self.is_exhausted || self.bytes.try_reserve(size_of_val(items)).is_err();
        if !self.is_exhausted {
            self.bytes.extend_from_slice(cast_slice(items));
        }
    }

    /// Tries to make room for `bytes` more bytes, so that many appends need only one allocation.
    pub(crate) fn reserve(&mut self, bytes: usize) {
        // A refusal is left for `append` to meet, since the writer may need less than it asked for.
        let _ = self.bytes.try_reserve(bytes);
    }

    pub(crate) fn number(&mut self, number: u64) {
        self.append(&[number]);
    }

    pub(crate) fn list<T: Pod>(&mut self, items: &[T]) {
        self.list_with(|list| list.append(items));
    }

    /// Writes a list of everything that `fill` appends.
    #[inline(always)]
    pub(crate) fn list_with<R>(&mut self, fill: impl FnOnce(&mut Self) -> R) -> R {
        self.number(0);
        let start = self.bytes.len();
        let outcome = fill(self);
        if !self.is_exhausted {
            let len = self.bytes.len() - start;
            self.bytes[start - NUMBER..start].copy_from_slice(&(len as u64).to_ne_bytes());
            self.append(&[0_u8; NUMBER][..len.next_multiple_of(NUMBER) - len]);
        }
        outcome
    }

    #[cfg(feature = "checkpoint")]
    pub(crate) fn json(&mut self, value: &impl serde::Serialize) {
        self.list(&serde_json::to_vec(value).expect("keys are text"));
    }
}

/// Turns `None` into the error for a message that is cut short or makes no sense.
pub(crate) fn well_formed<T>(value: Option<T>) -> Result<T> {
    let reason = "it delivered a message that no rank wrote for this call";
    value.ok_or_else(|| Error::invalid("transport", reason))
}

/// A message that is being read, from front to back.
pub(crate) struct Received {
    bytes: Vec<u8>,
    /// Where the next read starts. It is a cell so that several lists can be borrowed at once.
    position: Cell<usize>,
}

impl Received {
    pub(super) fn new(mut bytes: Vec<u8>) -> Self {
        // An allocator need not align a `Vec<u8>`, though the usual ones do.
        let padding = |bytes: &[u8]| bytes.as_ptr().addr().wrapping_neg() % NUMBER;
        if padding(&bytes) != 0 {
            bytes.reserve_exact(NUMBER);
            bytes.splice(..0, std::iter::repeat_n(0, padding(&bytes)));
        }
        let position = Cell::new(padding(&bytes));
        Self { bytes, position }
    }

    fn take<T: Pod>(&self, bytes: usize) -> Result<&[T]> {
        let rest = self.bytes.get(self.position.get()..);
        let taken = well_formed(rest.and_then(|rest| rest.get(..bytes)))?;
        self.position
            .set(self.position.get() + bytes.next_multiple_of(NUMBER));
        well_formed(try_cast_slice(taken).ok())
    }

    pub(crate) fn number(&self) -> Result<u64> {
        Ok(self.take(NUMBER)?[0])
    }

    /// Borrows the next list.
    pub(crate) fn slice<T: Pod>(&self) -> Result<&[T]> {
        self.take(self.number()? as usize)
    }

    /// Borrows the next list, which must have `len` items.
    pub(crate) fn slice_of<T: Pod>(&self, len: usize) -> Result<&[T]> {
        well_formed(Some(self.slice()?).filter(|items| items.len() == len))
    }

    /// Copies the next list.
    pub(crate) fn list<T: Pod>(&self) -> Result<Vec<T>> {
        let (items, mut list) = (self.slice()?, Vec::new());
        room::reserve(&mut list, items.len(), WHAT)?;
        list.extend_from_slice(items);
        Ok(list)
    }

    #[cfg(feature = "checkpoint")]
    pub(crate) fn json<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        well_formed(serde_json::from_slice(self.slice()?).ok())
    }
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use super::*;

    #[test]
    fn lists_of_any_length_are_read_in_place_and_a_short_message_is_refused() -> Result<()> {
        for len in 0..10 {
            let mut message = Message::new();
            message.list(&b"0123456789"[..len]);
            message.list(&[0.5_f64, 2.0]);
            let bytes = message.finish([7, 8]);

            let from = Received::new(bytes.clone());
            assert_eq!([from.number()?, from.number()?], [7, 8]);
            let lists = (from.slice::<u8>()?, from.slice::<f64>()?);
            assert_eq!(lists, (&b"0123456789"[..len], &[0.5, 2.0][..]));
            assert!(from.number().is_err());

            let from = Received::new(bytes[2 * NUMBER..bytes.len() - 1].to_vec());
            assert!(from.slice_of::<u8>(len).is_ok() && from.slice::<f64>().is_err());
        }
        Ok(())
    }
}
