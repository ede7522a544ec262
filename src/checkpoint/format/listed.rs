//! Files that a manifest vouches for by their length and their checksums.
//!
//! The manifest has a checksum for each block of a file. So the file is written once, from front to
//! back, no byte is used before it has been checked, and any share of the file can be checked alone.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::hash::Hasher;
use std::io::{self, Read, Write};
use std::path::Path;

use bytemuck::Pod;
use twox_hash::XxHash3_64;

use super::checksums;
pub(crate) use super::checksums::BLOCK_BYTES;
use super::safetensors::{self, Header, Stored, WORD};
use crate::checkpoint::elements::layout::{Layout, reorder};
use crate::checkpoint::fault::{Fallible, Fault, refuse};
use crate::checkpoint::options::Options;
use crate::checkpoint::source::Source;
use crate::error::Error;
use crate::tensor::DType;

const NOT_OURS: &str = "damaged, or from another save";

/// How many blocks are kept for the small tensors that share them. A file has a run of tensors for
/// each width of element, and a reader may be at a boundary in each.
const CACHED_BLOCKS: usize = 6;

/// Lets `block` hold `len` bytes in all.
pub(super) fn make_room(block: &mut Vec<u8>, len: usize) -> Fallible<()> {
    let reserved = block.try_reserve_exact(len.saturating_sub(block.len()));
    reserved.map_err(|_| Fault::Memory("a block".into()))
}

/// Computes the checksum of each block that is written through it.
pub(crate) struct Summing<W> {
    out: W,
    bytes: u64,
    block: XxHash3_64,
    checksums: Vec<u64>,
}

impl<W> Summing<W> {
    pub(crate) fn new(out: W) -> Self {
        let (bytes, block, checksums) = (0, XxHash3_64::new(), Vec::new());
        Self {
            out,
            bytes,
            block,
            checksums,
        }
    }

    /// Returns the writer, the number of bytes, and their checksums.
    pub(crate) fn finish(mut self) -> (W, u64, Vec<u64>) {
        if !self.bytes.is_multiple_of(BLOCK_BYTES as u64) {
            self.checksums.push(self.block.finish());
        }
        (self.out, self.bytes, self.checksums)
    }
}

impl<W: Write> Write for Summing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let room = BLOCK_BYTES - (self.bytes % BLOCK_BYTES as u64) as usize;
        let written = self.out.write(&bytes[..bytes.len().min(room)])?;
        self.block.write(&bytes[..written]);
        self.bytes += written as u64;
        if written == room {
            self.checksums
                .push(std::mem::take(&mut self.block).finish());
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// What a manifest says of a file's contents.
#[derive(Clone, Copy)]
pub(crate) enum Checksums<'a> {
    /// One for each block of the file.
    OfBlocks(&'a [u64]),
    /// One for the header of a safetensors file, which has those of its tensors.
    OfHeader(u64),
}

/// An open file that has the length that its manifest lists.
pub(crate) struct Listed<'a> {
    source: Source,
    checksums: Checksums<'a>,
    /// The blocks that were last read only in part, with their numbers.
    cache: RefCell<VecDeque<(usize, Vec<u8>)>>,
}

impl<'a> Listed<'a> {
    /// If `checksums` are of blocks, there is one for each block of so many `bytes`.
    pub(crate) fn open(path: &Path, bytes: u64, checksums: Checksums<'a>) -> Fallible<Self> {
        let (source, cache) = (Source::open(path)?, RefCell::default());
        if source.len() != bytes {
            let found = source.len();
            refuse!("it has {found} bytes and the manifest says {bytes}, so it is {NOT_OURS}");
        }
        Ok(Self {
            source,
            checksums,
            cache,
        })
    }

    /// Reads a block into `block`, and checks it against its `checksum`.
    fn read_block(&self, number: usize, checksum: u64, block: &mut Vec<u8>) -> Fallible<()> {
        let start = number as u64 * BLOCK_BYTES as u64;
        let len = (self.source.len() - start).min(BLOCK_BYTES as u64) as usize;
        make_room(block, len)?;
        block.resize(len, 0);
        self.source.at(start).read_exact(block)?;
        if XxHash3_64::oneshot(block) != checksum {
            refuse!(
                "its bytes from {start} on do not match their checksum in the manifest, so it is {NOT_OURS}"
            );
        }
        Ok(())
    }

    /// Replaces `piece` by the next bytes of the file from `start`, up to `end` or the end of their block.
    fn read_piece(&self, start: u64, end: u64, piece: &mut Vec<u8>) -> Fallible<()> {
        let Checksums::OfBlocks(checksums) = self.checksums else {
            let len = (end - start).min(BLOCK_BYTES as u64) as usize;
            make_room(piece, len)?;
            piece.resize(len, 0);
            return Ok(self.source.at(start).read_exact(piece)?);
        };
        let (number, skipped) = (
            (start / BLOCK_BYTES as u64) as usize,
            (start % BLOCK_BYTES as u64) as usize,
        );
        let len = (end - start).min((BLOCK_BYTES - skipped) as u64) as usize;
        if len == BLOCK_BYTES {
            return self.read_block(number, checksums[number], piece);
        }
        let mut cache = self.cache.borrow_mut();
        let cached = cache.iter().position(|&(cached, _)| cached == number);
        let (_, block) = match cached.and_then(|position| cache.remove(position)) {
            Some(cached) => cached,
            None => {
                let mut block = Vec::new();
                self.read_block(number, checksums[number], &mut block)?;
                (number, block)
            }
        };
        piece.clear();
        make_room(piece, len)?;
        piece.extend_from_slice(&block[skipped..][..len]);
        cache.truncate(CACHED_BLOCKS - 1);
        cache.push_front((number, block));
        Ok(())
    }

    /// The file's first `len` bytes, of which it has that many.
    fn read_start(&self, len: u64) -> Fallible<Vec<u8>> {
        let (mut bytes, mut piece) = (Vec::new(), Vec::new());
        let refused = |_| Error::out_of_memory(&format!("{len} bytes of a file"));
        bytes.try_reserve_exact(len as usize).map_err(refused)?;
        while (bytes.len() as u64) < len {
            self.read_piece(bytes.len() as u64, len, &mut piece)?;
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes)
    }

    pub(crate) fn read_all(&self) -> Fallible<Vec<u8>> {
        self.read_start(self.source.len())
    }

    /// Checks the blocks whose numbers are `chosen`. A file with no checksums of blocks is checked whole.
    pub(crate) fn check(&self, chosen: impl Fn(usize) -> bool) -> Fallible<()> {
        let Checksums::OfBlocks(checksums) = self.checksums else {
            let tensors = self.tensors()?;
            let mut all = tensors.header.tensors.iter();
            return all.try_for_each(|(name, stored)| tensors.elements(name, stored)?.check());
        };
        let mut block = Vec::new();
        let mut chosen = (0..).zip(checksums).filter(|&(number, _)| chosen(number));
        chosen.try_for_each(|(number, &checksum)| self.read_block(number, checksum, &mut block))
    }

    /// Makes later reads go to the disk, where damage may lie under a sound copy in memory.
    pub(crate) fn forget_cached_blocks(&self, numbers: impl Iterator<Item = usize>) {
        numbers.for_each(|number| {
            self.source
                .forget_cached(number as u64 * BLOCK_BYTES as u64, BLOCK_BYTES)
        });
    }

    /// Reads the header of a safetensors file.
    pub(crate) fn tensors(&self) -> Fallible<Tensors<'_>> {
        let (options, mut length) = (Options::new(), [0; WORD]);
        let word = self.read_start(self.source.len().min(WORD as u64))?;
        length[..word.len()].copy_from_slice(&word);
        let length = u64::from_le_bytes(length);
        let fits = options.limits.check_header(length).is_ok()
            && WORD as u64 + length <= self.source.len();
        let header = fits
            .then(|| self.read_start(WORD as u64 + length))
            .transpose()?;
        let is_listed = |header: Vec<u8>| match self.checksums {
            Checksums::OfBlocks(_) => true,
            Checksums::OfHeader(checksum) => XxHash3_64::oneshot(&header) == checksum,
        };
        if !header.is_some_and(is_listed) {
            refuse!("its header is not the one that the manifest lists, so it is {NOT_OURS}");
        }
        let header = safetensors::read(&self.source, &options)?;
        Ok(Tensors { file: self, header })
    }
}

/// The tensors of a listed file.
pub(crate) struct Tensors<'a> {
    file: &'a Listed<'a>,
    header: Header,
}

impl Tensors<'_> {
    /// The tensor `name`, which has rows of the shape `row`: so many of them, if `rows` is given.
    pub(crate) fn tensor(
        &self,
        name: &str,
        dtype: DType,
        rows: Option<usize>,
        row: &[usize],
    ) -> Fallible<Elements<'_>> {
        let Some((name, stored)) = self.header.tensors.get_key_value(name) else {
            refuse!("it has no tensor `{name}`");
        };
        let fits = |layout: &Layout| {
            layout.dtype == dtype
                && (layout.shape.split_first())
                    .is_some_and(|(&len, rest)| rest == row && rows.is_none_or(|rows| rows == len))
        };
        if !stored.described.as_ref().is_ok_and(fits) {
            refuse!("tensor `{name}` lacks the type and shape that its table calls for");
        }
        self.elements(name, stored)
    }

    fn elements<'b>(&'b self, name: &'b str, stored: &Stored) -> Fallible<Elements<'b>> {
        let needs_checksum = matches!(self.file.checksums, Checksums::OfHeader(_));
        let layout = stored.described.as_ref().ok();
        let Some(layout) = layout.filter(|_| stored.checksum.is_some() || !needs_checksum) else {
            refuse!("tensor `{name}` lacks a checksum or a known type");
        };
        Ok(Elements {
            name,
            file: self.file,
            at: stored.at,
            width: layout.width,
            len: layout.bytes(),
            loaded: 0,
            checksum: stored.checksum.filter(|_| needs_checksum),
            piece: Vec::new(),
            taken: 0,
        })
    }

    /// All of the vector `name`.
    pub(crate) fn vector<T: Pod>(
        &self,
        name: &str,
        dtype: DType,
        len: Option<usize>,
    ) -> Fallible<Vec<T>> {
        let mut elements = self.tensor(name, dtype, len, &[])?;
        let refused = |()| Fault::Complete(Error::out_of_memory(&format!("tensor `{name}`")));
        let len = elements.len as usize / size_of::<T>();
        let mut vector = bytemuck::try_zeroed_vec(len).map_err(refused)?;
        elements.read(bytemuck::cast_slice_mut(&mut vector))?;
        Ok(vector)
    }
}

/// Reads a tensor's elements in order.
pub(crate) struct Elements<'a> {
    name: &'a str,
    file: &'a Listed<'a>,
    /// The tensor's position in the file.
    at: u64,
    width: usize,
    len: u64,
    loaded: u64,
    /// In a file with no checksums of blocks, what the pieces that have not been loaded must add up
    /// to. Such a tensor is verified only as its last piece is loaded.
    checksum: Option<u64>,
    piece: Vec<u8>,
    taken: usize,
}

impl Elements<'_> {
    /// Fills `out` with the next bytes, of which there must be that many.
    #[inline]
    pub(crate) fn read(&mut self, mut out: &mut [u8]) -> Fallible<()> {
        loop {
            let left = &self.piece[self.taken..];
            if let Some(bytes) = left.get(..out.len()) {
                out.copy_from_slice(bytes);
                self.taken += out.len();
                return Ok(());
            }
            out.split_off_mut(..left.len())
                .expect("it is longer")
                .copy_from_slice(left);
            self.load()?;
        }
    }

    fn check(mut self) -> Fallible<()> {
        while self.loaded < self.len {
            self.load()?;
        }
        Ok(())
    }

    fn load(&mut self) -> Fallible<()> {
        assert!(self.loaded < self.len, "a read past the end of a tensor");
        (self.file).read_piece(self.at + self.loaded, self.at + self.len, &mut self.piece)?;
        if let Some(checksum) = &mut self.checksum {
            *checksum = checksum.wrapping_sub(checksums::of_elements(self.loaded, &self.piece));
        }
        (self.loaded, self.taken) = (self.loaded + self.piece.len() as u64, 0);
        if self.loaded == self.len && self.checksum.is_some_and(|rest| rest != 0) {
            refuse!(
                "tensor `{}` does not match its checksum, so the file is damaged",
                self.name
            );
        }
        reorder(&mut self.piece, self.width, false);
        Ok(())
    }
}
