//! The safetensors format: a header's length, the header, and the elements with no gaps. The
//! header is a JSON object that gives each tensor's type, shape and place.
//!
//! The safetensors crate's reader needs the whole file in memory and refuses a type that is newer
//! than itself, and its writer puts metadata in hash order. So it serves only as the tests' peer.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Seek, Write};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::checksums::{self, BLOCK_BYTES, Digest, MAX_ADDED_KEYS};
use super::json::{self, Repeats};
use crate::checkpoint::elements::encode::{self, Item, Out};
use crate::checkpoint::elements::layout::{Described, Layout, Unsupported};
use crate::checkpoint::fault::{Fallible, Fault, refuse};
use crate::checkpoint::options::{Limits, Metadata, Options};
use crate::checkpoint::source::{Source, check_length, read_header};
use crate::tensor::DType;

const METADATA: &str = "__metadata__";

/// The size of the header's length, and the multiple to which the header is padded.
pub(crate) const WORD: usize = 8;

const TYPES: [(DType, &str); 18] = [
    (DType::F16, "F16"),
    (DType::BF16, "BF16"),
    (DType::F32, "F32"),
    (DType::F64, "F64"),
    (DType::I8, "I8"),
    (DType::I16, "I16"),
    (DType::I32, "I32"),
    (DType::I64, "I64"),
    (DType::U8, "U8"),
    (DType::U16, "U16"),
    (DType::U32, "U32"),
    (DType::U64, "U64"),
    (DType::Bool, "BOOL"),
    (DType::F8E4M3, "F8_E4M3"),
    (DType::F8E5M2, "F8_E5M2"),
    (DType::F8E8M0, "F8_E8M0"),
    (DType::F8E4M3Fnuz, "F8_E4M3FNUZ"),
    (DType::F8E5M2Fnuz, "F8_E5M2FNUZ"),
];

/// One tensor's member of the header.
#[derive(Deserialize, Serialize)]
struct Entry<Text, Shape> {
    dtype: Text,
    shape: Shape,
    data_offsets: (u64, u64),
}

pub(crate) struct Header {
    pub(crate) metadata: Metadata,
    pub(crate) tensors: BTreeMap<String, Stored>,
}

pub(crate) struct Stored {
    pub(crate) described: Described,
    /// The position in the file.
    pub(crate) at: u64,
    bytes: u64,
    pub(crate) checksum: Option<u64>,
}

pub(crate) fn read(source: &Source, options: &Options) -> Fallible<Header> {
    let limits = options.limits;
    let length = read_header(source.at(0), WORD as u64)?;
    let length = u64::from_le_bytes(length.try_into().expect("a word was read"));
    limits.check_header(length)?;
    let text = source.read_header(WORD as u64, length)?;
    let start = WORD as u64 + length;

    let damaged = |cause| Fault::Refused(format!("its safetensors header is damaged: {cause}"));
    if let Some(count) = json::count_above(&text, limits.tensors).map_err(damaged)? {
        limits.check_tensors(count.members - u64::from(count.has_metadata))?;
    }
    let mut members = json::members(&text, Repeats::AllowedIfEqual).map_err(damaged)?;
    let mut metadata = read_metadata(members.remove(METADATA), limits)?;

    let (mut tensors, mut list) = (BTreeMap::new(), Digest::new());
    for (name, entry) in members {
        let entry = parse_entry(entry, limits).map_err(|fault| fault.in_tensor(&name))?;
        list.tensor(&name, &entry.dtype, &entry.shape);
        let stored = locate(entry, start).map_err(|fault| fault.in_tensor(&name))?;
        tensors.insert(name, stored);
    }
    check_length(end(&tensors, start)?, source.len())?;

    if !options.skip_checksums {
        let recorded = checksums::verify(&metadata, &list, tensors.len())?;
        for (stored, checksum) in tensors.values_mut().zip(recorded.unwrap_or_default()) {
            stored.checksum = Some(checksum);
        }
    }
    checksums::remove_added_format(&mut metadata);
    Ok(Header { metadata, tensors })
}

fn read_metadata(text: Option<&RawValue>, limits: Limits) -> Fallible<Metadata> {
    let Some(text) = text.map(RawValue::get).filter(|&text| text != "null") else {
        return Ok(Metadata::new());
    };
    // The exact number is checked once reserved keys are gone.
    let limit = limits.metadata_keys.saturating_add(MAX_ADDED_KEYS);
    let not_text = |cause| Fault::Refused(format!("its metadata is not all text: {cause}"));
    if let Some(count) = json::count_above(text.as_bytes(), limit).map_err(not_text)? {
        limits.check_metadata_keys(count.members)?;
    }
    serde_json::from_str(text).map_err(not_text)
}

fn parse_entry(text: &RawValue, limits: Limits) -> Fallible<Entry<String, Vec<usize>>> {
    let damaged = |cause| Fault::Refused(format!("its entry in the header is damaged: {cause}"));
    let entry: Entry<String, &RawValue> = serde_json::from_str(text.get()).map_err(damaged)?;
    let shape = entry.shape.get();
    let is_scalar = !shape.contains(|character: char| character.is_ascii_digit());
    limits.check_axes((shape.split(',').count() - usize::from(is_scalar)) as u64)?;
    Ok(Entry {
        dtype: entry.dtype,
        shape: serde_json::from_str(shape).map_err(damaged)?,
        data_offsets: entry.data_offsets,
    })
}

fn locate(entry: Entry<String, Vec<usize>>, start: u64) -> Fallible<Stored> {
    let Entry {
        dtype,
        shape,
        data_offsets: (from, to),
    } = entry;
    let described = match TYPES.iter().find(|&&(_, name)| name == dtype) {
        Some(&(dtype, _)) => Ok(Layout::new(
            dtype,
            shape,
            dtype.size().expect("it is not text"),
        )?),
        None => Err(Unsupported { dtype, shape }),
    };
    let bytes = match (&described, to.checked_sub(from)) {
        (Ok(layout), span) if span != Some(layout.bytes()) => {
            let (dtype, shape, bytes) = (layout.dtype, &layout.shape, layout.bytes());
            refuse!(
                "{dtype} of shape {shape:?} takes {bytes} bytes, but it lies from {from} to {to}"
            )
        }
        (_, Some(bytes)) => bytes,
        (_, None) => refuse!("it lies from {from} to {to}"),
    };
    Ok(Stored {
        described,
        at: start.saturating_add(from),
        bytes,
        checksum: None,
    })
}

/// Where the tensors end, if they follow one another from `start`, as the format requires.
fn end(tensors: &BTreeMap<String, Stored>, start: u64) -> Fallible<u64> {
    let spans = tensors.iter().map(|(name, of)| (of.at, of.bytes, name));
    let mut spans = Vec::from_iter(spans);
    spans.sort_unstable();
    spans.into_iter().try_fold(start, |end, (at, bytes, name)| {
        if at != end {
            refuse!("tensor `{name}` starts at byte {at}, and what is before it ends at {end}");
        }
        Ok(end.saturating_add(bytes))
    })
}

/// A file that has been checked and laid out, and is yet to be written.
pub(crate) struct Plan<'a> {
    options: &'a Options,
    /// The tensors' positions as they were given, in the order of the file.
    order: Vec<usize>,
    entries: BTreeMap<&'a str, Entry<&'static str, &'a [usize]>>,
    /// The header with zeros for the elements' checksums, which are not known yet.
    provisional: Vec<u8>,
}

impl<'a> Plan<'a> {
    /// `items` are in the order of their names.
    pub(crate) fn new(items: &'a [Item<'a>], options: &'a Options) -> Fallible<Self> {
        let tensors = items.iter().map(|item| (item.name, &item.layout));
        Self::of_layouts(&Vec::from_iter(tensors), options)
    }

    /// If the file is to have checksums, `tensors` are in the order of their names.
    pub(crate) fn of_layouts(
        tensors: &[(&'a str, &'a Layout)],
        options: &'a Options,
    ) -> Fallible<Self> {
        // The widest types go first, so that every tensor is aligned for readers that map the file.
        let mut order = Vec::from_iter(0..tensors.len());
        order.sort_by_key(|&position| Reverse(tensors[position].1.width));
        let (mut entries, mut end) = (BTreeMap::new(), 0);
        for (name, layout) in order.iter().map(|&position| tensors[position]) {
            let entry = entry(name, layout, end).map_err(|fault| fault.in_tensor(name))?;
            end = entry.data_offsets.1;
            entries.insert(name, entry);
        }

        let mut plan = Self {
            options,
            order,
            entries,
            provisional: Vec::new(),
        };
        plan.provisional = plan.header(&vec![0; tensors.len()]);
        (options.limits).check_header((plan.provisional.len() - WORD) as u64)?;
        Ok(plan)
    }

    /// The header and its length, which does not depend on the values in `elements`.
    fn header(&self, elements: &[u64]) -> Vec<u8> {
        #[derive(Serialize)]
        struct Written<'a, Entries> {
            #[serde(rename = "__metadata__", skip_serializing_if = "Metadata::is_empty")]
            metadata: &'a Metadata,
            #[serde(flatten)]
            entries: Entries,
        }

        let signed = (!self.options.skip_checksums).then(|| {
            let mut list = Digest::new();
            (self.entries.iter()).for_each(|(name, of)| list.tensor(name, of.dtype, of.shape));
            checksums::sign(&self.options.metadata, &list, elements)
        });
        let metadata = signed.as_ref().unwrap_or(&self.options.metadata);
        let entries = &self.entries;
        let mut text = serde_json::to_vec(&Written { metadata, entries }).expect("keys are text");
        text.resize(text.len().next_multiple_of(WORD), b' ');
        [&(text.len() as u64).to_le_bytes()[..], &text].concat()
    }

    /// Writes the file, and returns a hash of all that is in it. `encode` gives the elements of the tensor
    /// at a position, in pieces of which all but the last are whole blocks.
    pub(crate) fn write(
        &self,
        encode: impl FnMut(usize, Out<'_>) -> Fallible<()>,
        mut out: impl Write + Seek,
    ) -> Fallible<u64> {
        out.write_all(&self.provisional)?;
        let elements = self.write_and_sum(encode, &mut out)?;
        out.rewind()?;
        out.write_all(&self.header(&elements))?;

        let mut whole = Digest::new();
        whole.text(&self.provisional);
        elements.into_iter().for_each(|sum| whole.number(sum));
        Ok(whole.finish())
    }

    /// Writes the file from front to back. If the header has checksums, `encode` runs twice for each tensor.
    pub(crate) fn write_forwards(
        &self,
        mut encode: impl FnMut(usize, Out<'_>) -> Fallible<()>,
        out: &mut dyn Write,
    ) -> Fallible<()> {
        match self.options.skip_checksums {
            true => out.write_all(&self.provisional)?,
            false => out.write_all(&self.header(&self.write_and_sum(&mut encode, io::sink())?))?,
        }
        let mut positions = self.order.iter();
        positions.try_for_each(|&position| encode(position, &mut |piece| out.write_all(piece)))
    }

    /// Writes the elements of all tensors, and returns their checksums.
    fn write_and_sum(
        &self,
        mut encode: impl FnMut(usize, Out<'_>) -> Fallible<()>,
        mut out: impl Write,
    ) -> Fallible<Vec<u64>> {
        const { assert!(encode::PIECE_BYTES.is_multiple_of(BLOCK_BYTES)) };
        let mut elements = vec![0_u64; self.order.len()];
        for &position in &self.order {
            let (sum, mut offset) = (&mut elements[position], 0);
            encode(position, &mut |piece| {
                // A block at a time, so that the write finds it in the cache.
                piece.chunks(BLOCK_BYTES).try_for_each(|block| {
                    *sum = sum.wrapping_add(checksums::of_elements(offset, block));
                    offset += block.len() as u64;
                    out.write_all(block)
                })
            })?;
        }
        Ok(elements)
    }
}

fn entry<'a>(
    name: &str,
    layout: &'a Layout,
    from: u64,
) -> Fallible<Entry<&'static str, &'a [usize]>> {
    if name == METADATA {
        refuse!("safetensors reserves that name");
    }
    let Some(&(_, dtype)) = TYPES.iter().find(|&&(ours, _)| ours == layout.dtype) else {
        refuse!("safetensors has no type for text; save it as .npz, or put it in the metadata");
    };
    Ok(Entry {
        dtype,
        shape: &layout.shape,
        data_offsets: (from, from + layout.bytes()),
    })
}
