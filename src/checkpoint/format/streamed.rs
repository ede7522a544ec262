//! Writes safetensors files from front to back, of tensors that need never be whole in memory.

use std::io::{self, Write};

use bytemuck::Pod;

use super::checksums::BLOCK_BYTES;
use super::listed::make_room;
use super::safetensors::Plan;
use crate::checkpoint::elements::encode::{Encoder, Item, Out};
use crate::checkpoint::elements::layout::{Layout, reorder};
use crate::checkpoint::fault::Fallible;
use crate::checkpoint::options::Options;
use crate::holder::Snapshot;
use crate::tensor::DType;

/// A tensor of numbers that is to be written, and what appends its elements in order.
pub(crate) struct Streamed<'a> {
    pub(crate) name: String,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) fill: Fill<'a>,
}

pub(crate) type Fill<'a> = Box<dyn Fn(&mut Appender<'_>) -> Fallible<()> + 'a>;

/// Unless `options` skip the checksums, `tensors` are in the order of their names, and each is filled twice.
pub(crate) fn write(
    tensors: &[Streamed<'_>],
    options: &Options,
    out: &mut dyn Write,
) -> Fallible<()> {
    let layout = |of: &Streamed<'_>| Layout::new(of.dtype, of.shape.clone(), width(of.dtype));
    let layouts = tensors.iter().map(layout).collect::<Fallible<Vec<_>>>()?;
    let named = Vec::from_iter(tensors.iter().map(|tensor| &*tensor.name).zip(&layouts));
    let mut block = Vec::new();
    let encode = |position: usize, out: Out<'_>| {
        let (block, width) = (&mut block, layouts[position].width);
        make_room(
            block,
            layouts[position].bytes().min(BLOCK_BYTES as u64) as usize,
        )?;
        let mut appender = Appender { block, width, out };
        (tensors[position].fill)(&mut appender)?;
        Ok(appender.flush()?)
    };
    Plan::of_layouts(&named, options)?.write_forwards(encode, out)
}

/// Writes tensors that are in memory.
pub(crate) fn write_snapshot(
    snapshot: &Snapshot,
    options: &Options,
    out: &mut dyn Write,
) -> Fallible<()> {
    let items = snapshot
        .iter()
        .map(|(name, tensor)| Item::new(name, tensor, options));
    let items = &items.collect::<Fallible<Vec<_>>>()?;
    options.limits.check_tensors(items.len() as u64)?;
    let mut encoder = Encoder::start(items, options)?;
    let encode = |position, out: Out<'_>| encoder.write(&items[position], out);
    Plan::new(items, options)?.write_forwards(encode, out)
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
        let mut bytes: &[u8] = bytemuck::cast_slice(elements);
        // The block never outgrows the room that was made for it, so this allocates nothing.
        while let Some(last) = bytes.split_off(..BLOCK_BYTES - self.block.len()) {
            self.block.extend_from_slice(last);
            self.flush()?;
        }
        self.block.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        reorder(self.block, self.width, false);
        (self.out)(self.block)?;
        self.block.clear();
        Ok(())
    }
}
