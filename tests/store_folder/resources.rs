//! A store's folder on a disk that fills.

use std::io::ErrorKind;

use tensorhold::embedding::{EmbeddingStore, StoreFollower};
use tensorhold::{Error, Result};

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
#[allow(unsafe_code)]
fn a_follower_whose_cache_fills_the_disk_goes_on_serving_and_leaves_no_file() -> Result<()> {
    let _turn = TURN.lock();
    let (path, cache, run) = (Folder::new(), Folder::new(), Run(60));
    let (store, mut folder, digests) = run.save_steps(path.path(), [3])?;
    // SAFETY: only the follower writes there.
    let follower = unsafe { StoreFollower::options().cache(cache.path()) }.open(path.path())?;
    let files = || cache.join(&cache.names()[0]).read_dir().unwrap().count();
    run.go_to(7, &store)?;
    folder.save(&store.snapshot())?;
    let before = files();
    for room in (0..).step_by(197) {
        match with_room_for(room, || follower.poll()) {
            Err(Error::Io { cause, path, .. }) => {
                assert!(cause.kind() == ErrorKind::FileTooLarge && path.starts_with(cache.path()))
            }
            polled => {
                assert!(polled? && room > 0);
                break;
            }
        }
        assert_eq!(
            (digest(&follower.snapshot()), files()),
            (digests[0], before),
            "with room for {room}"
        );
    }
    assert_eq!(digest(&follower.snapshot()), digest(&store.snapshot()));
    Ok(())
}
