//! NumPy's format for one array: a magic string, a version, a header's length, the header, and
//! the elements. The header is a Python literal such as
//! `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
//!
//! The header is parsed as JSON, after a few changes of spelling. The `npyz` crate does not fit: it
//! refuses headers that NumPy reads, such as Python 2's, and its time grows exponentially with nested
//! brackets, so a header of a hundred bytes could stall a load.

use std::io::Read;

use serde::Deserialize;

use crate::checkpoint::elements::encode::Item;
use crate::checkpoint::elements::layout::{CHARACTER_BYTES, Described, Layout, Unsupported};
use crate::checkpoint::fault::{Fallible, Fault, refuse};
use crate::checkpoint::options::Limits;
use crate::checkpoint::source::{check_length, read_header};
use crate::tensor::DType;

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";

/// What stands for the element type of some other file in an archive.
pub(crate) const NOT_AN_ARRAY: &str = "bytes (it is not a NumPy array)";

/// The most that NumPy reads.
const MAX_AXES: usize = 64;

/// The elements start at a multiple of this.
const ALIGNMENT: usize = 64;

/// A hundred times what NumPy reads by default. Only records need more than two kilobytes.
const MAX_HEADER_BYTES: u64 = 1 << 20;

/// NumPy's spellings of each type but text, whose code is `U` and its length. We write the first.
/// The C types have the sizes that they have on 64-bit Unix.
const CODES: [(DType, &[&str]); 12] = [
    (DType::F16, &["f2", "e", "float16", "half"]),
    (DType::F32, &["f4", "f", "float32", "single"]),
    (DType::F64, &["f8", "d", "float64", "double", "float"]),
    (DType::I8, &["i1", "b", "int8", "byte"]),
    (DType::I16, &["i2", "h", "int16", "short"]),
    (DType::I32, &["i4", "i", "int32", "intc"]),
    (
        DType::I64,
        &[
            "i8", "q", "l", "p", "n", "int64", "longlong", "long", "intp", "int_", "int",
        ],
    ),
    (DType::U8, &["u1", "B", "uint8", "ubyte"]),
    (DType::U16, &["u2", "H", "uint16", "ushort"]),
    (DType::U32, &["u4", "I", "uint32", "uintc"]),
    (
        DType::U64,
        &[
            "u8",
            "Q",
            "L",
            "P",
            "N",
            "uint64",
            "ulonglong",
            "ulong",
            "uintp",
            "uint",
        ],
    ),
    (DType::Bool, &["b1", "?", "bool", "bool_"]),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    descr: String,
    fortran_order: bool,
    shape: Vec<usize>,
}

/// Reads the header of an array that is `len` bytes long in all. Returns where its elements start.
pub(crate) fn read(mut file: impl Read, len: u64, limits: Limits) -> Fallible<(Described, u64)> {
    let opening = read_header(&mut file, len.min(8))?;
    let length_bytes = match opening.strip_prefix(MAGIC) {
        Some([1, 0]) => 2,
        Some([2 | 3, 0]) => 4,
        Some([major, minor]) => refuse!("its npy version is {major}.{minor}, and we read 1 to 3"),
        Some(_) => refuse!("it is truncated: it ends before its npy version"),
        None => {
            let (dtype, shape) = (NOT_AN_ARRAY.into(), vec![len as usize]);
            return Ok((Err(Unsupported { dtype, shape }), 0));
        }
    };
    let length = read_header(&mut file, length_bytes)?;
    let length = (length.iter().rev()).fold(0, |length, &byte| length << 8 | u64::from(byte));
    limits.check_header(length)?;
    if length > MAX_HEADER_BYTES {
        refuse!("its npy header has {length} bytes, and the limit is {MAX_HEADER_BYTES}");
    }

    let described = parse(&read_header(file, length)?, limits)?;
    let start = 8 + length_bytes + length;
    if let Ok(layout) = &described {
        check_length(start + layout.bytes(), len)?;
    }
    Ok((described, start))
}

fn parse(literal: &[u8], limits: Limits) -> Fallible<Described> {
    let json = as_json(literal);
    let shape = json.rsplit_once(r#""shape":"#).map(|(_, rest)| rest);
    let shape = shape
        .and_then(|rest| rest.split_inclusive(']').next())
        .unwrap_or("[]");
    let axes = if shape == "[]" {
        0
    } else {
        shape.split(',').count()
    };
    check_axes(axes)?;
    limits.check_axes(axes as u64)?;

    let damaged = |cause| Fault::Refused(format!("its npy header is damaged: {cause}"));
    if json.contains(r#""descr":["#) {
        let (dtype, shape) = (
            "records".into(),
            serde_json::from_str(shape).map_err(damaged)?,
        );
        return Ok(Err(Unsupported { dtype, shape }));
    }
    let Header {
        descr,
        fortran_order,
        shape,
    } = serde_json::from_str(&json).map_err(damaged)?;
    let code = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(&descr);
    let Some((dtype, width)) = element_type(code) else {
        let dtype = format!("{descr}{}", gloss(code));
        return Ok(Err(Unsupported { dtype, shape }));
    };
    let native = !descr.starts_with(['<', '>']);
    Ok(Ok(Layout {
        big_endian: descr.starts_with('>') || native && cfg!(target_endian = "big"),
        column_major: fortran_order,
        ..Layout::new(dtype, shape, width)?
    }))
}

fn check_axes(axes: usize) -> Fallible<()> {
    if axes > MAX_AXES {
        refuse!("it has over {MAX_AXES} axes, NumPy's limit");
    }
    Ok(())
}

/// Respells a header as JSON. None of the strings in a header that we can take has a space, a
/// bracket or a comma, so this need not know where strings are.
fn as_json(literal: &[u8]) -> String {
    let mut json = String::with_capacity(literal.len());
    for &byte in literal {
        if matches!(byte, b')' | b']' | b'}') && json.ends_with(',') {
            json.pop();
        }
        match byte {
            b'\'' => json.push('"'),
            b'(' => json.push('['),
            b')' => json.push(']'),
            // Python 2 wrote `(2L, 3L)`.
            b'L' if json.ends_with(|last: char| last.is_ascii_digit()) => {}
            _ if byte.is_ascii_whitespace() => {}
            _ => json.push(byte.into()),
        }
    }
    json.replace(":True", ":true").replace(":False", ":false")
}

/// The type that `code` spells, and the bytes of one element.
fn element_type(code: &str) -> Option<(DType, usize)> {
    if let Some(&(dtype, _)) = CODES.iter().find(|(_, codes)| codes.contains(&code)) {
        return Some((dtype, dtype.size()?));
    }
    let characters: std::num::NonZeroUsize = code.strip_prefix('U')?.parse().ok()?;
    Some((
        DType::String,
        characters.get().checked_mul(CHARACTER_BYTES)?,
    ))
}

fn gloss(code: &str) -> &'static str {
    match code.chars().next() {
        Some('O') => " (Python objects in a pickle, which can run code)",
        Some('c' | 'F' | 'D') => " (complex numbers)",
        Some('M' | 'm') => " (times)",
        Some('S') => " (byte strings)",
        Some('V') => " (raw bytes, which is how NumPy saves bfloat16; use safetensors for that)",
        _ => "",
    }
}

/// All that comes before the elements of `item`, in version 1.
pub(crate) fn header(item: &Item<'_>) -> Fallible<Vec<u8>> {
    let Layout { dtype, width, .. } = item.layout;
    let order = if width == 1 { '|' } else { '<' };
    let descr = match CODES.iter().find(|&&(known, _)| known == dtype) {
        Some((_, codes)) => format!("{order}{}", codes[0]),
        None if dtype == DType::String => format!("<U{}", width / CHARACTER_BYTES),
        None => refuse!("NumPy's formats have no {dtype}; save it as safetensors"),
    };
    let mut texts = item.tensor.array::<String>().into_iter().flatten();
    if texts.any(|text| text.ends_with('\0')) {
        refuse!("one of its texts ends in a NUL, which NumPy would take for padding");
    }
    check_axes(item.layout.shape.len())?;
    let shape = match Vec::from_iter(item.layout.shape.iter().map(usize::to_string)) {
        axes if axes.len() == 1 => format!("{},", axes[0]),
        axes => axes.join(", "),
    };

    let literal = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape}), }}");
    let opening = MAGIC.len() + 4;
    let length = (opening + literal.len() + 1).next_multiple_of(ALIGNMENT) - opening;
    let padded = format!("{literal:width$}\n", width = length - 1);
    let length = u16::try_from(length).expect("the number of axes is limited");
    Ok([MAGIC, &[1, 0], &length.to_le_bytes(), padded.as_bytes()].concat())
}
