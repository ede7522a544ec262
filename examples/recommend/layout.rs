//! What a ratings file's first line says about it: its separator, its header and its columns.

use anyhow::{Result, bail};

/// Those that titles and ids are likeliest to contain come last.
const SEPARATORS: [&str; 6] = ["\t", "::", "|", ";", ",", " "];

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
pub fn number(field: &[u8]) -> Result<f32> {
    let text = String::from_utf8_lossy(field);
    let Some(number) = text
        .replace(',', ".")
        .parse()
        .ok()
        .filter(|number: &f32| number.is_finite())
    else {
        bail!("the rating {text:?} is not a finite number");
    };
    if text
        .split_once(',')
        .is_some_and(|(_, digits)| digits.len() == 3)
    {
        bail!(
            "the comma in the rating {text:?} may mark thousands or a fraction; remove it, or write a point"
        );
    }
    Ok(number)
}

#[derive(Clone, Copy)]
pub struct Layout {
    /// The number of columns.
    pub width: usize,
    /// Those of the user, the item and the rating.
    pub columns: [usize; 3],
    pub has_header: bool,
}

impl Layout {
    /// A header is a first row with no number, and with more than a word for a missing one as its rating.
    pub fn of(first: &[&[u8]], chosen: Option<[usize; 3]>) -> Result<Self> {
        let names = Vec::from_iter(
            first
                .iter()
                .map(|name| String::from_utf8_lossy(name).to_lowercase()),
        );
        let (width, usual) = (names.len(), chosen.unwrap_or([0, 1, 2]));
        if let Some(last) = usual.iter().find(|&&column| column >= width) {
            bail!("it has {width} columns, and column {} is needed", last + 1);
        }
        let is_numeric = |name: &String| name.replace(',', ".").parse::<f64>().is_ok();
        let has_header = !names.iter().any(is_numeric)
            && !["", "na", "n/a", "null", "none"].contains(&&*names[usual[2]]);

        let named = [0, 1, 2].map(|kind| column_named(&names, kind));
        let may_be = |kind: usize| {
            let is_other = names[kind].is_empty()
                || ["time", "date"]
                    .iter()
                    .any(|word| names[kind].contains(word));
            named[kind].map_or(!is_other, |column| column == kind)
        };
        let columns = match named {
            _ if chosen.is_some() || !has_header => usual,
            [Some(user), Some(item), Some(rating)] => [user, item, rating],
            _ if width <= 4 && (0..3).all(may_be) => usual,
            _ => bail!(
                "its header does not say which columns are the user, the item and the rating; give their numbers with --columns"
            ),
        };
        Ok(Self {
            width,
            columns,
            has_header,
        })
    }
}

/// The column whose name best fits this `kind`. `user_rating` is a rating, `movie_id` comes before
/// `movie_title`, and `rating` before `score` and `rating_date`.
fn column_named(names: &[String], kind: usize) -> Option<usize> {
    let word = |name: &str, kind: usize| NAMES[kind].iter().position(|word| name.contains(word));
    let fits =
        |&column: &usize| (0..3).rfind(|&kind| word(&names[column], kind).is_some()) == Some(kind);
    (0..names.len()).filter(fits).min_by_key(|&column| {
        let name = names[column].as_str();
        (
            kind == 2 || !name.contains("id"),
            !NAMES[kind].contains(&name),
            word(name, kind),
        )
    })
}
