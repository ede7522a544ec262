//! Splits a line of text into lower-case words.

use unicode_normalization::UnicodeNormalization;
use unicode_segmentation::UnicodeSegmentation;

/// Where words end.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Split {
    /// At Unicode's word boundaries: drops punctuation, and splits unspaced scripts into characters
    Unicode,
    /// At spaces only, for text that is already tokenised
    Spaces,
}

/// Calls `emit` for each word of `line`. No word is empty or holds a space.
pub fn for_each_word(line: &str, split: Split, mut emit: impl FnMut(&str)) {
    // Splitting at spaces first keeps them out of words: a combining mark would attach to one.
    for piece in fold(line).split(is_gap).filter(|piece| !piece.is_empty()) {
        if split == Split::Spaces || piece.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            emit(piece);
        } else {
            piece.unicode_words().for_each(&mut emit);
        }
    }
}

fn is_gap(character: char) -> bool {
    character.is_whitespace() || character.is_control() || character == char::REPLACEMENT_CHARACTER
}

/// Gives one spelling to text that differs only in case, composition or typography.
fn fold(line: &str) -> String {
    if line.is_ascii() {
        return line.to_ascii_lowercase();
    }
    let plain = line.chars().filter_map(|character| match character {
        // Soft hyphen, direction marks, word joiner, and the BOM of a concatenated file.
        '\u{ad}' | '\u{200e}' | '\u{200f}' | '\u{2060}' | '\u{feff}' => None,
        '\u{2019}' => Some('\''),
        other => Some(other),
    });
    plain.nfkc().collect::<String>().to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_in_any_script_becomes_words() {
        for (text, expected) in [
            (
                "The SHIP, (the \"sea\")--and 2 boats!",
                "the|ship|the|sea|and|2|boats",
            ),
            ("Peter's Peter’s ‘net’", "peter's|peter's|net"),
            ("CAFÉ cafe\u{301} ﬁsh ＡＢＣ", "café|café|fish|abc"),
            ("«Москва» ΟΔΟΣ", "москва|οδος"),
            ("हिन्दी भाषा। שָׁלוֹם", "हिन्दी|भाषा|שָׁלוֹם"),
            ("我爱北京。コーヒー", "我|爱|北|京|コーヒー"),
            ("ที่นี่", "ที่|นี่"),
            ("ship\u{ad}wreck\u{a0}at\tsea\u{feff}", "shipwreck|at|sea"),
            ("a \u{93e}", "a|\u{93e}"),
            ("... ?! —", ""),
        ] {
            let mut words = Vec::new();
            for_each_word(text, Split::Unicode, |word| words.push(word.to_owned()));
            assert_eq!(words.join("|"), expected);
        }
    }

    #[test]
    fn tokenised_text_can_be_kept_whole() {
        let mut words = Vec::new();
        for_each_word("北京  C++\u{fffd}New-York .", Split::Spaces, |word| {
            words.push(word.to_owned())
        });
        assert_eq!(words, ["北京", "c++", "new-york", "."]);
    }
}
