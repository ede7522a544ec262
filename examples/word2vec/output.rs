//! The results: a file of vectors, and a digest by which to compare runs.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tensorhold::TableSnapshot;
use tensorhold::ndarray::ArrayView2;

/// Fails now if [`save`] would fail to open `path` later. Leaves any file there as it is.
pub fn check_writable(path: &Path, corpus: Option<&Path>) -> Result<()> {
    let existing = path.canonicalize().ok();
    ensure!(
        existing.is_none() || existing != corpus.and_then(|corpus| corpus.canonicalize().ok()),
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

/// The 64-bit FNV-1a hash of the tables' little-endian bytes.
pub fn digest(tables: &[TableSnapshot<f32>]) -> u64 {
    let values = tables.iter().flat_map(|table| table.as_slice());
    values
        .flat_map(|value| value.to_le_bytes())
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
        })
}
