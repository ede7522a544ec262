//! Ratings, and reading them from a file.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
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
        // Counted here, since the CSV reader's count stops short of the blank lines before a row.
        let line_at = |offset: usize| {
            let start = bytes.len() - bytes[offset..].trim_ascii_start().len();
            let ends = bytes[..start]
                .windows(2)
                .filter(|pair| *pair == b"\r\n")
                .count();
            1 + bytes[..start]
                .iter()
                .filter(|byte| b"\r\n".contains(byte))
                .count()
                - ends
        };
        let is_text = !bytes.iter().take(1024).any(|&byte| byte == 0);
        ensure!(
            is_text,
            "it is not plain text; decompress it, or save it as CSV in UTF-8"
        );
        let first = bytes
            .trim_ascii_start()
            .split(|byte| b"\r\n".contains(byte))
            .next();
        let first = String::from_utf8_lossy(first.unwrap_or_default());
        ensure!(!first.is_empty(), "it is empty");
        let Some(separator) = layout::separator(&first) else {
            bail!(
                "line {}: expected a user, an item and a rating, between tabs, commas, semicolons or `::`",
                line_at(0)
            );
        };
        let mut reader = csv::ReaderBuilder::new();
        reader
            .delimiter(separator.as_bytes()[0])
            .has_headers(false)
            .flexible(true);
        let mut reader = reader.from_reader(bytes);

        let (mut ratings, mut record, mut layout) = (Self::default(), csv::ByteRecord::new(), None);
        while reader.read_byte_record(&mut record)? {
            let rejoined;
            let fields: Vec<&[u8]> = match separator {
                "::" => {
                    rejoined = Vec::from_iter(&record).join(&b':');
                    split_at_double_colons(&rejoined)
                        .map(<[u8]>::trim_ascii)
                        .collect()
                }
                " " => record.iter().filter(|field| !field.is_empty()).collect(),
                _ => record.iter().map(<[u8]>::trim_ascii).collect(),
            };
            if fields.iter().any(|field| !field.is_empty()) {
                let offset = record
                    .position()
                    .map_or(0, |position| position.byte() as usize);
                let added = ratings.add_row(&fields, separator, &mut layout, columns);
                added.with_context(|| format!("line {}", line_at(offset)))?;
            }
        }
        Ok(ratings)
    }

    /// The first row sets `layout`.
    fn add_row(
        &mut self,
        fields: &[&[u8]],
        separator: &str,
        layout: &mut Option<Layout>,
        chosen: Option<[usize; 3]>,
    ) -> Result<()> {
        let is_first = layout.is_none();
        let Layout {
            width,
            columns,
            has_header,
        } = *layout.insert(layout.map_or_else(|| Layout::of(fields, chosen), Ok)?);
        if is_first && has_header {
            self.header =
                Some(columns.map(|column| String::from_utf8_lossy(fields[column]).into()));
            return Ok(());
        }

        // A review may have several lines, but those that look like rows follow a stray quote.
        for field in fields.iter().filter(|field| field.contains(&b'\n')) {
            let is_row = |line: &str| {
                line.split(separator)
                    .nth(columns[2])
                    .is_some_and(|rating| layout::number(rating.trim().as_bytes()).is_ok())
            };
            let has_rows = String::from_utf8_lossy(field).lines().skip(1).any(is_row);
            ensure!(!has_rows, "a quote is not closed before the next row");
        }
        let is_whole = fields
            .get(width..)
            .is_some_and(|extra| extra.iter().all(|field| field.is_empty()));
        ensure!(
            is_whole,
            "it has {} columns, and the first row has {width}",
            fields.len()
        );

        let [user, item, rating] = columns.map(|column| fields[column]);
        for (what, id) in [("user", user), ("item", item)] {
            ensure!(!id.is_empty(), "the {what} is missing");
            ensure!(
                !id.contains(&b'\n'),
                "a quote is not closed before the next row"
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

fn split_at_double_colons(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(line);
    std::iter::from_fn(move || {
        let line = rest?;
        let end = line.windows(2).position(|pair| pair == b"::");
        rest = end.map(|end| &line[end + 2..]);
        Some(&line[..end.unwrap_or(line.len())])
    })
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
        match &self.header {
            Some([user, item, rating]) => write!(
                f,
                "\ncolumns: user {user:?}, item {item:?}, rating {rating:?}"
            ),
            None => Ok(()),
        }
    }
}
