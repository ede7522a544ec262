//! A save that does not finish leaves the previous checkpoint.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tensorhold::checkpoint::{self, Options};
use tensorhold::{Error, Result};

use crate::common::{in_parallel, message, while_repeating};
use crate::support::{Folder, assert_same, kinds, model};

/// Calls `action` at the report of progress numbered `nth`, from 0.
fn at_report(
    options: &Options,
    nth: usize,
    action: impl Fn() -> Result<()> + Send + Sync + 'static,
) -> Options {
    let reports = AtomicUsize::new(0);
    options
        .clone()
        .progress(move |_| match reports.fetch_add(1, SeqCst) == nth {
            true => action(),
            false => Ok(()),
        })
}

/// A save of [`model`] reports its start, and each of its tensors.
const REPORTS: usize = 5;

#[test]
fn a_save_that_is_cancelled_or_panics_at_any_point_changes_nothing() -> Result<()> {
    for (name, options) in kinds() {
        let folder = Folder::new();
        options.save(&model(1), folder.join(name))?;
        let before = folder.contents();
        // Saving the same contents again gives shards the names that the old ones have.
        for (nth, step) in (0..REPORTS).flat_map(|nth| [(nth, 1), (nth, 2)]) {
            let save = |options: Options| options.save(&model(step), folder.join(name));
            let cancelled = save(at_report(&options, nth, || Err(Error::other("stop"))));
            assert!(matches!(cancelled, Err(Error::Other(_))), "{cancelled:?}");
            assert_eq!(folder.contents(), before);

            let panicking = at_report(&options, nth, || panic!("stop"));
            assert!(catch_unwind(AssertUnwindSafe(|| save(panicking))).is_err());
            assert_eq!(folder.contents(), before);
        }
    }
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn what_a_kill_would_leave_loads_and_the_next_save_clears_it() -> Result<()> {
    use std::sync::{Arc, Mutex};

    for (name, options) in kinds() {
        let clean = Folder::new();
        options.save(&model(3), clean.join(name))?;
        for nth in 0..REPORTS {
            let (folder, left) = (Arc::new(Folder::new()), Arc::new(Mutex::new(None)));
            options.save(&model(1), folder.join(name))?;
            let files_before = folder.names().len();
            let (watched, copy) = (folder.clone(), left.clone());
            let photographed = at_report(&options, nth, move || {
                *copy.lock().unwrap() = Some(watched.contents());
                Ok(())
            });
            photographed.save(&model(2), folder.join(name))?;

            let killed = Folder::new();
            for (name, bytes) in left.lock().unwrap().take().unwrap() {
                killed.write(&name, bytes);
            }
            assert!(killed.names().len() > files_before);
            assert_same(&checkpoint::load(killed.join(name))?, &model(1));
            options.save(&model(3), killed.join(name))?;
            assert_eq!(killed.contents(), clean.contents());
        }
    }
    Ok(())
}

#[test]
fn racing_saves_take_turns_and_loads_meet_only_whole_checkpoints() -> Result<()> {
    for (name, options) in kinds() {
        let folder = Folder::new();
        let path = &folder.join(name);
        options.save(&model(0), path)?;
        let files = folder.names().len();
        let loader = |_| {
            || {
                let loaded = checkpoint::load(path)?;
                assert_same(&loaded, &model(loaded.get("a")?.view::<i64>()?[0]));
                Ok(())
            }
        };
        let saver =
            |thread| (0..6).try_for_each(|step| options.save(&model(thread as i64 + step), path));
        while_repeating(1, loader, || in_parallel(3, saver))
            .into_iter()
            .collect::<Result<()>>()?;
        assert_eq!(folder.names().len(), files);
    }
    Ok(())
}

#[test]
fn a_save_does_not_wait_for_one_to_another_path() -> Result<()> {
    let folder = Folder::new();
    let other = folder.join("other");
    let nested = at_report(&Options::new(), 1, move || {
        checkpoint::save(&model(2), &other)
    });
    nested.save(&model(1), folder.join("outer"))?;
    assert_same(&checkpoint::load(folder.join("outer"))?, &model(1));
    assert_same(&checkpoint::load(folder.join("other"))?, &model(2));
    Ok(())
}

#[test]
fn a_name_may_be_as_long_as_the_system_allows() -> Result<()> {
    let (folder, name) = (Folder::new(), "m".repeat(255));
    checkpoint::save(&model(1), folder.join(&name))?;
    assert_eq!(folder.names(), [name]);
    Ok(())
}

#[cfg(unix)]
#[test]
fn new_files_get_the_old_ones_permissions() -> Result<()> {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    for (name, options) in kinds() {
        let folder = Folder::new();
        options.save(&model(1), folder.join(name))?;
        fs::set_permissions(folder.join(name), Permissions::from_mode(0o640)).unwrap();
        options.save(&model(2), folder.join(name))?;
        for file in folder.names() {
            assert_eq!(
                fs::metadata(folder.join(&file))
                    .unwrap()
                    .permissions()
                    .mode()
                    & 0o777,
                0o640
            );
        }
    }
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_link_is_replaced_and_its_target_is_left() -> Result<()> {
    let folder = Folder::new();
    checkpoint::save(&model(1), folder.join("first"))?;
    std::os::unix::fs::symlink("first", folder.join("latest")).unwrap();
    checkpoint::save(&model(2), folder.join("latest"))?;
    assert_same(&checkpoint::load(folder.join("first"))?, &model(1));
    assert_same(&checkpoint::load(folder.join("latest"))?, &model(2));
    Ok(())
}

#[test]
fn a_draft_whose_owner_cannot_be_seen_stays_until_it_is_old() -> Result<()> {
    let draft = ".tensorhold-0123456789abcdef-0000000000000007-0000000000000001.draft";
    let folder = Folder::new();
    folder.write(".tensorhold-0123456789abcdef.lock", "");
    let path = folder.write(draft, "half of step 100");
    checkpoint::save(&model(1), folder.join("step-200"))?;
    assert_eq!(folder.names(), [draft, "step-200"]);

    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    checkpoint::save(&model(1), folder.join("step-200"))?;
    assert_eq!(folder.names(), ["step-200"]);
    Ok(())
}

#[test]
fn a_stalled_save_whose_drafts_were_removed_fails_and_changes_nothing() -> Result<()> {
    for (name, options) in kinds() {
        let folder = Folder::new();
        options.save(&model(1), folder.join(name))?;
        let path = folder.path().to_owned();
        let stalled = at_report(&options, 0, move || {
            let files = std::fs::read_dir(&path)
                .unwrap()
                .map(|file| file.unwrap().path());
            let drafts = files.filter(|file| file.extension().is_some_and(|end| end == "draft"));
            drafts.for_each(|draft| std::fs::remove_file(draft).unwrap());
            Ok(())
        });
        let said = message(stalled.save(&model(2), folder.join(name)));
        assert!(
            said.ends_with("its draft was removed during the save"),
            "{said}"
        );
        assert_same(&checkpoint::load(folder.join(name))?, &model(1));
    }
    Ok(())
}
