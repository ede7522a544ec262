//! Which columns of a ratings file hold the user, the item and the rating.

use anyhow::{Context, Result, ensure};
use bstr::ByteSlice;

/// The names that each column may have, in lower case and with only their letters and digits.
const NAMES: [&str; 3] = [
    "user userid uid customer customerid reviewer reviewerid",
    "item itemid iid movie movieid product productid book bookid isbn asin",
    "rating ratings userrating bookrating score stars overall",
];

/// A finite number, with a point or a comma before its fraction.
pub fn number(field: &[u8]) -> Result<f32> {
    let text = field.to_str_lossy();
    ensure!(
        text.split_once(',').is_none_or(|(_, end)| end.len() != 3),
        "the comma in the rating {text:?} may mark thousands or a fraction; remove it, or write a point"
    );
    let number = text.replace(',', ".").parse().ok();
    (number.filter(|number: &f32| number.is_finite()))
        .with_context(|| format!("the rating {text:?} is not a finite number"))
}

pub struct Layout {
    /// The number of columns.
    pub width: usize,
    /// The positions of the user, the item and the rating.
    pub columns: [usize; 3],
    pub has_header: bool,
}

impl Layout {
    /// Reads the `first` row, which has three fields or more. `chosen` comes from `--columns`.
    pub fn of(first: &[&[u8]], chosen: Option<[usize; 3]>) -> Result<Self> {
        let width = first.len();
        let row = Vec::from_iter(first.iter().take(12).map(|field| field.as_bstr()));
        let filled = first.iter().filter(|field| !field.is_empty());
        ensure!(
            !(filled.zip(0..)).all(|(field, count)| *field == count.to_string().as_bytes()),
            "{row:?} may be a rating, or pandas's header for unnamed columns; delete it, or put a header above it"
        );
        let named = NAMES.map(|names| column_named(first, names));
        let has_header = !named.contains(&None) || first.iter().all(|field| number(field).is_err());

        // MovieLens's fourth column is a time. A small number there could be the rating itself.
        let is_small = |field: &&[u8]| number(field).is_ok_and(|number| number.abs() < 1e6);
        let is_usual = named[0].is_none()
            && first.iter().skip(4).all(|field| field.is_empty())
            && (is_small(&first[2]) || number(first[2]).is_err())
            && !first.get(3).is_some_and(is_small);
        let columns = match (chosen, named) {
            (Some(columns), _) => Some(columns),
            (None, [Some(user), Some(item), Some(rating)]) => Some([user, item, rating]),
            _ => (is_usual && !has_header).then_some([0, 1, 2]),
        };
        let columns = columns.with_context(|| {
            format!(
                "{row:?} leaves doubt about which columns are the user, the item and the rating; \
                 if each row is one rating, give their numbers with --columns"
            )
        })?;
        let needed = 1 + columns.into_iter().fold(0, usize::max);
        ensure!(
            needed <= width,
            "it has {width} columns, and --columns asks for column {needed}"
        );
        Ok(Self {
            width,
            columns,
            has_header,
        })
    }
}

/// The column that has one of these `names`, unless another's name also ends with one of them, as
/// `my_rating` does beside `rating`. RecBole's types, as in `user_id:token`, are left out.
fn column_named(header: &[&[u8]], names: &str) -> Option<usize> {
    let plain = header.iter().map(|name| {
        let name = name.iter().take_while(|&&byte| byte != b':');
        let letters = name.filter(|byte| byte.is_ascii_alphanumeric());
        Vec::from_iter(letters.map(u8::to_ascii_lowercase))
    });
    let names = || names.split(' ').map(str::as_bytes);
    let mut alike = (plain.enumerate()).filter(|(_, name)| names().any(|end| name.ends_with(end)));
    let (column, name) = alike.next()?;
    (names().any(|known| known == name) && alike.next().is_none()).then_some(column)
}
