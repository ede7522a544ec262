//! One save's turn at a folder. Replacing the manifest is the one instant at which it takes effect.
//!
//! A save's files have its random id in their names, so nothing that a manifest lists is ever written
//! again. They are on the disk before the manifest that lists them, and a file is removed only once a
//! manifest without it is on the disk.
//!
//! Saves take turns by a lock, but a lock may not hold between machines. So a save also makes the draft
//! of its manifest, removes every other draft, and only then reads the manifest. Of two that overlap, the
//! later finds the earlier's draft unless that has been installed. So either the earlier fails, or the
//! later reads its result, if it is not fenced off itself: each manifest is made from the one that it replaces.
//!
//! A file that was there before our draft belongs to a save that has taken effect or now never can. If the
//! manifest does not list it, no later one will, and it can go.
//!
//! That also holds for the files of other ranks, since those learn the save's id only after its draft was made.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::Path;

use crate::checkpoint::fault::{Fallible, refuse};
use crate::checkpoint::format::streamed::Fingerprint;
use crate::checkpoint::fs::draft::Draft;
use crate::checkpoint::fs::replace::{Replacement, sync_folder};
use crate::embedding::saves::manifest::{File, MANIFEST, Manifest, NOT_A_FOLDER, saved_files};

/// Creates the folder at an absolute `path` unless it is there, so that a power cut does not undo that.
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

pub(super) struct Turn {
    manifest: Draft,
    /// What the manifest listed at the start.
    listed: BTreeSet<String>,
    /// Last, since it has the lock.
    pub(super) files: Files,
}

impl Turn {
    /// Waits for other saves, and removes what dead ones left.
    pub(super) fn begin(folder: &Path) -> Fallible<(Self, Manifest)> {
        create_folder(folder)?;
        let replacement = Replacement::begin(&folder.join(MANIFEST), MANIFEST)?;
        let found = saved_files(folder)?;
        let draft = replacement.draft()?;
        replacement.fence_off_rivals(&draft)?;
        replacement.clear_abandoned(&draft);
        let manifest = Manifest::read(folder)?;
        let turn = Self {
            manifest: draft,
            listed: manifest
                .as_ref()
                .map(Manifest::file_names)
                .unwrap_or_default(),
            files: Files::new(replacement),
        };
        let Some(manifest) = manifest else {
            // So files with no manifest are never a killed save's, and are never taken for garbage.
            turn.commit(&Manifest::default())?;
            return Self::begin(folder);
        };
        if !found.is_subset(&turn.listed) {
            turn.files.replacement.sync_folder()?; // The last save may have died before it did.
            turn.files.remove(found.difference(&turn.listed));
        }
        Ok((turn, manifest))
    }

    /// Random, and the save's own.
    pub(super) fn id(&self) -> u64 {
        self.manifest.id()
    }

    /// Installs `manifest`, and removes the files that it no longer lists.
    pub(super) fn commit(mut self, manifest: &Manifest) -> Fallible<()> {
        self.manifest.write_all(manifest.text()?.as_bytes())?;
        // A network's rename can succeed and report failure, so from here the next save decides.
        self.files.keep()?;
        self.manifest.install(MANIFEST)?;
        self.files.replacement.confirm()?;
        self.files
            .remove(self.listed.difference(&manifest.file_names()));
        Ok(())
    }
}

/// The files that one rank writes for a save. Dropping this removes them, unless they have been kept.
pub(super) struct Files {
    /// Those that are in place, and that no manifest can list yet.
    installed: Vec<String>,
    /// The last, which goes to the disk while the next is being written.
    unsynced: Option<(Draft, String)>,
    replacement: Replacement,
}

impl Files {
    fn new(replacement: Replacement) -> Self {
        Self {
            installed: Vec::new(),
            unsynced: None,
            replacement,
        }
    }

    /// Runs `write` during another rank's turn. This rank may never learn how that ends, so it keeps its files.
    pub(super) fn beside_a_turn<R>(
        folder: &Path,
        write: impl FnOnce(&mut Self) -> Fallible<R>,
    ) -> Fallible<R> {
        // Listed rather than looked up, since a network's client may remember that it was missing.
        if !fs::read_dir(folder)?
            .flatten()
            .any(|entry| entry.file_name() == MANIFEST)
        {
            refuse!("it lacks rank 0's `{MANIFEST}`; all ranks must share one folder");
        }
        let mut files = Self::new(Replacement::join(&folder.join(MANIFEST), MANIFEST)?);
        let written = write(&mut files)?;
        files.keep().map(|()| written)
    }

    pub(super) fn write(
        &mut self,
        name: String,
        contents: impl FnOnce(&mut Draft) -> Fallible<Fingerprint>,
    ) -> Fallible<File> {
        let mut draft = self.replacement.draft()?;
        let fingerprint = contents(&mut draft)?;
        self.install_unsynced()?;
        self.unsynced = Some((draft, name.clone()));
        Ok(File::new(name, fingerprint))
    }

    fn install_unsynced(&mut self) -> Fallible<()> {
        if let Some((mut draft, name)) = self.unsynced.take() {
            draft.install(&name)?;
            self.installed.push(name);
        }
        Ok(())
    }

    /// Puts them on the disk, where a manifest may then list them.
    fn keep(&mut self) -> Fallible<()> {
        self.install_unsynced()?;
        self.replacement.sync_folder()?;
        self.installed.clear();
        Ok(())
    }

    /// Any that stay are left to a later save.
    fn remove<'a>(&self, names: impl IntoIterator<Item = &'a String>) {
        for name in names {
            let _ = fs::remove_file(self.replacement.folder().join(name));
        }
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        self.remove(&self.installed);
    }
}
