//! Which store may save to a folder.
//!
//! A manifest lists the stores that have saved to its folder, and the last one in the list owns the
//! folder. Another store of the same run takes the folder over by appending itself to the list, in
//! a separate [turn](super::turn), before it writes any row. So an old copy of the job that is
//! still saving often cannot starve its successor, and its saves are refused from then on. That
//! turn also removes the files that a killed predecessor left, before the new save needs the disk
//! space.

use std::path::Path;

use super::files::create_folder;
use super::turn::{Turn, in_use};
use crate::checkpoint::fault::Fallible;
use crate::checkpoint::fs::forward::replace_forwards;
use crate::embedding::saves::format::{Hex, MARKER, MARKER_TEXT, Manifest, Newest};
use crate::embedding::state::Identity;

/// The most stores that a manifest remembers.
const MAX_SAVERS: usize = 1000;

/// The number of attempts to take a folder over, since another store's save or a full disk may make
/// one fail.
const TRIES: usize = 5;

/// A store that wants to save to a folder.
#[derive(Clone, Copy)]
pub(super) struct Claim<'a> {
    pub(super) folder: &'a Path,
    pub(super) identity: Identity,
    pub(super) overwrite: bool,
    /// Whether the store is known to have saved to this folder before.
    pub(super) has_saved: bool,
}

impl Claim<'_> {
    /// Takes the folder over and upgrades it to the current version, if either is needed, and
    /// returns its newest manifest.
    pub(super) fn make(self) -> Fallible<Newest> {
        create_folder(self.folder)?;
        let mut newest = Newest::read(self.folder)?;
        let mut failure = None;
        for _ in 0..TRIES {
            if self.is_held(&newest) {
                break;
            }
            self.check(&newest.manifest)?;
            failure = self.take_over(newest).err();
            newest = Newest::read(self.folder)?;
        }
        if !self.is_held(&newest) {
            return Err(
                failure.unwrap_or_else(|| in_use(self.folder, "other stores keep taking it over"))
            );
        }
        // An earlier `overwrite` that failed may have left this store owning a folder that still
        // has another run's saves.
        self.check_run(&newest.manifest)?;
        if !newest.is_marked {
            self.mark()?;
        }
        Ok(newest)
    }

    /// Whether this store owns the folder.
    fn is_held(self, newest: &Newest) -> bool {
        newest.manifest.savers.last() == Some(&Hex(self.identity.saver))
    }

    /// Checks that this store may take the folder over. Without `overwrite`, it may not take back a
    /// folder that another store took from it.
    fn check(self, manifest: &Manifest) -> Fallible<()> {
        self.check_run(manifest)?;
        let was_here = self.has_saved || manifest.savers.contains(&Hex(self.identity.saver));
        match manifest.saves().next_back() {
            Some(newest) if was_here && !self.overwrite => Err(in_use(
                self.folder,
                format!(
                    "another copy of this run has taken it over, and its newest save is of step {}. To go on \
                 from there, `restore` the store again. To take the folder back, save with `overwrite`",
                    newest.step
                ),
            )),
            _ => Ok(()),
        }
    }

    /// Checks that the folder's saves, if any, are from this store's run, unless `overwrite` is
    /// set.
    fn check_run(self, manifest: &Manifest) -> Fallible<()> {
        let Some(newest) = manifest.saves().next_back().filter(|_| !self.overwrite) else {
            return Ok(());
        };
        if manifest.is_of_run(self.identity.run) {
            return Ok(());
        }
        Err(in_use(
            self.folder,
            format!(
                "it has the saves of another run, up to step {}. To resume that run, get the store from \
             `restore`. To replace it, save with `overwrite`, or else choose another folder",
                newest.step
            ),
        ))
    }

    /// Adds a manifest with the same saves, in which this store is the last saver.
    fn take_over(self, newest: Newest) -> Fallible<()> {
        let turn = Turn::after(self.folder, &newest)?;
        let (mut manifest, saver) = (newest.manifest, Hex(self.identity.saver));
        manifest.savers.retain(|&earlier| earlier != saver);
        manifest
            .savers
            .drain(..manifest.savers.len().saturating_sub(MAX_SAVERS - 1));
        manifest.savers.push(saver);

        // Version 1 kept each save's list of tables in the manifest. Move each list to its own
        // file.
        let mut files = turn.files();
        for (position, save) in manifest.chains.iter_mut().flatten().enumerate() {
            if let Some(contents) = save.inline.take() {
                save.contents = Some(files.write_contents(
                    save.step,
                    &format!("tables-{position}.json"),
                    &contents,
                )?);
            }
        }
        files.finish()?;
        turn.commit(&manifest)?;
        // Replace `store.json` only after the commit, because until then it may be the version 1
        // manifest that readers use.
        if newest.is_marked {
            Ok(())
        } else {
            self.mark()
        }
    }

    /// Writes `store.json` with the current version of the format.
    fn mark(self) -> Fallible<()> {
        replace_forwards(&self.folder.join(MARKER), MARKER.as_ref(), &|out| {
            Ok(out.write_all(MARKER_TEXT.as_bytes())?)
        })
    }
}
