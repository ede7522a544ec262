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

        let (mut ratings, mut record, mut shape) = (Self::default(), csv::ByteRecord::new(), None);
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
                let added = ratings.add_row(&fields, &mut shape, columns);
                added.with_context(|| format!("line {}", line_at(offset)))?;
            }
        }
        Ok(ratings)
    }

    /// `shape` is the first row's number of columns, and the three that count.
    fn add_row(
        &mut self,
        fields: &[&[u8]],
        shape: &mut Option<(usize, [usize; 3])>,
        chosen: Option<[usize; 3]>,
    ) -> Result<()> {
        let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
        let (width, columns) = match *shape {
            Some(shape) => shape,
            None => {
                let Layout {
                    columns,
                    has_header,
                } = Layout::of(fields, chosen)?;
                *shape = Some((fields.len(), columns));
                if has_header {
                    self.header = Some(columns.map(|column| text(fields[column])));
                    return Ok(());
                }
                (fields.len(), columns)
            }
        };
        // A row may lack its last columns, but one too many may be half of a number or of a name.
        let needed = 1 + columns.into_iter().fold(0, usize::max);
        let filled = 1 + fields
            .iter()
            .rposition(|field| !field.is_empty())
            .unwrap_or(0);
        ensure!(
            fields.len() >= needed && filled <= width,
            "it has {} columns, and the first row has {width}",
            fields.len()
        );

        let [user, item, rating] = columns.map(|column| fields[column]);
        ensure!(!user.is_empty(), "the user is missing");
        ensure!(!item.is_empty(), "the item is missing");
        let Some(value) = layout::number(rating) else {
            bail!("the rating {:?} is not a finite number", text(rating));
        };
        self.add(user, item, value);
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
        write!(f, "{ratings} ratings of {items} items by {users} users")?;
        match &self.header {
            Some([user, item, rating]) => write!(
                f,
                "\ncolumns: user {user:?}, item {item:?}, rating {rating:?}"
            ),
            None => Ok(()),
        }
    }
}
