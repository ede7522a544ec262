//! A restored store is the saved one, in all that later steps depend on.

use proptest::prelude::*;
use tensorhold::embedding::{
    DType, EmbeddingStore, Optimizer, StoreFolder, StoreFollower, StoreSnapshot, TableConfig,
};
use tensorhold::ndarray::Array2;
use tensorhold::{Result, checkpoint};

use crate::common::{message, while_repeating};
use crate::forging::edit_contents;
use crate::run::{Run, digest, digest_of};
use crate::support::Folder;

#[derive(Clone, Copy, Debug)]
enum Op {
    Steps(u64),
    Save,
    /// Goes back to the newest save, or to an earlier one.
    Crash(usize),
    Poll,
}

fn op() -> impl Strategy<Value = Op> {
    prop_oneof![
        3 => (1..5_u64).prop_map(Op::Steps),
        3 => Just(Op::Save),
        1 => prop_oneof![Just(0), 0..4_usize].prop_map(Op::Crash),
        1 => Just(Op::Poll),
    ]
}

/// A follower may have its tables in another order than its trainer, once one has been dropped and added again.
fn digest_by_name(snapshot: &StoreSnapshot) -> u64 {
    let mut tables = Vec::from_iter(snapshot.tables());
    tables.sort_by_key(|table| table.name());
    digest_of(snapshot, tables)
}

fn counts(store: &EmbeddingStore) -> Vec<(usize, usize, f64, TableConfig)> {
    let snapshot = store.snapshot();
    let count = |table| {
        (
            snapshot.len(table),
            snapshot.stats(table).waiting,
            store.learning_rate(table).unwrap(),
            store.config(table).unwrap(),
        )
    };
    snapshot.tables().map(count).collect()
}

fn check_crashes(run: Run, max_deltas: usize, ops: &[Op]) -> Result<()> {
    let (path, unbroken) = (Folder::new(), run.start()?);
    let open = || StoreFolder::open(path.path()).map(|folder| folder.max_deltas(max_deltas));
    let (mut store, mut folder, mut expected) = (run.start()?, open()?, Vec::new());
    let follower = StoreFollower::open(path.path())?;
    run.go_changing_to(if max_deltas.is_multiple_of(2) { 2 } else { 14 }, &store)?;
    for &op in [Op::Save]
        .iter()
        .chain(ops)
        .chain(&[Op::Save, Op::Poll, Op::Crash(0), Op::Steps(8)])
    {
        match op {
            Op::Steps(count) => run.go_changing_to(store.snapshot().step() + count, &store)?,
            Op::Save => drop(folder.save(&store.snapshot())?),
            Op::Crash(back) => {
                let steps = folder.steps()?;
                store = EmbeddingStore::restore_step(
                    path.path(),
                    steps[steps.len().saturating_sub(1 + back)],
                )?;
                folder = open()?;
            }
            Op::Poll => {
                follower.poll()?;
                assert_eq!(folder.steps()?.last(), Some(&follower.snapshot().step()));
            }
        }
        while expected.len() as u64 <= store.snapshot().step() {
            expected.push((digest_by_name(&unbroken.snapshot()), counts(&unbroken)));
            run.go_changing_to(expected.len() as u64, &unbroken)?;
        }
        let (trained, served) = (store.snapshot(), follower.snapshot());
        assert_eq!(
            (digest_by_name(&trained), counts(&store)),
            expected[trained.step() as usize],
            "{op:?}"
        );
        assert!(
            served.step() == 0 || digest_by_name(&served) == expected[served.step() as usize].0,
            "{op:?}"
        );
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]
    #[test]
    fn any_saves_and_crashes_give_the_unbroken_runs_bits(
        ids in prop_oneof![Just(16), Just(150)],
        max_deltas in 0..6_usize,
        ops in prop::collection::vec(op(), 0..16),
    ) {
        check_crashes(Run(ids), max_deltas, &ops).unwrap();
    }
}

#[test]
fn a_save_beside_steps_has_its_snapshots_step() -> Result<()> {
    let (path, run) = (Folder::new(), Run(100));
    let (store, mut folder, _) = run.save_steps(path.path(), [0])?;
    while_repeating(
        1,
        |_| || run.step(&store),
        || {
            (0..10).try_for_each(|_| {
                let snapshot = store.snapshot();
                while store.snapshot().step() < snapshot.step() + 2 {
                    std::thread::yield_now();
                }
                folder.save(&snapshot)?;
                assert_eq!(
                    digest(&EmbeddingStore::restore(path.path())?.snapshot()),
                    digest(&snapshot)
                );
                Ok(())
            })
        },
    )
}

#[test]
fn a_large_table_takes_several_files_whose_rows_straddle_blocks() -> Result<()> {
    let (path, store) = (Folder::new(), EmbeddingStore::new(1));
    let table = store.add_table(
        "items",
        TableConfig::new(5).optimizer(Optimizer::rowwise_adagrad(0.1)),
    )?;
    let train = |store: &EmbeddingStore, ids: std::ops::Range<u64>| {
        let (table, ids, mut writer) =
            (store.table("items")?, Vec::from_iter(ids), store.writer(0));
        writer.push(&table, &ids, writer.lookup(&table, &ids)?.view())?;
        writer.commit().and_then(|()| store.step())
    };
    train(&store, 0..70_000)?;
    let mut folder = StoreFolder::open(path.path())?;
    folder.save(&store.snapshot())?;
    assert_eq!(
        path.names()
            .iter()
            .filter(|name| name.contains("-rows-"))
            .count(),
        2
    );
    train(&store, 69_000..71_000)?;
    assert_eq!(folder.save(&store.snapshot())?.rows, 2000);

    let restored = EmbeddingStore::restore(path.path())?;
    assert_eq!(
        digest(&StoreFollower::open(path.path())?.snapshot()),
        digest(&store.snapshot())
    );
    for store in [&store, &restored] {
        train(store, 60_000..72_000)?;
    }
    assert_eq!(digest(&restored.snapshot()), digest(&store.snapshot()));

    store
        .snapshot()
        .export_to(&table, path.join("items.safetensors"))?;
    let (exported, (ids, rows)) = (
        checkpoint::load(path.join("items.safetensors"))?,
        store.snapshot().export(&table)?,
    );
    assert_eq!(
        exported.get("ids")?.view::<u64>()?.as_slice(),
        Some(&ids[..])
    );
    assert_eq!(exported.get("weights")?.view::<f32>()?, rows.into_dyn());
    Ok(())
}

#[test]
fn an_export_is_plain_safetensors_even_of_no_rows() -> Result<()> {
    let (path, store) = (Folder::new(), EmbeddingStore::new(1));
    let table = store.add_table("items", TableConfig::new(2))?;
    for ids in [&[][..], &[u64::MAX, 0]] {
        let mut writer = store.writer(0);
        writer.assign(&table, ids, Array2::ones((ids.len(), 2)).view())?;
        writer.commit().and_then(|()| store.step())?;
        store.snapshot().export_to(&table, path.join("t"))?;
        let bytes = std::fs::read(path.join("t")).unwrap();
        let theirs = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        assert_eq!(theirs.tensor("weights").unwrap().shape(), [ids.len(), 2]);
        assert_eq!(
            theirs.tensor("ids").unwrap().data(),
            Vec::from_iter(ids.iter().rev().flat_map(|id| id.to_le_bytes()))
        );
    }
    assert!(
        message(store.snapshot().export_to(&table, path.join("t.npz")))
            .contains("use `.safetensors`")
    );
    assert_eq!(path.names(), ["t"]);
    Ok(())
}

#[test]
fn tables_and_their_settings_may_differ_between_the_saves_of_a_chain() -> Result<()> {
    let path = Folder::new();
    let (store, mut folder, _) = Run(16).save_steps(path.path(), [5])?;
    let (follower, with_users) = (StoreFollower::open(path.path())?, store.snapshot());
    let (users, items) = (
        follower.table("users")?,
        with_users.tables().nth(1).unwrap(),
    );
    // The delta loses the first table, which moves the others up.
    store.drop_table(&store.table("users")?)?;
    store.reconfigure(items, store.config(items)?.admit_after(9))?;
    Run(16).step(&store)?;
    assert!(!folder.save(&store.snapshot())?.is_full && follower.poll()?);
    assert!(message(follower.snapshot().lookup(&users, &[1])).contains("`users`"));

    let restored = EmbeddingStore::restore(path.path())?;
    for snapshot in [
        restored.snapshot(),
        StoreFollower::open(path.path())?.snapshot(),
        follower.snapshot(),
    ] {
        assert_eq!(snapshot.tables().len(), 3);
        for table in snapshot.tables() {
            assert_eq!(
                snapshot.config(table)?,
                store.config(&store.table(table.name())?)?
            );
            assert_eq!(
                snapshot.export(table)?,
                store.snapshot().export(&store.table(table.name())?)?
            );
        }
    }

    edit_contents(path.path(), "/0/1", |contents| {
        contents["tables"][0]["settings"]["dim"] = 17.into()
    });
    assert!(
        message(EmbeddingStore::restore(path.path())).contains("the save before has no such rows")
    );

    // After a rollback, the follower's handle on the dropped table reads it again.
    assert!(folder.save(&with_users)?.is_full && follower.poll()?);
    assert_eq!(
        follower.snapshot().export(&users)?,
        with_users.export(with_users.tables().next().unwrap())?
    );
    Ok(())
}

#[test]
fn a_snapshot_from_before_a_drop_is_no_delta_on_one_from_after_it() -> Result<()> {
    let path = Folder::new();
    let (store, mut folder, digests) = Run(16).save_steps(path.path(), [5])?;
    let before = store.snapshot();
    store.drop_table(&store.table("users")?)?;
    assert!(!folder.save(&store.snapshot())?.is_full && folder.save(&before)?.is_full);
    assert_eq!(
        digest(&EmbeddingStore::restore(path.path())?.snapshot()),
        digests[0]
    );
    Ok(())
}

#[test]
fn a_table_that_a_save_lacks_is_carried_over_with_its_state_and_its_rows_ages() -> Result<()> {
    for saved_step in [0, 40] {
        let (path, empty) = (Folder::new(), EmbeddingStore::new(u64::MAX - 1));
        (0..saved_step).try_for_each(|_| empty.step().map(drop))?;
        StoreFolder::open(path.path())?.save(&empty.snapshot())?;
        let current = Run(16).start()?;
        Run(16).go_to(9, &current)?;
        let users = current.table("users")?;
        current.reconfigure(&users, current.config(&users)?.dtype(DType::F32))?;

        let carried = EmbeddingStore::restore_over(path.path(), &current.snapshot())?;
        assert_eq!(
            (counts(&carried), carried.snapshot().step()),
            (counts(&current), saved_step.max(1))
        );
        let train = |store: &EmbeddingStore| {
            let (users, mut writer) = (store.table("users")?, store.writer(0));
            writer.push(&users, &Vec::from_iter(0..20), Array2::ones((20, 3)).view())?;
            writer.commit().and_then(|()| store.step())?;
            store.snapshot().export(&users)
        };
        // In a store of one step, no row can be older than that.
        assert!(
            saved_step == 0 || (0..3).all(|_| train(&carried).unwrap() == train(&current).unwrap())
        );
        StoreFolder::open(path.path())?.save(&carried.snapshot())?;
        assert_eq!(
            digest(&EmbeddingStore::restore(path.path())?.snapshot()),
            digest(&carried.snapshot())
        );
    }
    Ok(())
}
