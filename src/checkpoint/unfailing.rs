//! A writer that sets its first error aside, and from then on only pretends to write.
//!
//! A `ZipWriter` that has met an error tries to finish as it is dropped, and prints the second
//! error. Behind this writer it meets none.

use std::cell::OnceCell;
use std::io::{self, Seek, SeekFrom, Write};

pub(super) struct Unfailing<'a, W> {
    out: W,
    position: u64,
    end: u64,
    failure: &'a OnceCell<io::Error>,
}

impl<'a, W> Unfailing<'a, W> {
    /// `out` is empty.
    pub(super) fn new(out: W, failure: &'a OnceCell<io::Error>) -> Self {
        Self {
            out,
            position: 0,
            end: 0,
            failure,
        }
    }

    fn attempt<T>(&mut self, action: impl FnOnce(&mut W) -> io::Result<T>) {
        if self.failure.get().is_none()
            && let Err(cause) = action(&mut self.out)
        {
            self.failure.get_or_init(|| cause);
        }
    }
}

impl<W: Write> Write for Unfailing<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(|out| out.write_all(bytes));
        self.position += bytes.len() as u64;
        self.end = self.end.max(self.position);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.attempt(W::flush);
        Ok(())
    }
}

impl<W: Seek> Seek for Unfailing<'_, W> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::Current(offset) => self.position.saturating_add_signed(offset),
            SeekFrom::End(offset) => self.end.saturating_add_signed(offset),
        };
        if position != self.position {
            self.attempt(|out| out.seek(SeekFrom::Start(position)));
            self.position = position;
        }
        Ok(position)
    }
}
