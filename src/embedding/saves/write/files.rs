//! Writes a save's files. Each is written once, from front to back, under its final name, because a
//! mounted bucket supports nothing more.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter, IntoInnerError, Write};
use std::path::Path;

use crate::checkpoint::fault::{Fallible, refuse};
use crate::checkpoint::format::listed::Summing;
use crate::checkpoint::fs::replace::sync_folder;
use crate::checkpoint::fs::write_behind::WriteBehind;
use crate::embedding::saves::format::{Contents, File, MARKER, NOT_A_FOLDER, Tag};

/// Creates the folder at the absolute `path` if it does not exist, and syncs the parent of each new
/// folder so that a power cut cannot undo the creation.
pub(crate) fn create_folder(path: &Path) -> Fallible<()> {
    if path.exists() && !path.is_dir() {
        refuse!("{NOT_A_FOLDER}");
    }
    let new = path
        .ancestors()
        .take_while(|folder| !folder.exists())
        .count();
    fs::create_dir_all(path)?;
    Ok(path
        .ancestors()
        .skip(1)
        .take(new)
        .try_for_each(sync_folder)?)
}

/// The permissions for new files. They are those of `store.json`, so a folder that was made private
/// stays private.
pub(super) fn permissions(folder: &Path) -> Option<Permissions> {
    Some(fs::metadata(folder.join(MARKER)).ok()?.permissions())
}

/// The files that one rank writes for a save.
pub(super) struct Files<'a> {
    folder: &'a Path,
    tag: Tag,
    permissions: Option<Permissions>,
    /// The last file that was written. It is flushed to the disk while the next is being written.
    unsynced: Option<WriteBehind>,
}

impl<'a> Files<'a> {
    pub(super) fn new(folder: &'a Path, tag: Tag) -> Self {
        let (permissions, unsynced) = (permissions(folder), None);
        Self {
            folder,
            tag,
            permissions,
            unsynced,
        }
    }

    /// Writes a file of the save of `step`, whose name has this `ending`.
    pub(super) fn write(
        &mut self,
        step: u64,
        ending: &str,
        contents: impl FnOnce(&mut dyn Write) -> Fallible<()>,
    ) -> Fallible<File> {
        let name = self.tag.name(step, ending);
        let file = WriteBehind::create(&self.folder.join(&name), self.permissions.as_ref())?;
        let mut out = BufWriter::with_capacity(1 << 16, Summing::new(file));
        contents(&mut out)?;
        let (file, bytes, checksums) = out
            .into_inner()
            .map_err(IntoInnerError::into_error)?
            .finish();
        self.unsynced
            .replace(file)
            .map(WriteBehind::finish)
            .transpose()?;
        Ok(File::new(name, bytes, checksums))
    }

    /// Writes a save's list of tables. The JSON has no line breaks, so a copy in text mode does not
    /// change it.
    pub(super) fn write_contents(
        &mut self,
        step: u64,
        ending: &str,
        contents: &Contents,
    ) -> Fallible<File> {
        self.write(step, ending, |out| {
            Ok(serde_json::to_writer(out, contents).map_err(io::Error::from)?)
        })
    }

    /// Syncs the files and the folder to the disk. Only then may a manifest list the files.
    pub(super) fn finish(self) -> Fallible<()> {
        self.unsynced.map(WriteBehind::finish).transpose()?;
        Ok(sync_folder(self.folder)?)
    }
}
