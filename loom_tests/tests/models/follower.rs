//! A follower moves to a new save, against a reader. The saves and the cache are real files.

use std::sync::Arc;

use tempfile::TempDir;
use tensorhold::embedding::{
    EmbeddingStore, StoreFolder, StoreFollower, StoreSnapshot, TableConfig,
};
use tensorhold::ndarray::Array2;
use tensorhold_loom_tests::Model;

/// A table of this size gets an overlay for one changed row, and a new base when all have changed. Without a cache, any change makes a copy of it.
const IDS: usize = 6;

fn scratch() -> TempDir {
    tempfile::tempdir_in("/dev/shm")
        .or_else(|_| tempfile::tempdir())
        .unwrap()
}

/// Saves a step that gives the first so many ids of each table its own number.
fn save_a_step(store: &EmbeddingStore, folder: &mut StoreFolder, ids: usize) {
    let (mut writer, snapshot) = (store.writer(0), store.snapshot());
    let rows = Array2::from_elem((ids, 1), snapshot.step() as f32 + 1.0);
    for table in snapshot.tables() {
        writer
            .assign(table, &Vec::from_iter(0..ids as u64), rows.view())
            .unwrap();
    }
    writer.commit().and_then(|()| store.step()).unwrap();
    folder.save(&store.snapshot()).unwrap();
}

/// The step, and the first id's weight in the first table and in the last.
fn read(snapshot: &StoreSnapshot) -> [u64; 3] {
    let weight = |table| snapshot.lookup(table, &[0]).unwrap()[[0, 0]] as u64;
    let weights = Vec::from_iter(snapshot.tables().map(weight));
    [snapshot.step(), weights[0], weights[weights.len() - 1]]
}

/// A follower of step 1, with a delta of so many `ids` waiting for it. Without a cache it has one table, since a second is too much to exhaust.
fn behind(is_cached: bool, ids: usize) -> (StoreFollower, [TempDir; 2]) {
    let (paths, store) = ([scratch(), scratch()], EmbeddingStore::new(1));
    for name in &["users", "items"][..1 + usize::from(is_cached)] {
        store.add_table(name, TableConfig::new(1)).unwrap();
    }
    let (mut folder, mut options) = (
        StoreFolder::open(&paths[0]).unwrap(),
        StoreFollower::options(),
    );
    save_a_step(&store, &mut folder, IDS);
    if is_cached {
        #[allow(unsafe_code)]
        // SAFETY: only this follower uses that folder.
        let cached = unsafe { options.cache(&paths[1]) };
        options = cached;
    }
    let follower = options.open(&paths[0]).unwrap();
    save_a_step(&store, &mut folder, ids);
    (follower, paths)
}

/// The second poll frees whatever the first has replaced, unless the reader has it.
fn against_a_reader(name: &str, is_cached: bool, ids: usize) -> Model {
    let allowed = [1, 2].map(|step| [step; 3]);
    let model = Model::new(
        &format!("follower::{name}_against_read"),
        3,
        allowed,
        move |threads| {
            let (follower, _paths) = threads
                .spawn_large(move || behind(is_cached, ids))
                .join()
                .unwrap();
            let follower = Arc::new(follower);
            let polled = follower.clone();
            let poller = threads
                .spawn_large(move || assert!(polled.poll().unwrap() && !polled.poll().unwrap()));
            let seen = read(&follower.snapshot());
            poller.join().unwrap();
            assert_eq!(read(&follower.snapshot()), [2; 3]);
            seen
        },
    );
    let model = model.without_the_epoch();
    if is_cached {
        model.always_unbounded()
    } else {
        model
    }
}

pub fn models() -> Vec<Model> {
    vec![
        against_a_reader("new_base", true, IDS),
        against_a_reader("new_overlay", true, 1),
        against_a_reader("private_copy", false, 1),
    ]
}
