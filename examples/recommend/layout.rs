//! What a ratings file's first line says about it: its separator, its header and its columns.

use anyhow::{Result, bail};

/// MovieLens's `::` comes before the rest, which titles and ids are likelier to contain.
const SEPARATORS: [&str; 6] = ["\t", "::", ";", ",", "|", " "];

/// What the names of the user's, the item's and the rating's columns have in them.
const NAMES: [&[&str]; 3] = [
    &["user", "customer", "reviewer"],
    &["item", "movie", "product", "book", "isbn", "asin"],
    &["rating", "score", "stars", "overall"],
];

/// The first separator that makes three columns of `line`.
pub fn separator(line: &str) -> Option<&'static str> {
    SEPARATORS
        .into_iter()
        .find(|separator| line.matches(separator).count() >= 2)
}

/// A finite number, with a point or a comma before its fraction.
pub fn number(field: &[u8]) -> Option<f32> {
    let text = str::from_utf8(field).ok()?;
    let number = text
        .parse()
        .or_else(|_| text.replace(',', ".").parse())
        .ok();
    number.filter(|number: &f32| number.is_finite())
}

pub struct Layout {
    /// Those of the user, the item and the rating.
    pub columns: [usize; 3],
    pub has_header: bool,
}

impl Layout {
    /// A header has no number in it, and does not give the columns in an order that is in doubt.
    pub fn of(first: &[&[u8]], chosen: Option<[usize; 3]>) -> Result<Self> {
        let has_header = first.iter().all(|field| number(field).is_none());
        let named = [0, 1, 2].map(|kind| column_named(first, kind).filter(|_| has_header));
        let columns = match (chosen, named) {
            (Some(columns), _) => columns,
            (None, [Some(user), Some(item), Some(rating)]) => [user, item, rating],
            _ if (0..3).all(|kind| named[kind].is_none_or(|column| column == kind)) => [0, 1, 2],
            _ => bail!(
                "its header does not say which columns are the user, the item and the rating; give their numbers with --columns"
            ),
        };
        if let Some(last) = columns.iter().find(|&&column| column >= first.len()) {
            bail!(
                "it has {} columns, and column {} is needed",
                first.len(),
                last + 1
            );
        }
        Ok(Self {
            columns,
            has_header,
        })
    }
}

/// The first column whose name is of this `kind`. `user_rating` is a rating, and `movie_id` comes before
/// `movie_title`.
fn column_named(header: &[&[u8]], kind: usize) -> Option<usize> {
    let names = header
        .iter()
        .map(|name| String::from_utf8_lossy(name).to_lowercase());
    let is = |name: &str, kind: usize| NAMES[kind].iter().any(|word| name.contains(word));
    let fitting = names
        .enumerate()
        .filter(|(_, name)| (0..3).rfind(|&kind| is(name, kind)) == Some(kind));
    let is_plain = |name: &str| name.contains("id") || NAMES[kind].contains(&name);
    fitting
        .min_by_key(|(_, name)| !is_plain(name))
        .map(|(column, _)| column)
}
