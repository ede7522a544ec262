//! A store's folder on a disk that fills, and with locks that exclude nobody.

use std::io::ErrorKind;

use tensorhold::embedding::{EmbeddingStore, StoreFolder};
use tensorhold::{Error, Result};

use crate::common::{in_parallel, while_repeating};
use crate::local_locks::without_locks;
use crate::run::{Run, digest};
use crate::support::Folder;
use crate::{TURN, with_room_for};

#[test]
fn a_save_that_fills_the_disk_changes_nothing_and_a_later_one_has_its_rows() -> Result<()> {
    let _turn = TURN.lock();
    for max_deltas in [0, 9] {
        let (path, run) = (Folder::new(), Run(16));
        let (store, folder, _) = run.save_steps(path.path(), [3])?;
        let (mut folder, before) = (folder.max_deltas(max_deltas).keep_older(0), path.contents());
        run.go_to(7, &store)?;
        for room in (0..).step_by(197) {
            match with_room_for(room, || folder.save(&store.snapshot())) {
                Err(Error::Io { cause, .. }) => assert_eq!(cause.kind(), ErrorKind::FileTooLarge),
                saved => {
                    assert_eq!((saved?.is_full, room > 0), (max_deltas == 0, true));
                    break;
                }
            }
            assert_eq!(path.contents(), before, "with room for {room}");
        }
        assert_eq!(
            digest(&EmbeddingStore::restore(path.path())?.snapshot()),
            digest(&store.snapshot())
        );
    }
    Ok(())
}

#[test]
fn savers_that_no_lock_keeps_apart_leave_only_whole_saves() -> Result<()> {
    let _turn = TURN.lock();
    let path = Folder::new();
    let digests = [16, 17, 18]
        .map(|ids| Run(ids).save_steps(path.path(), 0..=12).unwrap().2)
        .concat();
    let restore = || {
        assert!(digests.contains(&digest(&EmbeddingStore::restore(path.path())?.snapshot())));
        Ok(())
    };
    let save = |saver| {
        let (run, mut folder) = (
            Run(16 + saver),
            StoreFolder::open(path.path())?.keep_older(0),
        );
        let store = run.start()?;
        for _ in 0..12 {
            run.step(&store)?;
            if let Err(error) = folder.save(&store.snapshot()) {
                assert!(
                    error.to_string().contains("its draft was removed"),
                    "{error}"
                );
            }
        }
        restore()
    };
    let saved = without_locks(|| while_repeating(1, |_| restore, || in_parallel(3, save)));
    saved.into_iter().collect()
}
