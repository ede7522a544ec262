//! Calls on files and across ranks have large frames, and still leave a model's thread room for the user's own.

use std::hint::black_box;
use std::path::{Path, PathBuf};

use loom::sync::mpsc::{Receiver, Sender, channel};
use tensorhold::embedding::{
    EmbeddingStore, StoreFolder, StoreFollower, Table, TableConfig, Transport,
};
use tensorhold::ndarray::{Array2, arr1};
use tensorhold::{AveragingProxy, ConcurrentHolder, Error, Holder, Result, Round, checkpoint};

const IDS: [u64; 10] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9];

/// Runs `work` with a quarter of a loom thread's stack already taken.
#[inline(never)]
fn under_large_frames<R>(work: impl FnOnce() -> Result<R>) -> R {
    let frames = [0_u8; 8 << 10];
    let result = work().unwrap();
    black_box(&frames);
    result
}

fn empty_folder(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = std::fs::remove_dir_all(&path);
    std::fs::create_dir_all(&path).unwrap();
    path
}

/// Commits a gradient for each of [`IDS`].
fn commit(store: &EmbeddingStore, items: &Table, key: u64) -> Result<()> {
    let mut writer = store.writer(key);
    writer.push(items, &IDS, Array2::ones((IDS.len(), 64)).view())?;
    writer.commit()
}

#[test]
fn checkpoints_are_saved_and_loaded() {
    for name in ["a.safetensors", "a.npz", "a.safetensors.index.json"] {
        loom::model(move || {
            let (path, holder) = (
                empty_folder("checkpoints").join(name),
                ConcurrentHolder::new(),
            );
            holder.set("a", arr1(&[1_u8, 2]).into()).unwrap();
            let options = checkpoint::Options::new().compress(name.ends_with("npz"));
            under_large_frames(|| options.save(&holder.snapshot(), &path));
            let loaded = under_large_frames(|| checkpoint::load(&path));
            let opened = under_large_frames(|| checkpoint::open(&path)?.get("a"));
            assert_eq!((loaded.len(), opened.shape()), (1, &[2][..]));
        });
    }
}

#[test]
fn a_store_is_saved_exported_restored_and_followed() {
    loom::model(|| {
        let (path, store) = (empty_folder("store"), EmbeddingStore::new(1));
        let items = store.add_table("items", TableConfig::new(64)).unwrap();
        for _ in 0..2 {
            under_large_frames(|| commit(&store, &items, 0).and_then(|()| store.step()));
            under_large_frames(|| StoreFolder::open(path.join("saves"))?.save(&store.snapshot()));
        }
        under_large_frames(|| {
            store
                .snapshot()
                .export_to(&items, path.join("items.safetensors"))
        });
        let path = path.join("saves");
        let steps = under_large_frames(|| StoreFolder::open(&path)?.steps());
        let restored = under_large_frames(|| EmbeddingStore::restore(&path));
        let follower = under_large_frames(|| StoreFollower::open(&path));
        assert_eq!(steps, [1, 2]);
        assert_eq!(
            (restored.snapshot().step(), follower.snapshot().step()),
            (2, 2)
        );
    });
}

/// One of two ranks, each a thread of the model.
struct Peer {
    rank: usize,
    to: Sender<Vec<u8>>,
    from: Receiver<Vec<u8>>,
}

impl Transport for Peer {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        2
    }

    fn all_to_all(&mut self, mut messages: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let theirs = &mut messages[1 - self.rank];
        self.to.send(std::mem::take(theirs)).map_err(Error::other)?;
        *theirs = self.from.recv().map_err(Error::other)?;
        Ok(messages)
    }
}

/// Returns how many rows the rank has after a step, a save and a restore.
fn run_rank(mut peer: Peer, path: &Path) -> usize {
    let store = EmbeddingStore::sharded(1, &peer).unwrap();
    let items = store.add_table("items", TableConfig::new(64)).unwrap();
    under_large_frames(|| store.fetch_across(&mut peer, [(&items, &IDS[..])]));
    under_large_frames(|| store.sum_gradients_across(&mut peer, &[]));
    commit(&store, &items, peer.rank as u64).unwrap();
    under_large_frames(|| store.step_across(&mut peer, None));
    under_large_frames(|| {
        StoreFolder::open(path)?.save_across(&mut peer, &store.snapshot(), [("a", "b")])
    });
    let store = under_large_frames(|| EmbeddingStore::restore_across(&mut peer, path, None));
    store.snapshot().len(&store.table("items").unwrap())
}

/// Runs `rank` on two threads of a model, and returns what each returned.
fn on_two_ranks<R: 'static>(rank: impl Fn(Peer) -> R + Clone + 'static) -> [R; 2] {
    let ((to_second, from_first), (to_first, from_second)) = (channel(), channel());
    let peer = |rank, to, from| Peer { rank, to, from };
    let theirs = rank.clone();
    let second = loom::thread::spawn(move || theirs(peer(1, to_first, from_first)));
    let first = rank(peer(0, to_second, from_second));
    [first, second.join().unwrap()]
}

fn without_preemptions() -> loom::model::Builder {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(0);
    model
}

#[test]
fn two_ranks_fetch_step_save_and_restore() {
    without_preemptions().check(|| {
        let path = empty_folder("ranks");
        let [first, second] = on_two_ranks(move |peer| run_rank(peer, &path));
        assert_eq!(first + second, IDS.len());
    });
}

#[test]
fn two_ranks_run_a_round() {
    without_preemptions().check(|| {
        let means = on_two_ranks(|mut peer| {
            let table = AveragingProxy::new(Array2::<f32>::zeros((1, 4)));
            under_large_frames(|| {
                Round::new(2)?.run_across(&mut peer, [&table], |worker, [table]| {
                    table.writeable(0)?[0] = 1.0 + worker as f32;
                    Ok(())
                })
            });
            table.snapshot().row(0).unwrap()[0]
        });
        assert_eq!(means, [1.5; 2]);
    });
}
