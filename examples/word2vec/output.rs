//! The file of vectors, and the checks on where it goes.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tensorhold::ndarray::ArrayView2;

/// Fails now if [`save`] would fail to open `path` later. Leaves any file there as it is.
pub fn check_writable(path: &Path, corpus: Option<&Path>) -> Result<()> {
    ensure!(
        !corpus.is_some_and(|corpus| same_file(path, corpus)),
        "--output {} would overwrite the corpus",
        path.display()
    );
    let probe = match File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            File::options().append(true).open(path).map(drop)
        }
        Err(error) => Err(error),
    };
    probe.with_context(|| cannot_write(path))
}

/// Writes word2vec's format: the shape, then a word and its numbers on each line. The numbers are
/// little-endian bytes if `binary`, or else decimals that read back to the same bits.
pub fn save(
    path: &Path,
    binary: bool,
    words: &[String],
    vectors: ArrayView2<'_, f32>,
) -> Result<()> {
    let write = || {
        let mut file = BufWriter::new(File::create(path)?);
        writeln!(file, "{} {}", vectors.nrows(), vectors.ncols())?;
        for (word, vector) in words.iter().zip(vectors.outer_iter()) {
            write!(file, "{word}")?;
            if binary {
                write!(file, " ")?;
                for value in vector {
                    file.write_all(&value.to_le_bytes())?;
                }
            } else {
                for value in vector {
                    write!(file, " {value}")?;
                }
            }
            writeln!(file)?;
        }
        file.flush()
    };
    write().with_context(|| cannot_write(path))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the vectors to {}", path.display())
}

/// Whether two paths lead to one place, where there need be no file yet.
pub fn same_file(one: &Path, other: &Path) -> bool {
    let resolve = |path: &Path| {
        let unborn = || Some(folder_of(path).canonicalize().ok()?.join(path.file_name()?));
        path.canonicalize().ok().or_else(unborn)
    };
    resolve(one).is_some_and(|place| Some(place) == resolve(other))
}

pub fn folder_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|parent| *parent != Path::new(""));
    parent.unwrap_or(Path::new("."))
}
