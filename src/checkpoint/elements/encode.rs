//! Turns a tensor into bytes, a piece at a time, so that a save needs no second copy of it.

use std::{io, iter};

use bytemuck::NoUninit;
use ndarray::ArrayD;

use super::layout::{CHARACTER_BYTES, Layout, reorder};
use crate::checkpoint::fault::Fallible;
use crate::checkpoint::options::Options;
use crate::tensor::{Element, Tensor, match_dtype};

/// The length of every piece of a tensor but the last.
pub(crate) const PIECE_BYTES: usize = 4 << 20;

/// Takes the pieces of a tensor.
pub(crate) type Out<'a> = &'a mut dyn FnMut(&[u8]) -> io::Result<()>;

/// A tensor that is to be saved.
pub(crate) struct Item<'a> {
    pub(crate) name: &'a str,
    pub(crate) tensor: &'a Tensor,
    pub(crate) layout: Layout,
}

impl<'a> Item<'a> {
    pub(crate) fn new(name: &'a str, tensor: &'a Tensor, options: &Options) -> Fallible<Self> {
        options.limits.check_axes(tensor.shape().len() as u64)?;
        let layout = Layout::of(tensor).map_err(|fault| fault.in_tensor(name))?;
        Ok(Self {
            name,
            tensor,
            layout,
        })
    }
}

/// Writes the elements of a save's tensors, and reports its progress.
pub(crate) struct Encoder<'a> {
    options: &'a Options,
    done: u64,
    total: u64,
}

impl<'a> Encoder<'a> {
    pub(crate) fn start(items: &[Item<'_>], options: &'a Options) -> Fallible<Self> {
        let (done, total) = (0, total_bytes(items));
        options.report(done, total)?;
        Ok(Self {
            options,
            done,
            total,
        })
    }

    pub(crate) fn write(&mut self, item: &Item<'_>, out: Out<'_>) -> Fallible<()> {
        let sink = &mut |piece: &[u8]| {
            out(piece)?;
            self.done += piece.len() as u64;
            self.options.report(self.done, self.total)
        };
        match_dtype!(item.layout.dtype, {
            number T => plain(array::<T>(item), sink),
            bool => plain(array::<bool>(item), sink),
            text => gathered(padded(array(item), item.layout.width / CHARACTER_BYTES), sink),
        })
    }
}

pub(crate) fn total_bytes(items: &[Item<'_>]) -> u64 {
    items.iter().map(|item| item.layout.bytes()).sum()
}

type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Fallible<()>;

fn array<'a, T: Element>(item: &Item<'a>) -> &'a ArrayD<T> {
    item.tensor.array().expect("the layout is the tensor's")
}

fn plain<T: NoUninit>(array: &ArrayD<T>, sink: Sink<'_>) -> Fallible<()> {
    match array.as_slice() {
        Some(elements) if cfg!(target_endian = "little") => {
            (bytemuck::cast_slice(elements).chunks(PIECE_BYTES)).try_for_each(sink)
        }
        _ => gathered(array.iter().copied(), sink),
    }
}

fn gathered<W: NoUninit>(mut words: impl Iterator<Item = W>, sink: Sink<'_>) -> Fallible<()> {
    let mut piece = Vec::new();
    loop {
        for word in words.by_ref().take(PIECE_BYTES / size_of::<W>()) {
            piece.extend_from_slice(bytemuck::bytes_of(&word));
        }
        if piece.is_empty() {
            return Ok(());
        }
        reorder(&mut piece, size_of::<W>(), false);
        sink(&piece)?;
        piece.clear();
    }
}

fn padded(texts: &ArrayD<String>, characters: usize) -> impl Iterator<Item = char> {
    (texts.iter()).flat_map(move |text| text.chars().chain(iter::repeat('\0')).take(characters))
}
