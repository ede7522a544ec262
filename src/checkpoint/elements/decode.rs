//! Turns a file's bytes into a tensor.
//!
//! Bytes are read straight into the vector that the tensor will own, so alignment in the file does
//! not matter, and numbers in row-major order are never copied.

use bytemuck::Pod;
use ndarray::{ArrayD, ShapeBuilder};

use super::layout::{CHARACTER_BYTES, Layout, reorder};
use crate::checkpoint::fault::{Fallible, Fault, refuse};
use crate::tensor::{Element, Tensor, match_dtype};

/// The memory of a tensor that is being read.
pub(crate) trait Buffer: Send {
    fn bytes(&mut self) -> &mut [u8];
    fn finish(self: Box<Self>, layout: &Layout) -> Fallible<Tensor>;
}

pub(crate) fn allocate(layout: &Layout) -> Fallible<Box<dyn Buffer>> {
    match_dtype!(layout.dtype, {
        number T => Words::allocate(layout, |numbers: Vec<T>, _| Ok(numbers)),
        bool => Words::allocate(layout, flags),
        text => Words::allocate(layout, texts),
    })
}

type Convert<W, T> = fn(Vec<W>, &Layout) -> Fallible<Vec<T>>;

/// Words for which every pattern of bits is valid, and the way from them to elements.
struct Words<W, T> {
    words: Vec<W>,
    convert: Convert<W, T>,
}

impl<W: Pod + Send, T: Element> Words<W, T> {
    fn allocate(layout: &Layout, convert: Convert<W, T>) -> Fallible<Box<dyn Buffer>> {
        let bytes = layout.bytes();
        let Ok(words) = bytemuck::try_zeroed_vec(bytes as usize / size_of::<W>()) else {
            return Err(Fault::Memory(format!("{bytes} bytes")));
        };
        Ok(Box::new(Self { words, convert }))
    }
}

impl<W: Pod + Send, T: Element> Buffer for Words<W, T> {
    fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.words)
    }

    fn finish(mut self: Box<Self>, layout: &Layout) -> Fallible<Tensor> {
        reorder(self.bytes(), size_of::<W>(), layout.big_endian);
        let elements = (self.convert)(self.words, layout)?;
        let shape = layout.shape.as_slice().set_f(layout.column_major);
        let array = ArrayD::from_shape_vec(shape, elements).expect("the layout's size was checked");
        if array.is_standard_layout() {
            return Ok(array.into());
        }
        Ok(array.view().into())
    }
}

/// As in NumPy, any byte but zero is true.
fn flags(bytes: Vec<u8>, _: &Layout) -> Fallible<Vec<bool>> {
    Ok(bytes.into_iter().map(|byte| byte != 0).collect())
}

fn texts(codes: Vec<u32>, layout: &Layout) -> Fallible<Vec<String>> {
    let character = |&code: &u32| match char::from_u32(code) {
        Some(character) => Ok(character),
        None => refuse!("its text has the code {code:#x}, which is not a Unicode character"),
    };
    let text = |padded: &[u32]| {
        let padding = padded.iter().rev().take_while(|&&code| code == 0).count();
        padded[..padded.len() - padding]
            .iter()
            .map(character)
            .collect()
    };
    (codes.chunks(layout.width / CHARACTER_BYTES).map(text)).collect()
}
