use std::fs;
use std::path::Path;

use tensorhold::embedding::{EmbeddingStore, StoreFolder, StoreFollower, Transport};
use tensorhold::ndarray::{Array2, arr1};
use tensorhold::{Result, Snapshot};

use crate::channels::{Channels, on_ranks};
use crate::common::message;
use crate::job::{JOB, rows, together};

/// Saves each step up to `last`, and says which saves were full.
fn train(
    store: &EmbeddingStore,
    transport: &mut Channels,
    path: &Path,
    last: u64,
) -> Result<Vec<bool>> {
    let mut folder = StoreFolder::open(path)?;
    let save = |step| {
        JOB.go_to(step, store, transport)?;
        let metadata = [("rank", transport.rank().to_string())];
        Ok(folder
            .save_across(transport, &store.snapshot(), metadata)?
            .is_full)
    };
    (store.snapshot().step() + 1..=last).map(save).collect()
}

#[test]
fn a_folder_goes_on_with_any_number_of_ranks_and_is_read_by_one_process() {
    let folder = tempfile::tempdir().unwrap();
    let (path, follower) = (folder.path(), StoreFollower::open(&folder).unwrap());
    for (size, last) in [(3, 2), (2, 4), (1, 5), (5, 7)] {
        let ranks = on_ranks(size, |transport| {
            let store = match last {
                2 => JOB.on_a_rank(transport).unwrap(),
                _ => EmbeddingStore::restore_across(transport, path, None).unwrap(),
            };
            let were_full = train(&store, transport, path, last).unwrap();
            assert_eq!(
                were_full.iter().filter(|&&is_full| is_full).count(),
                // Step 5 gives a table counts, and step 6 another a new optimiser.
                usize::from(last != 4)
            );
            rows(&store.snapshot())
        });
        let expected = JOB.alone(last).unwrap().1;
        assert!(together(ranks) == expected && follower.poll().unwrap());
        for snapshot in [
            follower.snapshot(),
            EmbeddingStore::restore(path).unwrap().snapshot(),
        ] {
            assert!(rows(&snapshot) == expected && snapshot.metadata()["rank"] == "0");
        }
    }
    let restore = |transport: &mut Channels| {
        rows(
            &EmbeddingStore::restore_across(transport, path, Some(5))
                .unwrap()
                .snapshot(),
        )
    };
    assert!(together(on_ranks(4, restore)) == JOB.alone(5).unwrap().1);
}

#[test]
fn a_delta_has_files_only_from_the_ranks_that_changed() {
    let folder = tempfile::tempdir().unwrap();
    let files = || fs::read_dir(&folder).unwrap().count();
    let ranks = on_ranks(3, |transport| {
        let (store, mut saves) = (
            JOB.on_a_rank(transport).unwrap(),
            StoreFolder::open(&folder).unwrap(),
        );
        saves
            .save_across(transport, &store.snapshot(), [("", ""); 0])
            .unwrap();
        let (before, mut writer) = (files(), store.writer(transport.rank() as u64));
        let id = (0..).find(|&id| store.snapshot().rank_of(id) == 1).unwrap();
        writer
            .push(
                &store.table("wide").unwrap(),
                &[id],
                Array2::ones((1, 64)).view(),
            )
            .unwrap();
        let dense = Snapshot::from_iter([("w", arr1(&[transport.rank() as f32]).into())]);
        writer
            .commit()
            .and_then(|()| store.step_across(transport, Some(dense)))
            .unwrap();
        let report = saves
            .save_across(transport, &store.snapshot(), [("", ""); 0])
            .unwrap();
        assert_eq!(
            (report.is_full, report.rows, files()),
            (false, 1, before + 3)
        );
        rows(&store.snapshot())
    });
    let expected = together(ranks);
    for snapshot in [
        StoreFollower::open(&folder).unwrap().snapshot(),
        EmbeddingStore::restore(&folder).unwrap().snapshot(),
    ] {
        assert_eq!(rows(&snapshot), expected);
        assert_eq!(
            snapshot
                .dense()
                .unwrap()
                .get("w")
                .unwrap()
                .view::<f32>()
                .unwrap()[0],
            0.0
        );
    }
}

#[test]
fn a_rank_that_dies_in_a_save_leaves_the_old_save_or_the_new() {
    // A fetch and a step come first, and the step's exchanges depend on whether it evicts.
    let before_the_save = on_ranks(2, |transport| {
        let store = JOB.on_a_rank(transport).unwrap();
        JOB.go_to(1, &store, transport).unwrap();
        let before = transport.deaf_after;
        JOB.go_to(2, &store, transport).unwrap();
        before - transport.deaf_after
    })[0];
    for (victim, exchanges) in (0..8).map(|case| (case / 4, case % 4)) {
        let folder = tempfile::tempdir().unwrap();
        on_ranks(2, |transport| {
            let store = JOB.on_a_rank(transport).unwrap();
            train(&store, transport, folder.path(), 1).unwrap();
            if transport.rank() == victim {
                transport.deaf_after = before_the_save + exchanges;
            }
            train(&store, transport, folder.path(), 2).ok();
        });
        // Rank 0 commits once it has received the third exchange.
        let step = if exchanges + victim >= 3 { 2 } else { 1 };
        assert!(
            rows(&EmbeddingStore::restore(&folder).unwrap().snapshot())
                == JOB.alone(step).unwrap().1
        );
    }
}

#[test]
fn faults_of_a_folder_are_every_ranks_error() {
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    on_ranks(2, |transport| {
        let (store, own) = (
            JOB.on_a_rank(transport).unwrap(),
            folders[transport.rank()].path(),
        );
        let said = message(train(&store, transport, own, 1));
        assert!(
            said.contains("rank 0's `manifest-000000000001.json`; all ranks must share one folder"),
            "{said}"
        );
        assert_eq!(fs::read_dir(&folders[1]).unwrap().count(), 0);
        let said = message(
            StoreFolder::open(&folders[0])
                .unwrap()
                .save(&store.snapshot()),
        );
        assert!(said.contains("`save_across`"), "{said}");
        let said = message(
            store
                .snapshot()
                .export_to(&store.table("wide").unwrap(), own.join("a.safetensors")),
        );
        assert!(said.contains("only one rank's rows"), "{said}");

        train(&store, transport, folders[0].path(), 2).unwrap();
        let said = message(EmbeddingStore::restore_across(transport, own, None));
        assert!(said.starts_with("rank 1 failed: cannot load"), "{said}");
        train(&store, transport, folders[0].path(), 3).unwrap();
        let step = Some(2 + transport.rank() as u64);
        let said = message(EmbeddingStore::restore_across(transport, &folders[0], step));
        assert!(said.contains("rank 1 has the store of step 3"), "{said}");

        // Rank 1's folder now has manifests too, but rank 0 does not find its files.
        let (other, mut folder) = (EmbeddingStore::new(1), StoreFolder::open(own).unwrap());
        for _ in 0..5 * transport.rank() {
            folder.save(&other.snapshot()).unwrap();
        }
        let said = message(train(&store, transport, own, 4));
        assert!(
            said.contains("which this save wrote; all ranks must share"),
            "{said}"
        );
    });
}

#[test]
fn rank_0_refuses_another_run_for_all_and_overwrites_for_all() {
    let folder = tempfile::tempdir().unwrap();
    on_ranks(2, |transport| {
        train(
            &JOB.on_a_rank(transport).unwrap(),
            transport,
            folder.path(),
            2,
        )
        .unwrap();
        let forgetful = JOB.on_a_rank(transport).unwrap();
        let said = message(train(&forgetful, transport, folder.path(), 1));
        assert!(
            said.starts_with("rank 0 failed") && said.contains("another run"),
            "{said}"
        );

        let mut saves = StoreFolder::open(&folder)
            .unwrap()
            .overwrite(transport.rank() == 0);
        saves
            .save_across(transport, &forgetful.snapshot(), [("", ""); 0])
            .unwrap();
        assert_eq!(saves.steps().unwrap(), [1]);
    });
}
