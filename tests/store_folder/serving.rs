//! What a server asks of a follower: fewer bits, changes, little memory, and a word on its health.

use std::collections::BTreeMap;

use tensorhold::embedding::{
    Bags, EmbeddingStore, Metric, Precision, StoreFolder, StoreFollower, StoreSnapshot, Table,
    TableConfig,
};
use tensorhold::ndarray::{Array1, Array2, Axis};
use tensorhold::{Error, Result, checkpoint};

use crate::caching::cached;
use crate::common::message;
use crate::run::Run;
use crate::support::Folder;

fn saved(path: &Folder, rows: &Array2<f32>) -> Result<(EmbeddingStore, Table, StoreFolder)> {
    let (store, mut folder) = (EmbeddingStore::new(1), StoreFolder::open(path.path())?);
    let table = store.add_table("items", TableConfig::new(rows.ncols()))?;
    assign(&store, &table, rows)?;
    folder
        .save(&store.snapshot())
        .map(|_| (store, table, folder))
}

fn assign(store: &EmbeddingStore, table: &Table, rows: &Array2<f32>) -> Result<()> {
    let mut writer = store.writer(0);
    writer.assign(table, &Vec::from_iter(0..rows.nrows() as u64), rows.view())?;
    writer.commit().and_then(|()| store.step()).map(drop)
}

#[test]
fn each_precision_rounds_to_the_nearest_and_pools_what_it_looks_up() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    // The most that rounding costs a weight from -1 to 1.
    let precisions = [
        (Precision::F32, 0.0),
        (Precision::F16, 2.5e-4),
        (Precision::BF16, 2e-3),
        (Precision::Int8, 4e-3),
        (Precision::Int4, 6.8e-2),
    ];
    for dim in [1, 3, 8, 16, 27, 64, 91] {
        let (path, cache) = (Folder::new(), Folder::new());
        let rows = Array2::from_shape_simple_fn((20, dim), || 2.0 * random.f32() - 1.0);
        saved(&path, &rows)?;
        for ((precision, error), options) in precisions
            .into_iter()
            .flat_map(|each| [(each, StoreFollower::options()), (each, cached(&cache))])
        {
            let follower = options.precision(precision).open(path.path())?;
            let (snapshot, table) = (follower.snapshot(), follower.table("items")?);
            let served = snapshot.export(&table)?.1;
            assert!(
                (&served - &rows).iter().all(|gap| gap.abs() <= error),
                "{precision:?}"
            );

            let (ids, weights) = ([3, 99, 7, 3], [0.5, 2.0, -1.5, 1.0]);
            let pooled = snapshot.pool(&table, &Bags::new(&ids, &[0, 4])?.weighted(&weights)?)?;
            let sum =
                Array1::zeros(dim) + &served.row(3) * 0.5 + &served.row(7) * -1.5 + served.row(3);
            assert_eq!((pooled.row(0), pooled.row(1).sum()), (sum.view(), 0.0));
            assert_eq!(
                snapshot.lookup(&table, &[99])?,
                Array2::<f32>::zeros((1, dim))
            );
        }
    }
    Ok(())
}

#[test]
fn screening_loses_no_quantised_row_whatever_its_size_or_its_ties() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    for (dim, size, spread) in [
        (64, 1.0, 1.0),
        (64, 1.0, 1e-6),
        (37, 1e-20, 1e-20),
        (300, 1e4, 1e-2),
        (5, 1e-3, 10.0),
    ] {
        let (path, cache) = (Folder::new(), Folder::new());
        saved(
            &path,
            &Array2::from_shape_fn((400, dim), |(_, column)| {
                size * (column as f32).sin() + spread * random.f32()
            }),
        )?;
        let queries = Array2::from_shape_fn((9, dim), |(row, _)| {
            (random.f32() - 0.5) * 1e-4_f32.powi(row as i32 - 3)
        });
        for precision in [Precision::Int8, Precision::Int4] {
            let follower = cached(&cache).precision(precision).open(path.path())?;
            let (snapshot, table) = (follower.snapshot(), follower.table("items")?);
            // Every row passes a screen that has room for all.
            let all = snapshot.top_k(&table, queries.view(), 400, Metric::Dot, &[])?;
            let together = snapshot.top_k(&table, queries.view(), 7, Metric::Dot, &[])?;
            for (number, (ids, scores)) in all.iter().enumerate() {
                let alone = snapshot.top_k(
                    &table,
                    queries.row(number).insert_axis(Axis(0)),
                    7,
                    Metric::Dot,
                    &[],
                )?;
                assert_eq!(
                    [alone.of(0), together.of(number)],
                    [(&ids[..7], &scores[..7]); 2]
                );
            }
        }
    }
    Ok(())
}

#[test]
fn screening_loses_no_small_row_to_a_huge_query() -> Result<()> {
    let (path, mut random) = (Folder::new(), fastrand::Rng::with_seed(1));
    saved(
        &path,
        &Array2::from_shape_simple_fn((50, 4), || 1e-3 * random.f32()),
    )?;
    for precision in [Precision::F32, Precision::Int8] {
        let follower = StoreFollower::options()
            .precision(precision)
            .open(path.path())?;
        let (snapshot, table) = (follower.snapshot(), follower.table("items")?);
        for (power, count) in (100..128).flat_map(|power| [(power, 1), (power, 8)]) {
            // A power of two changes no rounding, and so no order.
            let queries =
                Array2::from_shape_fn((count, 4), |(_, column)| [-1.0, -1.5, 0.25, -1.0][column]);
            let huge = &queries * 2.0_f32.powi(power);
            for k in [3, 50] {
                assert_eq!(
                    snapshot
                        .top_k(&table, huge.view(), k, Metric::Dot, &[])?
                        .of(0)
                        .0,
                    snapshot
                        .top_k(&table, queries.view(), k, Metric::Dot, &[])?
                        .of(0)
                        .0,
                    "{precision:?}, {count} queries times 2^{power}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn an_export_has_the_codes_that_a_follower_serves() -> Result<()> {
    let (path, out) = (Folder::new(), Folder::new());
    let (store, table, _) = saved(
        &path,
        &Array2::from_shape_fn((2, 3), |(row, column)| {
            [1.0, 6.0, 16.0][column] * row as f32
        }),
    )?;
    let packed = [
        (
            Precision::Int8,
            [
                &[0, 85, 255][..],
                &(15.0_f32 / 255.0).to_le_bytes(),
                &1.0_f32.to_le_bytes(),
            ]
            .concat(),
        ),
        (Precision::Int4, vec![0x50, 0x0f, 0x00, 0x3c, 0x00, 0x3c]),
    ];
    for (precision, expected) in packed {
        let follower = StoreFollower::options()
            .precision(precision)
            .open(path.path())?;
        for (snapshot, table) in [
            (store.snapshot(), table.clone()),
            (follower.snapshot(), follower.table("items")?),
        ] {
            snapshot.export_as(&table, out.join("items.safetensors"), precision)?;
            let file = checkpoint::load(out.join("items.safetensors"))?;
            let weights = file.get("weights").unwrap().view::<u8>()?;
            assert!(
                weights.index_axis(Axis(0), 1).iter().eq(&expected),
                "{weights}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_weight_that_does_not_fit_is_named_and_the_last_save_is_still_served() -> Result<()> {
    for precision in [Precision::F16, Precision::Int4] {
        let (path, cache) = (Folder::new(), Folder::new());
        let (store, table, mut folder) = saved(&path, &Array2::ones((3, 4)))?;
        let followers = [StoreFollower::options(), cached(&cache)]
            .map(|options| options.precision(precision).open(path.path()).unwrap());
        assign(&store, &table, &Array2::from_elem((1, 4), 1e5))?;
        folder.save(&store.snapshot())?;
        let cause = "in table `items`, id 0 has a weight that is too large";
        assert!(
            message(
                store
                    .snapshot()
                    .export_as(&table, cache.join("a.safetensors"), precision)
            )
            .contains(cause)
        );
        for follower in &followers {
            assert!(message(follower.poll()).contains(cause));
            let status = follower.status();
            assert!(
                status.step == Some(1)
                    && status.saved_at.is_some()
                    && status.last_error.unwrap().contains(cause)
            );
        }

        // The delta that does not fit is still in the chain.
        assign(&store, &table, &Array2::ones((1, 4)))?;
        folder.max_deltas(0).save(&store.snapshot())?;
        for follower in &followers {
            assert!(follower.poll()?);
            assert_eq!(
                (follower.status().step, follower.status().last_error),
                (Some(3), None)
            );
        }
    }
    Ok(())
}

#[test]
fn changes_are_the_difference_between_any_two_snapshots() -> Result<()> {
    let (path, cache, run) = (Folder::new(), Folder::new(), Run(30));
    let (store, folder, _) = run.save_steps(path.path(), [5])?;
    let (mut folder, followers) = (
        folder.max_deltas(3),
        [
            StoreFollower::open(path.path())?,
            cached(&cache).open(path.path())?,
        ],
    );
    let mut histories: [Vec<StoreSnapshot>; 3] = Default::default();
    for step in 6..24 {
        run.go_changing_to(step, &store)?;
        folder.save(&store.snapshot())?;
        histories[2].push(store.snapshot());
        for (follower, history) in followers.iter().zip(&mut histories) {
            history.push(follower.poll().map(|_| follower.snapshot())?);
        }
    }
    for history in &histories {
        for (newer, older) in history
            .iter()
            .flat_map(|newer| history.iter().map(move |older| (newer, older)))
        {
            for table in newer.tables() {
                let rows = |snapshot: &StoreSnapshot| {
                    let (ids, rows) = snapshot.export(table)?;
                    Ok(BTreeMap::from_iter(
                        ids.into_iter()
                            .zip(rows.outer_iter().map(|row| row.to_vec())),
                    ))
                };
                let (now, then) = match (rows(newer)?, rows(older)) {
                    (_, Err(Error::NotFound { .. })) => continue,
                    (now, then) => (now, then?),
                };
                let changes = newer.changes(table, older)?;
                assert!(
                    changes
                        .changed
                        .iter()
                        .eq(now.keys().filter(|id| then.get(id) != now.get(id)))
                );
                assert!(
                    changes
                        .removed
                        .iter()
                        .eq(then.keys().filter(|id| !now.contains_key(id)))
                );
            }
        }
    }
    let table = store.table("late")?;
    assert!(message(store.snapshot().changes(&table, &histories[0][0])).contains("another store"));
    Ok(())
}

#[test]
fn a_follower_keeps_one_copy_after_a_delta_of_all_rows() -> Result<()> {
    let (path, ones) = (Folder::new(), Array2::ones((3000, 1024)));
    let (store, table, mut folder) = saved(&path, &ones)?;
    let follower = StoreFollower::open(path.path())?;
    let (served, old) = (follower.table("items")?, follower.snapshot());
    for factor in [2.0, 3.0] {
        assign(&store, &table, &(&ones * factor))?;
        folder
            .save(&store.snapshot())
            .and_then(|_| follower.poll())?;
        assert!(follower.snapshot().stats(&served).bytes < old.stats(&served).bytes * 4 / 3);
        assert_eq!(follower.snapshot().export(&served)?.1, &ones * factor);
    }
    assert_eq!(old.export(&served)?.1, ones);
    Ok(())
}

#[test]
fn a_folder_describes_its_saves_and_tells_how_far_it_has_verified() -> Result<()> {
    let path = Folder::new();
    let (store, folder, _) = Run(16).save_steps(path.path(), [1, 6])?;
    let (saves, late) = (folder.saves()?, store.table("late")?);
    let outline = saves.iter().map(|save| {
        (
            save.step,
            save.is_full,
            save.tables.len(),
            save.dense_bytes.is_some(),
        )
    });
    assert!(outline.eq([(1, true, 2, false), (6, false, 4, true)]));
    let table = &saves[1].tables[2];
    assert_eq!(
        (&*table.name, &table.config, table.rows),
        ("late", &store.config(&late)?, store.snapshot().len(&late))
    );

    let (total, mut told) = (
        saves
            .iter()
            .map(|save| save.bytes + save.dense_bytes.unwrap_or(0))
            .sum(),
        Vec::new(),
    );
    let report = folder.verify_with(|done, total| {
        told.push((done, total));
        Ok::<_, Error>(())
    })?;
    assert!(
        told.is_sorted() && [told[0], told[told.len() - 1]] == [(0, total), (total, report.bytes)]
    );
    Ok(())
}
