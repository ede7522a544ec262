//! Fences rival saves to one folder. A *turn* is one attempt to add a manifest to it.
//!
//! A turn needs no lock and no rename, and replaces no file, because a mounted bucket offers none of
//! those. A sharded checkpoint cannot use this protocol, and has [its own](crate::checkpoint::fs):
//! other programs find its index by one fixed name, so that file must be replaced.
//!
//! A turn reads the newest finished manifest, and picks the number after the highest that it saw. It
//! writes its files under names that have that number and a random id. To take effect it then:
//!
//! 1. creates the manifest of that number, empty, and fails if there is one;
//! 2. reads the folder again, and fails if another manifest has been finished or a higher one begun;
//! 3. writes its manifest, which is the instant at which it takes effect;
//! 4. lists the folder, and fails if there is a higher number that does not build on its own.
//!
//! A manifest that is cut short is skipped, though its writer may only be slow. That writer finishes and
//! then lists (3, 4), while the turn that skips it creates and then reads (1, 2). So at least one of the two
//! sees the other, and fails. Step 2 also stops a turn whose number has been used and removed since. Every
//! manifest that succeeds is therefore made from the one before it, and all later ones from it.
//!
//! Only a turn that has succeeded removes files, and only those that its manifest does not list and whose
//! names have its number or a lower one. Their saves are over, or can no longer take effect. A rival that
//! still can has a higher number, so its unfinished files stay.
//!
//! A mounted bucket shows a file only once it is closed, so two turns can both pass step 1. The mount then refuses
//! the second close, or lets it replace the first manifest. So step 4 also reads the manifest back, and looks for
//! its own files, which the rival may have removed. A turn that fails removes no manifest that a rival finished.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use super::files::{Files, permissions};
use crate::checkpoint::fault::{Fallible, Fault, refuse};
use crate::checkpoint::fs::draft::random_id;
use crate::checkpoint::fs::replace::sync_folder;
use crate::checkpoint::fs::write_behind::WriteBehind;
use crate::embedding::saves::format::{Listing, Manifest, Newest, Tag, manifest_name};
use crate::error::Error;

/// Dropping a turn removes the files that any rank wrote for it, unless its manifest may have been finished.
pub(super) struct Turn<'a> {
    folder: &'a Path,
    pub(super) tag: Tag,
    /// The number of the manifest that it builds on.
    pub(super) base: u64,
    keeps_files: bool,
}

pub(super) fn in_use(folder: &Path, reason: impl Into<String>) -> Fault {
    let (path, reason) = (folder.into(), reason.into());
    Fault::Complete(Error::FolderInUse { path, reason })
}

impl<'a> Turn<'a> {
    pub(super) fn after(folder: &'a Path, newest: &Newest) -> Fallible<Self> {
        let Some(manifest) = newest.listing.next_number() else {
            refuse!("its manifests have reached the highest number");
        };
        Ok(Self {
            folder,
            tag: Tag {
                manifest,
                id: random_id(),
            },
            base: newest.number,
            keeps_files: false,
        })
    }

    pub(super) fn files(&self) -> Files<'a> {
        Files::new(self.folder, self.tag)
    }

    /// Makes `manifest` the folder's newest, and removes the files that no save needs any longer.
    pub(super) fn commit(mut self, manifest: &Manifest) -> Fallible<()> {
        let (text, path) = (
            manifest.text()?,
            self.folder.join(manifest_name(self.tag.manifest)),
        );
        let file = match WriteBehind::create(&path, permissions(self.folder).as_ref()) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => return Err(self.overtaken()),
            created => created?,
        };
        let file = self
            .fill(file, manifest, &text)
            .inspect_err(|_| remove_if_unfinished(&path, &text))?;

        self.keeps_files = true;
        match file.finish().and_then(|()| sync_folder(self.folder)) {
            Err(cause) if cause.kind() == ErrorKind::StaleNetworkFileHandle => {
                return Err(self.overtaken());
            }
            synced => synced.map_err(|cause| {
                let state = "the new save may be in place, but a power cut could undo that";
                io::Error::new(cause.kind(), format!("{state}: {cause}"))
            })?,
        }

        let listing = Listing::of(self.folder)?;
        if listing.highest() > self.tag.manifest {
            // A successor may already have built on it, and then does the removing.
            let newest = Newest::read(self.folder)?;
            let is_ours = |id| id == self.tag.id;
            let has_ours = newest.number > self.tag.manifest
                && newest.manifest.saves().any(|save| is_ours(save.id.0));
            return if has_ours {
                Ok(())
            } else {
                Err(self.overtaken())
            };
        } else if fs::read(&path)? != text.as_bytes() {
            return Err(self.overtaken());
        } else if self.lost_file(&listing, manifest).is_some() {
            // Ours has replaced the manifest of a rival that took our files for litter.
            fs::remove_file(&path)?;
            return Err(self.overtaken());
        }
        self.sweep(&listing, manifest);
        Ok(())
    }

    /// Steps 2 and 3. After an error the manifest is not whole.
    fn fill(
        &self,
        mut file: WriteBehind,
        manifest: &Manifest,
        text: &str,
    ) -> Fallible<WriteBehind> {
        let Newest {
            number, listing, ..
        } = Newest::read_below(self.folder, self.tag.manifest)?;
        if number != self.base || listing.highest() > self.tag.manifest {
            return Err(self.overtaken());
        }
        if let Some(name) = self.lost_file(&listing, manifest) {
            refuse!(
                "it lacks `{name}`, which this save wrote; all ranks must share one folder, and nothing else may remove its files"
            );
        }
        let written = file.write_all(text.as_bytes()).inspect_err(|cause| {
            if matches!(
                cause.kind(),
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded
            ) {
                // A killed save may have filled the disk. Its number is ours now, so it cannot take effect.
                self.remove_files(&listing, |_, tag| tag.manifest == self.tag.manifest);
            }
        });
        Ok(written.map(|()| file)?)
    }

    /// A file that this turn wrote for `manifest`, and that `listing` lacks.
    fn lost_file<'m>(&self, listing: &Listing, manifest: &'m Manifest) -> Option<&'m str> {
        let is_lost =
            |name: &&str| Tag::of(name) == Some(self.tag) && !listing.files.contains_key(*name);
        manifest.file_names().into_iter().find(is_lost)
    }

    fn overtaken(&self) -> Fault {
        in_use(
            self.folder,
            "another save to it overlapped this one, and only one store at a time may save to a folder",
        )
    }

    /// Any file that stays is left to a later save.
    fn sweep(&self, listing: &Listing, manifest: &Manifest) {
        let listed = manifest.file_names();
        self.remove_files(listing, |name, tag| {
            tag.manifest <= self.tag.manifest && !listed.contains(name)
        });
        // The manifest before ours stays, in case ours is damaged. Followers rely on the order of removal.
        let mut old = listing
            .manifests
            .range(..self.tag.manifest)
            .filter(|&&number| number < self.base);
        let _ =
            old.try_for_each(|&number| fs::remove_file(self.folder.join(manifest_name(number))));
    }

    fn remove_files(&self, listing: &Listing, is_needless: impl Fn(&str, Tag) -> bool) {
        for (name, _) in listing
            .files
            .iter()
            .filter(|&(name, &tag)| is_needless(name, tag))
        {
            let _ = fs::remove_file(self.folder.join(name));
        }
    }
}

/// Removes the manifest at `path` if it has only a beginning of `text`. On a mounted bucket it may be a rival's instead.
fn remove_if_unfinished(path: &Path, text: &str) {
    if fs::read(path).is_ok_and(|found| text.as_bytes().starts_with(&found)) {
        let _ = fs::remove_file(path);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if !self.keeps_files
            && let Ok(listing) = Listing::of(self.folder)
        {
            self.remove_files(&listing, |_, tag| tag == self.tag);
        }
    }
}
