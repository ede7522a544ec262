//! Ratings, and reading them from a file.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::{fmt, mem};

use anyhow::{Context, Result, bail, ensure};
use bstr::ByteSlice;
use csv_nose::Sniffer;
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::digest::Digest;
use crate::layout::{self, Layout};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rating {
    pub user: u64,
    pub item: u64,
    pub value: f32,
}

#[derive(Default)]
pub struct Ratings {
    pub all: Vec<Rating>,
    /// How each id was written.
    pub users: HashMap<u64, String>,
    pub items: HashMap<u64, String>,
    /// The header's names of the three columns.
    header: Option<[String; 3]>,
    /// Where a row first takes several lines. Two stray quotes can look just like a long review.
    first_long_row: Option<String>,
}

/// A number is its own id, and any other text is hashed. `007` is text, so it is not `7`.
pub fn id_of(name: &[u8]) -> u64 {
    let plain = matches!(name, [b'1'..=b'9', ..] | [b'0']);
    let number = str::from_utf8(name).ok().and_then(|name| name.parse().ok());
    number
        .filter(|_| plain)
        .unwrap_or_else(|| Digest::of_bytes(name.iter().copied()).into())
}

impl Ratings {
    pub fn read(path: &Path, columns: Option<[usize; 3]>) -> Result<Self> {
        let mut bytes = Vec::new();
        let mut decoder = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(File::open(path)?);
        decoder.read_to_end(&mut bytes)?;
        Self::parse(&bytes, columns)
    }

    pub fn parse(bytes: &[u8], columns: Option<[usize; 3]>) -> Result<Self> {
        let start = bytes[..bytes.len().min(1 << 16)].trim_ascii_start();
        ensure!(!start.is_empty(), "it is empty");
        ensure!(
            !start.contains(&0),
            "it is not plain text; decompress it, or save it as CSV in UTF-8"
        );
        // No CSV library takes MovieLens's `::`, a separator of two bytes.
        let first = start.lines().next().unwrap_or_default();
        let ratings = if first.split_str("::").count() >= 3 {
            Self::of_table(&bytes.replace("::", "\t"), b'\t', columns)
        } else {
            // For columns that spaces align, the sniffer gives a comma that the file does not have.
            let found = Sniffer::new().sniff_bytes(start)?.dialect.delimiter;
            let separator = if start.contains(&found) { found } else { b' ' };
            Self::of_table(bytes, separator, columns)
        };
        ratings.map_err(|error| match start[0] {
            b'{' | b'[' => error.context("it looks like JSON; convert it to CSV"),
            _ => error,
        })
    }

    fn of_table(bytes: &[u8], separator: u8, chosen: Option<[usize; 3]>) -> Result<Self> {
        let mut reader = csv::ReaderBuilder::new();
        let reader = reader.delimiter(separator).has_headers(false);
        let mut reader = reader.flexible(true).from_reader(bytes);
        let (mut ratings, mut record) = (Self::default(), csv::ByteRecord::new());
        let (mut layout, mut title, mut end) = (None, None, 0);
        let mut is_padded = separator == b' ';

        while reader.read_byte_record(&mut record)? {
            let start = mem::replace(&mut end, reader.position().byte() as usize);
            let text = bytes[start..end].trim_ascii_start();
            // The reader's own count stops short of the blank lines before a row.
            let offset = end - text.len();
            let line = move || format!("line {}", line_at(bytes, offset));

            // The reader lets a quote run on through later rows, and reports no error.
            for field in record.iter().filter(|f| f.find_byteset("\r\n").is_some()) {
                let quoted = [b"\"", &*field.replace("\"", "\"\""), b"\""].concat();
                ensure!(
                    text.contains_str(quoted),
                    "{}: a quote is not closed",
                    line()
                );
                ratings.first_long_row.get_or_insert_with(line);
            }

            let mut fields = Vec::from_iter(record.iter().map(<[u8]>::trim_ascii));
            let filled = fields.iter().filter(|field| !field.is_empty()).count();
            if filled == 0 || (layout.is_none() && filled < 3) {
                title = title.or((filled > 0).then_some(line));
                continue;
            }
            // Runs of tabs may align the columns, and NumPy writes `#` before its header.
            is_padded |= layout.is_none() && separator == b'\t' && fields[1].is_empty();
            if is_padded {
                fields.retain(|&field| !field.is_empty() && (layout.is_some() || field != b"#"));
            }
            if let Some(layout) = &layout {
                ratings.add_row(&fields, layout).with_context(line)?;
                continue;
            }
            let first = layout.insert(Layout::of(&fields, chosen).with_context(line)?);
            if first.has_header {
                ratings.header = Some(first.columns.map(|at| fields[at].to_str_lossy().into()));
                title = None;
            } else {
                ratings.add_row(&fields, first).with_context(line)?;
            }
        }
        // With no header below it, a short line may be a broken rating and not a title.
        if let Some(line) = title {
            let (line, separator) = (line(), char::from(separator));
            bail!(
                "{line}: expected a user, an item and a rating, between {separator:?}; if this is a title, remove it"
            );
        }
        ensure!(!ratings.all.is_empty(), "it has no ratings");
        Ok(ratings)
    }

    fn add_row(&mut self, fields: &[&[u8]], layout: &Layout) -> Result<()> {
        let (count, width) = (fields.len(), layout.width);
        ensure!(
            count >= width && fields[width..].iter().all(|field| field.is_empty()),
            "it has {count} columns, and the first row has {width}"
        );
        let [user, item, rating] = layout.columns.map(|column| fields[column]);
        for (what, id) in [("user", user), ("item", item)] {
            ensure!(!id.is_empty(), "the {what} is missing");
            ensure!(
                id.find_byteset("\t\r\n").is_none(),
                "the {what} has a tab or a line break in it, as after a stray quote or with two kinds of separator"
            );
            ensure!(
                !id.starts_with("\u{feff}".as_bytes()),
                "it starts with a byte order mark, as where files were joined"
            );
        }
        self.add(user, item, layout::number(rating)?);
        Ok(())
    }

    pub fn add(&mut self, user: &[u8], item: &[u8], value: f32) {
        let [user, item] =
            [(user, &mut self.users), (item, &mut self.items)].map(|(name, names)| {
                let id = id_of(name);
                names
                    .entry(id)
                    .or_insert_with(|| String::from_utf8_lossy(name).into());
                id
            });
        self.all.push(Rating { user, item, value });
    }

    /// Four fifths to train on and a fifth to hold out, chosen at random.
    pub fn split(&self, seed: u64) -> Result<(Vec<Rating>, Vec<Rating>)> {
        ensure!(
            self.all.len() >= 5,
            "holding out a fifth takes 5 ratings, and there are {}",
            self.all.len()
        );
        let mut training = self.all.clone();
        fastrand::Rng::with_seed(seed).shuffle(&mut training);
        let held_out = training.split_off(training.len() - training.len() / 5);
        Ok((training, held_out))
    }
}

/// The number of the line that starts at `offset`, whichever line ends the file has.
fn line_at(bytes: &[u8], offset: usize) -> usize {
    let ends = bytes[..offset].replace("\r\n", "\n");
    1 + ends.iter().filter(|byte| b"\r\n".contains(byte)).count()
}

impl fmt::Display for Ratings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ratings, users, items) = (self.all.len(), self.users.len(), self.items.len());
        let values = || self.all.iter().map(|rating| rating.value);
        let (low, high) = (
            values().fold(f32::MAX, f32::min),
            values().fold(f32::MIN, f32::max),
        );
        write!(
            f,
            "{ratings} ratings from {low} to {high}, of {items} items by {users} users"
        )?;
        if let Some([user, item, rating]) = &self.header {
            write!(
                f,
                "\ncolumns: user {user:?}, item {item:?}, rating {rating:?}"
            )?;
        }
        if let Some(line) = &self.first_long_row {
            write!(
                f,
                "\nnote: quotes join several lines into one row, first at {line}"
            )?;
        }
        Ok(())
    }
}
