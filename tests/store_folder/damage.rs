//! Finding damage, and keeping the saves that a recovery needs.

use std::fs;

use tensorhold::Result;
use tensorhold::embedding::{EmbeddingStore, StoreFolder, TableConfig};
use tensorhold::ndarray::Array2;

use crate::run::{Run, digest};
use crate::support::Folder;

const RUN: Run = Run(16);

/// Flips a bit in the file of the save of `step` whose name has `text`, so many thousandths of the way through it.
fn flip(path: &Folder, step: u64, text: &str, thousandths: usize) -> String {
    let is_it = |name: &String| name.starts_with(&format!("{step:012}")) && name.contains(text);
    let name = path.names().into_iter().find(is_it).unwrap();
    let mut bytes = fs::read(path.join(&name)).unwrap();
    let at = (bytes.len() - 1) * thousandths / 1000;
    bytes[at] ^= 1;
    path.write(&name, bytes);
    name
}

#[test]
fn deltas_find_a_flipped_bit_anywhere_under_them_within_20_saves_and_restarts() -> Result<()> {
    for (step, text, thousandths) in [
        (1, "rows", 0),
        (1, "rows", 500),
        (1, "rows", 1000),
        (2, "rows", 999),
        (2, "tables", 500),
    ] {
        let (path, store) = (Folder::new(), EmbeddingStore::new(1));
        let table = store.add_table("items", TableConfig::new(1024))?;
        let mut folder = StoreFolder::open(path.path())?;
        for rows in [600, 1] {
            let (mut writer, ids) = (store.writer(0), Vec::from_iter(0..rows));
            writer.assign(&table, &ids, Array2::ones((ids.len(), 1024)).view())?;
            writer.commit().and_then(|()| store.step())?;
            folder.save(&store.snapshot())?;
        }
        flip(&path, step, text, thousandths);
        let mut reports = (0..20).map(|_| {
            store
                .step()
                .and_then(|_| folder.save(&store.snapshot()))
                .unwrap()
        });
        let report = reports
            .find(|report| report.is_full || report.damaged_step.is_some())
            .expect(text);
        assert_eq!((report.is_full, report.damaged_step), (true, Some(step)));
        assert_eq!(
            digest(&EmbeddingStore::restore(path.path())?.snapshot()),
            digest(&store.snapshot())
        );
    }
    Ok(())
}

#[test]
fn verify_names_each_bad_file_and_the_steps_that_are_sound() -> Result<()> {
    let path = Folder::new();
    let (store, folder, _) = RUN.save_steps(path.path(), [1, 3, 4, 5])?;
    let mut folder = folder.max_deltas(0);
    RUN.go_to(7, &store)?;
    folder.save(&store.snapshot())?;
    let report = folder.verify()?;
    let listed = path
        .contents()
        .into_iter()
        .filter(|(name, _)| name.starts_with('0'));
    assert_eq!(
        report.bytes,
        listed.map(|(_, bytes)| bytes.len() as u64).sum::<u64>()
    );
    assert!(report.damaged.is_empty() && report.sound_steps == [1, 3, 4, 5, 7]);

    let names = [flip(&path, 4, "rows", 900), flip(&path, 7, "dense", 1000)];
    let report = folder.verify()?;
    assert_eq!((report.sound_steps, report.damaged.len()), (vec![1, 3], 2));
    assert!(
        report
            .damaged
            .iter()
            .zip(names)
            .all(|(error, name)| error.to_string().contains(&name))
    );
    Ok(())
}

#[test]
fn the_save_that_a_store_came_from_stays_until_it_has_enough_of_its_own() -> Result<()> {
    for keep_older in 0..3 {
        let path = Folder::new();
        let (first, folder, digests) = RUN.save_steps(path.path(), [1, 2, 3])?;
        let mut folder = folder.max_deltas(0).keep_older(2);
        for step in [4, 5] {
            RUN.go_to(step, &first)?;
            folder.save(&first.snapshot())?;
        }
        flip(&path, 3, "rows", 500);

        let (store, mut folder) = (
            EmbeddingStore::restore_step(path.path(), 2)?,
            folder.keep_older(keep_older),
        );
        for own in 1..=keep_older + 1 {
            RUN.go_to(10 + own as u64, &store)?;
            folder.save(&store.snapshot())?;
            let origin = EmbeddingStore::restore_step(path.path(), 2)
                .map(|origin| digest(&origin.snapshot()));
            assert_eq!(
                origin.ok(),
                (own <= keep_older).then_some(digests[1]),
                "{own} of {keep_older}"
            );
            assert!(!folder.steps()?.contains(&3));
        }
        assert_eq!(folder.steps()?, Vec::from_iter(11..=11 + keep_older as u64));
    }
    Ok(())
}
