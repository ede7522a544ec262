//! Saves that overlap because `flock` excludes nobody, as between machines on NFS with `nolock`.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use tensorhold::checkpoint::{self, Options};
use tensorhold::{Error, Result};

use crate::TURN;
use crate::common::{in_parallel, while_repeating};
use crate::support::{Folder, assert_same, kinds, model};

static LOCKS_WORK: AtomicBool = AtomicBool::new(true);

/// Takes the place of the C library's, for all of this program.
#[unsafe(no_mangle)]
extern "C" fn flock(file: libc::c_int, operation: libc::c_int) -> libc::c_int {
    if !LOCKS_WORK.load(SeqCst) {
        return 0;
    }
    // SAFETY: the call takes two numbers, and touches no memory.
    unsafe { libc::syscall(libc::SYS_flock, file, operation) as libc::c_int }
}

fn without_locks<T>(work: impl FnOnce() -> T) -> T {
    let worked = LOCKS_WORK.swap(false, SeqCst);
    let result = work();
    LOCKS_WORK.store(worked, SeqCst);
    result
}

/// Calls `action` at the report of progress numbered `nth`, from 0.
fn at_report(
    options: &Options,
    nth: usize,
    action: impl FnOnce() -> Result<()> + Send + 'static,
) -> Options {
    let (reports, action) = (AtomicUsize::new(0), Mutex::new(Some(action)));
    options
        .clone()
        .progress(move |_| match reports.fetch_add(1, SeqCst) == nth {
            true => action.lock().unwrap().take().unwrap()(),
            false => Ok(()),
        })
}

/// Equal steps give shards equal names, so each overlap is tried with every equality.
#[test]
fn a_save_inside_another_loses_neither() -> Result<()> {
    let _turn = TURN.lock();
    let steps = [(1, 1), (1, 2), (2, 1), (2, 2), (2, 3)];
    for (name, options) in kinds().into_iter().take(3) {
        for (nth, (outer, inner)) in (0..5).flat_map(|nth| steps.map(|pair| (nth, pair))) {
            for (outer_locks, outer_fails) in [(false, false), (true, false), (false, true)] {
                let folder = Folder::new();
                let (path, plain) = (folder.join(name), options.clone());
                options.save(&model(1), &path)?;
                let files = folder.names().len();
                let overlapped = at_report(&options, nth, move || {
                    without_locks(|| plain.save(&model(inner), &path))?;
                    assert_same(&checkpoint::load(&path)?, &model(inner));
                    if outer_fails {
                        Err(Error::other("stop"))
                    } else {
                        Ok(())
                    }
                });
                let save = || overlapped.save(&model(outer), folder.join(name));
                let saved = if outer_locks {
                    save()
                } else {
                    without_locks(save)
                };

                assert_eq!(saved.is_err(), outer_fails, "{saved:?}");
                let last = if outer_fails { inner } else { outer };
                assert_same(&checkpoint::load(folder.join(name))?, &model(last));
                without_locks(|| options.save(&model(4), folder.join(name)))?;
                assert_eq!(folder.names().len(), files, "{:?}", folder.names());
            }
        }
    }
    Ok(())
}

#[test]
fn racing_saves_all_succeed_and_loads_meet_only_whole_checkpoints() -> Result<()> {
    let _turn = TURN.lock();
    for (name, options) in kinds().into_iter().take(2) {
        let folder = Folder::new();
        let path = &folder.join(name);
        options.save(&model(0), path)?;
        let load = || {
            let loaded = checkpoint::load(path)?;
            assert_same(&loaded, &model(loaded.get("a")?.view::<i64>()?[0]));
            Ok(())
        };
        let saver = |_| (0..20).try_for_each(|step| options.save(&model(step % 2), path));
        let saved = without_locks(|| while_repeating(1, |_| load, || in_parallel(3, saver)));
        saved
            .into_iter()
            .try_for_each(|saved| saved.and_then(|()| load()))?;
    }
    Ok(())
}
