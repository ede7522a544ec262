//! Safetensors files whose tensors are never whole in memory, and which a manifest vouches for.
//!
//! A file's header has the checksums of its elements. So the header's own hash stands for the whole file,
//! and still lets a reader skip tensors.

use std::io::{self, Read, Seek, Write};
use std::path::Path;

use bytemuck::Pod;
use twox_hash::XxHash3_64;

use super::checksums::{self, BLOCK_BYTES};
use super::safetensors::{self, Header, Plan, WORD, Written};
use crate::checkpoint::elements::encode::{Encoder, Item, Out};
use crate::checkpoint::elements::layout::{Layout, reorder};
use crate::checkpoint::fault::{Fallible, Fault, refuse};
use crate::checkpoint::options::Options;
use crate::checkpoint::source::Source;
use crate::error::Error;
use crate::holder::Snapshot;
use crate::tensor::DType;

/// What a manifest says of a file.
#[derive(Clone, Copy)]
pub(crate) struct Fingerprint {
    pub(crate) bytes: u64,
    pub(crate) header_hash: u64,
}

impl From<Written> for Fingerprint {
    fn from(Written { bytes, header, .. }: Written) -> Self {
        let header_hash = XxHash3_64::oneshot(&header);
        Self { bytes, header_hash }
    }
}

/// A tensor of numbers that is to be written, and what appends its elements in order.
pub(crate) struct Streamed<'a> {
    pub(crate) name: &'static str,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) fill: &'a dyn Fn(&mut Appender<'_>) -> Fallible<()>,
}

/// `tensors` are in the order of their names.
pub(crate) fn write(tensors: &[Streamed<'_>], out: impl Write + Seek) -> Fallible<Fingerprint> {
    let layout = |of: &Streamed<'_>| Layout::new(of.dtype, of.shape.clone(), width(of.dtype));
    let layouts = tensors.iter().map(layout).collect::<Fallible<Vec<_>>>()?;
    let named = Vec::from_iter(tensors.iter().map(|tensor| tensor.name).zip(&layouts));
    let mut block = Vec::new();
    let encode = |position: usize, out: Out<'_>| {
        let (block, width) = (&mut block, layouts[position].width);
        let mut appender = Appender { block, width, out };
        (tensors[position].fill)(&mut appender)?;
        Ok(appender.flush(appender.block.len())?)
    };
    Ok(Plan::of_layouts(&named, &Options::new())?
        .write(encode, out)?
        .into())
}

/// Writes tensors that are in memory.
pub(crate) fn write_snapshot(snapshot: &Snapshot, out: impl Write + Seek) -> Fallible<Fingerprint> {
    let options = &Options::new();
    let items = snapshot
        .iter()
        .map(|(name, tensor)| Item::new(name, tensor, options));
    let items = &items.collect::<Fallible<Vec<_>>>()?;
    options.limits.check_tensors(items.len() as u64)?;
    let mut encoder = Encoder::start(items, options)?;
    let encode = |position, out: Out<'_>| encoder.write(&items[position], out);
    Ok(Plan::new(items, options)?.write(encode, out)?.into())
}

fn width(dtype: DType) -> usize {
    dtype.size().expect("it is not text")
}

/// Gathers a tensor's elements into blocks.
pub(crate) struct Appender<'a> {
    block: &'a mut Vec<u8>,
    width: usize,
    out: Out<'a>,
}

impl Appender<'_> {
    #[inline]
    pub(crate) fn append<T: Pod>(&mut self, elements: &[T]) -> io::Result<()> {
        self.block.extend_from_slice(bytemuck::cast_slice(elements));
        match self.block.len() {
            ..BLOCK_BYTES => Ok(()),
            len => self.flush(len - len % BLOCK_BYTES),
        }
    }

    fn flush(&mut self, len: usize) -> io::Result<()> {
        reorder(&mut self.block[..len], self.width, false);
        (self.out)(&self.block[..len])?;
        self.block.drain(..len);
        Ok(())
    }
}

/// A file that is the one its manifest lists, as far as its length and its header show.
pub(crate) struct Listed {
    source: Source,
    header: Header,
}

impl Listed {
    pub(crate) fn open(path: &Path, listed: Fingerprint) -> Fallible<Self> {
        let (source, options) = (Source::open(path)?, Options::new());
        let (bytes, expected) = (source.len(), listed.bytes);
        if bytes != expected {
            refuse!("it has {bytes} bytes and the manifest says {expected}, so it is {NOT_OURS}");
        }
        let length = source.read_header(0, WORD as u64)?;
        let length = u64::from_le_bytes(length.try_into().expect("a word was read"));
        let fits = length < bytes && options.limits.check_header(length).is_ok();
        let header = fits
            .then(|| source.read_header(0, WORD as u64 + length))
            .transpose()?;
        if header.is_none_or(|header| XxHash3_64::oneshot(&header) != listed.header_hash) {
            refuse!("it does not match its checksum in the manifest, so it is {NOT_OURS}");
        }
        let header = safetensors::read(&source, &options)?;
        Ok(Self { source, header })
    }

    /// The tensor `name`, which has rows of the shape `row`: so many of them, if `rows` is given.
    pub(crate) fn tensor(
        &self,
        name: &'static str,
        dtype: DType,
        rows: Option<usize>,
        row: &[usize],
    ) -> Fallible<Elements> {
        let Some(stored) = self.header.tensors.get(name) else {
            refuse!("it has no tensor `{name}`");
        };
        let fits = |layout: &&Layout| {
            layout.dtype == dtype
                && (layout.shape.split_first())
                    .is_some_and(|(&len, rest)| rest == row && rows.is_none_or(|rows| rows == len))
        };
        let (Some(layout), Some(checksum)) =
            (stored.described.as_ref().ok().filter(fits), stored.checksum)
        else {
            refuse!(
                "tensor `{name}` lacks a checksum, or the type and shape that its table calls for"
            );
        };
        Ok(Elements {
            name,
            source: self.source.at(stored.at),
            width: layout.width,
            len: layout.bytes(),
            loaded: 0,
            checksum,
            block: Vec::new(),
            taken: 0,
        })
    }

    /// All of the vector `name`.
    pub(crate) fn vector<T: Pod>(
        &self,
        name: &'static str,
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

const NOT_OURS: &str = "damaged, or from another save";

/// Reads a tensor's elements in order. They are verified only as the last block is loaded.
pub(crate) struct Elements {
    name: &'static str,
    source: Source,
    width: usize,
    len: u64,
    loaded: u64,
    /// What the blocks that have not been loaded must add up to.
    checksum: u64,
    block: Vec<u8>,
    taken: usize,
}

impl Elements {
    /// Fills `out` with the next bytes, of which there must be that many.
    #[inline]
    pub(crate) fn read(&mut self, mut out: &mut [u8]) -> Fallible<()> {
        loop {
            let left = &self.block[self.taken..];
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

    fn load(&mut self) -> Fallible<()> {
        assert!(self.loaded < self.len, "a read past the end of a tensor");
        self.block
            .resize((self.len - self.loaded).min(BLOCK_BYTES as u64) as usize, 0);
        self.source.read_exact(&mut self.block)?;
        self.checksum = self
            .checksum
            .wrapping_sub(checksums::of_elements(self.loaded, &self.block));
        (self.loaded, self.taken) = (self.loaded + self.block.len() as u64, 0);
        if self.loaded == self.len && self.checksum != 0 {
            refuse!(
                "tensor `{}` does not match its checksum, so the file is damaged",
                self.name
            );
        }
        reorder(&mut self.block, self.width, false);
        Ok(())
    }
}
