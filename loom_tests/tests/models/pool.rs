//! The buffer pool.

use std::sync::Arc;

use tensorhold::{BufferPool, Tensor};
use tensorhold_loom_tests::{Model, Scene, Threads};
use tensorhold_reference::Pick;
use tensorhold_reference::pool::Op::*;
use tensorhold_reference::pool::{Real, Size};

use crate::{scalar, value};

const fn bytes(len: u8) -> Size {
    let (len, wide) = (Pick(len), false);
    Size { len, wide }
}

pub fn models() -> Vec<Model> {
    let empty = Scene::<Real>::new("pool", Pick(3));
    // Its one buffer must be evicted to make room for another of that size.
    let full = empty.after([Give(bytes(2))]);
    let (give, take) = (Give(bytes(2)), Take(bytes(2)));
    let writes = [
        ("give", give.clone()),
        ("take", take.clone()),
        ("clear", Clear),
    ];
    let reads = [("stats", Stats)];

    let mut models = full.matrix(&writes, &reads);
    models.extend([
        (empty.pair("update_against_read", &give, &Stats)).always_unbounded(),
        empty.pair("first_give_against_take", &give, &take),
        empty.pair("two_gives_of_which_one_fits", &give, &Give(bytes(3))),
        Model::new(
            "pool::give_against_the_last_reader",
            2,
            [false, true],
            give_against_reader,
        ),
        Model::new(
            "pool::two_gives_of_one_tensor",
            2,
            [0, 1],
            two_gives_of_one_tensor,
        )
        .of_two_writes(),
    ]);
    models.extend(full.freeze_each(&[&writes[..], &reads].concat()));
    models
}

fn pool_and_two_handles() -> (Arc<BufferPool>, Tensor, Tensor) {
    let tensor = scalar(7);
    (Arc::new(BufferPool::new(2)), tensor.clone(), tensor)
}

/// The memory is kept, and then zeroed, only if the reader has let go.
fn give_against_reader(threads: &Threads) -> bool {
    let (pool, ours, theirs) = pool_and_two_handles();
    let recycle = |pool: &BufferPool| {
        let kept = pool.give(ours);
        assert_eq!(pool.take::<u8>(&[]).unwrap().sum(), 0);
        kept
    };
    let (kept, ()) = threads.race(&pool, recycle, move |_| assert_eq!(value(&theirs), 7));
    assert_eq!(pool.stats().hits, u64::from(kept));
    kept
}

/// The memory is kept once or not at all.
fn two_gives_of_one_tensor(threads: &Threads) -> usize {
    let (pool, ours, theirs) = pool_and_two_handles();
    let kept = threads.race(&pool, |pool| pool.give(ours), |pool| pool.give(theirs));
    let kept = usize::from(kept.0) + usize::from(kept.1);
    assert_eq!(pool.stats().buffers, kept);
    kept
}
