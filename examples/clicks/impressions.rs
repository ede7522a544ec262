//! Impressions, and the layout in which Criteo publishes them.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use bstr::ByteSlice;
use csv::{ByteRecord, ReaderBuilder};

pub const INTEGERS: usize = 13;
pub const FEATURES: usize = INTEGERS + 26;

/// The id of an empty field. That a value is missing says something, so it has a row like any other.
pub const MISSING: u64 = u64::MAX;

/// An advertisement that was shown.
#[derive(Debug, PartialEq)]
pub struct Impression {
    pub clicked: bool,
    /// An id for each feature, with the integers first.
    pub ids: [u64; FEATURES],
}

/// Criteo's name for a feature: `I1` to `I13`, and then `C1` to `C26`.
pub fn name(feature: usize) -> String {
    match feature.checked_sub(INTEGERS) {
        None => format!("I{}", feature + 1),
        Some(category) => format!("C{}", category + 1),
    }
}

/// The id of an integer. Integers share one if they have the same sign and the same three leading bits
/// in the same places, so there are four ids for each doubling.
pub fn bucket(value: i64) -> u64 {
    let size = value.unsigned_abs();
    let dropped = (size | 4).ilog2() - 2;
    2 * (4 * u64::from(dropped) + (size >> dropped)) + u64::from(value < 0)
}

/// Reads at most `limit` impressions. Empty lines are skipped.
pub fn read(file: impl Read, limit: usize) -> Result<Vec<Impression>> {
    let mut reader = ReaderBuilder::new()
        .delimiter(b'\t')
        .has_headers(false)
        .quoting(false)
        .flexible(true)
        // The crate counts the line of a record before it skips empty lines, and the `\n` of a `\r\n`.
        // So a line ends only at `\n` here, and its number is taken from where the record ends.
        .terminator(csv::Terminator::Any(b'\n'))
        .from_reader(file.chain(&b"\n"[..]));
    let (mut impressions, mut record) = (Vec::new(), ByteRecord::new());
    while impressions.len() < limit && reader.read_byte_record(&mut record)? {
        if record.len() > 1 || !record.as_slice().trim_ascii().is_empty() {
            let line = reader.position().line() - 1;
            impressions.push(parse(&record).with_context(|| format!("line {line}"))?);
        }
    }
    Ok(impressions)
}

fn parse(record: &ByteRecord) -> Result<Impression> {
    ensure!(
        !record.as_slice().starts_with(b"\x1f\x8b"),
        "the file is compressed; unpack it with gunzip"
    );
    ensure!(
        record.len() == 1 + FEATURES,
        "expected 40 fields between tabs (a label, 13 integers and 26 categories), and found {}",
        record.len()
    );
    let clicked = match record[0].trim_ascii() {
        b"0" => false,
        b"1" => true,
        label => bail!("the label must be 0 or 1, not {:?}", label.as_bstr()),
    };
    let mut ids = [MISSING; FEATURES];
    for (feature, field) in record.iter().skip(1).map(<[u8]>::trim_ascii).enumerate() {
        if field.is_empty() {
            continue;
        }
        let text = field.to_str_lossy();
        let (id, kind) = if feature < INTEGERS {
            (text.parse().map(bucket), "an integer")
        } else {
            (
                u32::from_str_radix(&text, 16).map(u64::from),
                "a hexadecimal number of 32 bits",
            )
        };
        ids[feature] =
            id.with_context(|| format!("{} must be {kind}, not {text:?}", name(feature)))?;
    }
    Ok(Impression { clicked, ids })
}
