//! Chooses a format for a save, refuses what it cannot hold before touching the disk, and writes.

use std::ffi::OsStr;
use std::io::{BufWriter, Write};
use std::path::Path;

use super::elements::encode::{Encoder, Item};
use super::fault::{Fallible, Fault, refuse};
use super::format::sniff::Format;
use super::format::streamed::{self, Streamed};
use super::format::{npy, npz, safetensors};
use super::fs::draft::Draft;
use super::fs::forward::replace_forwards;
use super::fs::replace::replace;
use super::options::{Options, RESERVED_KEYS};
use super::{folder, shards};
use crate::tensor::Tensor;

/// Extensions that would promise another program a file that it could not read.
const OTHER_FORMATS: &[&str] = &[
    "bz2", "gguf", "gz", "h5", "hdf5", "keras", "onnx", "pickle", "pkl", "pt", "pth", "tar", "xz",
    "zarr", "zip", "zst",
];

/// `tensors` are in the order of their names.
pub(super) fn save(tensors: &[(&str, &Tensor)], path: &Path, options: &Options) -> Fallible<()> {
    let file_name = file_name(path)?;
    let name = file_name.to_string_lossy();
    let format = choose(&name.to_ascii_lowercase(), options)?;
    if let Some(key) = (options.metadata.keys()).find(|key| key.starts_with(RESERVED_KEYS)) {
        refuse!("its metadata has the key `{key}`, and those under `{RESERVED_KEYS}` are reserved");
    }
    options.limits.check_tensors(tensors.len() as u64)?;
    options
        .limits
        .check_metadata_keys(options.metadata.len() as u64)?;
    folder::check_no_rival(path, &name, options)?;
    let items = tensors
        .iter()
        .map(|&(name, tensor)| Item::new(name, tensor, options));
    let items = &items.collect::<Fallible<Vec<_>>>()?;

    type Contents<'a> = &'a dyn Fn(&mut Encoder<'_>, &mut BufWriter<Draft>) -> Fallible<()>;
    let replace = |contents: Contents<'_>| {
        replace(path, file_name, |draft| {
            contents(&mut Encoder::start(items, options)?, draft)
        })
    };
    match format {
        Format::Index => shards::save(items, path, options),
        Format::Safetensors => {
            let plan = safetensors::Plan::new(items, options)?;
            replace(&|encoder, out| {
                let hash = plan.write(|position, out| encoder.write(&items[position], out), out);
                hash.map(drop)
            })
        }
        Format::Npy => {
            let [item] = &items[..] else {
                refuse!(
                    "an .npy file holds one tensor, not {}; use .npz",
                    items.len()
                );
            };
            let header = npy::header(item).map_err(|fault| fault.in_tensor(item.name))?;
            replace(&|encoder, out| {
                out.write_all(&header)?;
                encoder.write(item, &mut |piece| out.write_all(piece))
            })
        }
        Format::Npz => {
            let arrays = items.iter().map(|item| {
                let header = npz::check_name(item.name).and_then(|()| npy::header(item));
                Ok::<_, Fault>((item, header.map_err(|fault| fault.in_tensor(item.name))?))
            });
            let arrays = arrays.collect::<Fallible<Vec<_>>>()?;
            let headers = arrays.iter().map(|(_, header)| header.len() as u64);
            options.limits.check_header(headers.sum())?;
            replace(&|encoder, out| npz::write(&arrays, options, encoder, out))
        }
    }
}

/// Like [`save`], for a safetensors file of tensors that are not in memory. It also works on a mounted bucket.
pub(crate) fn save_streamed(tensors: &[Streamed<'_>], path: &Path) -> Fallible<()> {
    let (file_name, options) = (file_name(path)?, &Options::new());
    let name = file_name.to_string_lossy();
    if choose(&name.to_ascii_lowercase(), options).ok() != Some(Format::Safetensors) {
        refuse!("this writes one safetensors file; use `.safetensors`");
    }
    folder::check_no_rival(path, &name, options)?;
    replace_forwards(path, file_name, &|out| {
        streamed::write(tensors, options, out)
    })
}

fn file_name(path: &Path) -> Fallible<&OsStr> {
    // `Path` finds a file's name in `new/` and `new/.` too.
    let spelled_last =
        |name: &&OsStr| (path.as_os_str().as_encoded_bytes()).ends_with(name.as_encoded_bytes());
    match path.file_name().filter(spelled_last) {
        Some(name) => Ok(name),
        None => refuse!("it names a folder, and not a file"),
    }
}

fn choose(name: &str, options: &Options) -> Fallible<Format> {
    let index = super::format::index::INDEX_ENDING;
    let format = match name.rsplit_once('.') {
        _ if name.ends_with(index) => Format::Index,
        Some((_, "json")) => refuse!("the name of a shard index must end in `{index}`"),
        Some((_, "npy")) => Format::Npy,
        Some((_, "npz")) => Format::Npz,
        Some((_, other)) if OTHER_FORMATS.contains(&other) => {
            refuse!("we do not write `.{other}` files; use `.safetensors`")
        }
        _ => Format::Safetensors,
    };
    if matches!(format, Format::Npy | Format::Npz) && !options.metadata.is_empty() {
        refuse!("NumPy's formats have no place for metadata; save it as safetensors");
    }
    if format != Format::Index && options.shard_bytes.is_some() {
        refuse!("a shard size was given, so the name must end in `{index}`");
    }
    if format != Format::Npz && options.compress {
        refuse!("compression was asked for, and only `.npz` has it");
    }
    Ok(format)
}
