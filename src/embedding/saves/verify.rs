//! Checks a whole folder.

use std::collections::BTreeMap;
use std::path::Path;

use foldhash::HashMap;

use super::format::{Newest, Save};
use crate::error::{Error, Result};

/// What [`verify`](crate::embedding::StoreFolder::verify) found in a folder.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct VerifyReport {
    /// The [steps](crate::embedding::StoreFolder::steps) that can be restored, because their saves
    /// and all the saves that those depend on are undamaged.
    pub sound_steps: Vec<u64>,
    /// An error for each file that is damaged, missing or unreadable. It names the file.
    pub damaged: Vec<Error>,
    /// The total size of the undamaged files.
    pub bytes: u64,
}

pub(super) fn verify<E: From<Error>>(
    folder: &Path,
    mut progress: impl FnMut(u64, u64) -> Result<(), E>,
) -> Result<VerifyReport, E> {
    let manifest = Newest::read(folder)?.manifest;
    let files = BTreeMap::from_iter(
        manifest
            .saves()
            .flat_map(Save::files)
            .map(|file| (&*file.name, file)),
    );
    let total = files
        .values()
        .fold(0, |total, file| file.bytes.saturating_add(total));
    let (mut faults, mut done, mut bytes) = (HashMap::default(), 0, 0);
    for (name, file) in files {
        progress(done, total)?;
        let fault = match file.verify(folder, |_| true) {
            // A lack of memory says nothing about the file.
            Err(error @ Error::Exhausted { .. }) => return Err(error.into()),
            verified => verified.inspect(|()| bytes += file.bytes).err(),
        };
        faults.insert(name, fault);
        done = file.bytes.saturating_add(done);
    }
    progress(total, total)?;

    // `restore_step` takes the last save of a step, so that is the one that counts.
    let mut is_sound_by_step = HashMap::default();
    for chain in &manifest.chains {
        let mut has_its_rows = true;
        for save in chain {
            has_its_rows &= save
                .contents
                .iter()
                .chain(&save.rows)
                .all(|file| faults[&*file.name].is_none());
            let has_its_dense = save.dense.iter().all(|file| faults[&*file.name].is_none());
            is_sound_by_step.insert(save.step, has_its_rows && has_its_dense);
        }
    }

    // Read the manifest again, because a concurrent save may have deleted old files in the
    // meantime. Those files are not damaged.
    let kept = Newest::read(folder)?.manifest;
    let mut sound_steps = kept.steps();
    sound_steps.retain(|step| is_sound_by_step.get(step) == Some(&true));
    let damaged = kept
        .file_names()
        .into_iter()
        .filter_map(|name| faults.remove(name)?)
        .collect();
    Ok(VerifyReport {
        sound_steps,
        damaged,
        bytes,
    })
}
