//! Which store may save to a folder.
//!
//! A manifest lists the stores that have saved to its folder, and the last has it. A store of the same run
//! takes it over by adding itself, in a [turn](super::turn) of its own, before it writes any row. So an old
//! copy of the job that still saves often cannot starve its successor, and is refused from then on. That
//! turn also removes what a killed predecessor left, before the disk is needed.

use std::path::Path;

use super::files::create_folder;
use super::turn::{Turn, in_use};
use crate::checkpoint::fault::Fallible;
use crate::checkpoint::fs::forward::replace_forwards;
use crate::embedding::saves::format::{Hex, MARKER, MARKER_TEXT, Manifest, Newest};
use crate::embedding::state::Identity;

/// The most stores that a manifest remembers.
const MAX_SAVERS: usize = 1000;

/// How often a claim is tried, since a rival's save or a full disk may stop one.
const TRIES: usize = 5;

/// A store that wants to save to a folder.
#[derive(Clone, Copy)]
pub(super) struct Claim<'a> {
    pub(super) folder: &'a Path,
    pub(super) identity: Identity,
    pub(super) overwrite: bool,
    /// Whether it is known to have saved there before.
    pub(super) has_saved: bool,
}

impl Claim<'_> {
    /// Reads the folder, once it is this store's and of the current version.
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
        // A failed `overwrite` may have left this store with a folder of another run's saves.
        self.check_run(&newest.manifest)?;
        if !newest.is_marked {
            self.mark()?;
        }
        Ok(newest)
    }

    fn is_held(self, newest: &Newest) -> bool {
        newest.manifest.savers.last() == Some(&Hex(self.identity.saver))
    }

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

        // The saves of version 1 get files for their lists of tables.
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
        // Until then a manifest of version 1 still counts.
        if newest.is_marked {
            Ok(())
        } else {
            self.mark()
        }
    }

    fn mark(self) -> Fallible<()> {
        replace_forwards(&self.folder.join(MARKER), MARKER.as_ref(), &|out| {
            Ok(out.write_all(MARKER_TEXT.as_bytes())?)
        })
    }
}
