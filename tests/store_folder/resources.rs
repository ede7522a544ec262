//! A store's folder on a disk that fills.

use std::io::ErrorKind;

use tensorhold::embedding::EmbeddingStore;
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
