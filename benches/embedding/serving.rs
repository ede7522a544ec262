//! Lookups from a follower's cache, beside a private follower and LMDB, and while new bases are built.

#![allow(unsafe_code)]

use std::path::Path;
use std::thread;

use anyhow::Result;
use heed::byteorder::BigEndian;
use heed::types::{Bytes, U64};
use heed::{Database, Env, EnvOpenOptions, PutFlags};
use tensorhold::embedding::{StoreFolder, StoreFollower};
use tensorhold::ndarray::Array2;
use tensorhold_benches::report::{heading, row, time};
use tensorhold_benches::timing::in_turns;

use crate::Options;
use crate::workload::{DIM, Trainer, config, id_of, nanos, quantile, zipf};

type Rows = Database<U64<BigEndian>, Bytes>;
/// Looks some ids up into an array.
type Side<'a> = &'a dyn Fn(&[u64], &mut Array2<f32>);

/// Gives this share of the rows new weights, and saves them.
fn change(trainer: &Trainer, folder: &mut StoreFolder, rows: usize, share: f64) -> Result<()> {
    let ids = Vec::from_iter(
        (0..rows as u64)
            .filter(|_| fastrand::f64() < share)
            .map(id_of),
    );
    let mut writer = trainer.store.writer(0);
    writer.push(&trainer.table, &ids, Array2::ones((ids.len(), DIM)).view())?;
    writer.commit().and_then(|()| trainer.store.step())?;
    Ok(folder.save(&trainer.store.snapshot()).map(drop)?)
}

/// Its keys are appended in order, so its pages are full.
fn lmdb(trainer: &Trainer, path: &Path) -> Result<(Env, Rows)> {
    // SAFETY: nothing else uses that folder.
    let environment = unsafe { EnvOpenOptions::new().map_size(1 << 35).open(path)? };
    let (mut writing, snapshot) = (environment.write_txn()?, trainer.store.snapshot());
    let database: Rows = environment.create_database(&mut writing, None)?;
    for ids in snapshot.ids(&trainer.table)?.chunks(4096) {
        for (id, row) in ids
            .iter()
            .zip(snapshot.lookup(&trainer.table, ids)?.outer_iter())
        {
            let bytes = bytemuck::cast_slice(row.to_slice().expect("it is a row"));
            database.put_with_flags(&mut writing, PutFlags::APPEND, id, bytes)?;
        }
    }
    writing.commit()?;
    Ok((environment, database))
}

/// One request: a new snapshot, and a lookup.
fn answering(follower: &StoreFollower) -> impl Fn(&[u64], &mut Array2<f32>) {
    let table = follower.table("items").expect("it was saved");
    move |ids, out| {
        follower
            .snapshot()
            .lookup_into(&table, ids, out.view_mut())
            .expect("the shape fits")
    }
}

pub fn run(options: &Options) -> Result<()> {
    let (rows, paths) = (
        options.scaled(options.saved_rows),
        [(); 3].map(|()| tempfile::tempdir().expect("there is room")),
    );
    let (trainer, mut folder) = (Trainer::new(config(), rows), StoreFolder::open(&paths[0])?);
    folder.save(&trainer.store.snapshot())?;
    // SAFETY: only this follower uses that folder.
    let cached = unsafe { StoreFollower::options().cache(&paths[1]) }.open(&paths[0])?;
    let private = StoreFollower::open(&paths[0])?;
    // Then the cache's parts have overlays of all ages, as they would in use.
    for _ in 0..15 {
        change(&trainer, &mut folder, rows, 0.01)?;
        cached.poll().and(private.poll())?;
    }
    let (environment, database) = lmdb(&trainer, paths[2].path())?;
    let from_lmdb = |ids: &[u64], out: &mut Array2<f32>| {
        let reading = environment.read_txn().expect("it has room for a reader");
        for (id, out) in ids
            .iter()
            .zip(out.as_slice_mut().expect("it is new").chunks_exact_mut(DIM))
        {
            let row = database
                .get(&reading, id)
                .ok()
                .flatten()
                .expect("it has every id");
            bytemuck::cast_slice_mut(out).copy_from_slice(row);
        }
    };
    let sides: [Side<'_>; 3] = [&answering(&cached), &answering(&private), &from_lmdb];

    heading();
    let (count, mut random) = (options.scaled(3_300_000), fastrand::Rng::with_seed(1));
    let skewed = Vec::from_iter(zipf(rows, count, &mut random).into_iter().map(id_of));
    let uniform = Vec::from_iter((0..count).map(|_| id_of(random.u64(..rows as u64))));
    for (name, ids) in [("Zipf", &skewed), ("uniform", &uniform)] {
        for batch in [20, 256, 4096] {
            let mut outs = [(); 3].map(|()| Array2::zeros((batch, DIM)));
            let samples = in_turns(3, options.scaled(7), |side| {
                // LMDB is too slow for all of them.
                let requests = ids[..if side == 2 { count / 8 } else { count }].chunks_exact(batch);
                nanos(|| {
                    requests
                        .clone()
                        .for_each(|ids| sides[side](ids, &mut outs[side]))
                }) / requests.len() as f64
            });
            (0..3).for_each(|side| sides[side](&ids[..batch], &mut outs[side]));
            assert!(
                outs[0] == outs[1] && outs[0] == outs[2],
                "all three have the same rows"
            );
            for (side, peer) in [(1, "a private follower"), (2, "LMDB")] {
                row(
                    &format!("a lookup of {batch} {name} ids from a cache"),
                    1,
                    peer,
                    [&samples[0], &samples[side]],
                    time,
                );
            }
        }
    }

    // A fifth of the rows changes, so every part gets a new base. The reader goes on a little after the switch.
    for batch in [20, 256] {
        let (mut out, mut requests) = (
            Array2::zeros((batch, DIM)),
            skewed.chunks_exact(batch).cycle(),
        );
        let mut request = || requests.next().map(|ids| nanos(|| sides[0](ids, &mut out)));
        let samples = in_turns(2, options.scaled(5), |side| {
            let mut times = Vec::with_capacity(4_000_000);
            if side == 0 {
                change(&trainer, &mut folder, rows, 0.2).expect("there is room");
                thread::scope(|scope| {
                    let builder = scope.spawn(|| cached.poll().expect("there is room"));
                    while !builder.is_finished() {
                        times.extend(request());
                    }
                });
            }
            let more = options.scaled(if side == 0 { 400_000 } else { 8_000_000 }) / batch;
            times.extend((0..more).filter_map(|_| request()));
            quantile(&mut times, 0.999)
        });
        let work = format!("a lookup of {batch} ids while new bases are built and taken, p99.9");
        row(
            &work,
            1,
            "an idle follower",
            [&samples[0], &samples[1]],
            time,
        );
    }
    Ok(())
}
