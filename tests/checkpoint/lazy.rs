//! Tensors that are read when they are wanted.

use std::fs::{self, File};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::SystemTime;

use tensorhold::checkpoint::{self, Options};
use tensorhold::{ConcurrentHolder, Holder, Result, SupplierHolder};

use crate::common::{in_parallel, message, scalar, while_repeating};
use crate::support::{Folder, assert_same, kinds, model, one};

#[test]
fn a_tensor_is_read_by_its_first_get_and_only_then() -> Result<()> {
    let (folder, reads) = (Folder::new(), Arc::new(AtomicUsize::new(0)));
    checkpoint::save(&model(1), folder.join("m"))?;
    let counter = reads.clone();
    let options = Options::new().progress(move |progress| {
        counter.fetch_add(usize::from(progress.done == 0), SeqCst);
        Ok(())
    });
    let holder = SupplierHolder::new(ConcurrentHolder::new());
    holder.set("old", scalar(0))?;

    options.open(folder.join("m"))?.supply(&holder);
    assert_eq!(holder.names(), ["a", "b", "c", "d"]);
    assert_eq!(reads.load(SeqCst), 0);
    assert_eq!(holder.get("b")?.id(), holder.get("b")?.id());
    assert_eq!(reads.load(SeqCst), 1);
    Ok(())
}

#[test]
fn a_save_over_a_lazily_loaded_checkpoint_does_not_disturb_it() -> Result<()> {
    for (name, options) in kinds() {
        let (folder, holder) = (Folder::new(), SupplierHolder::new(ConcurrentHolder::new()));
        options.save(&model(1), folder.join(name))?;
        checkpoint::open(folder.join(name))?.supply(&holder);

        options.save(&model(2), folder.join(name))?;
        assert_same(&checkpoint::load(folder.join(name))?, &model(2));
        for resolved in in_parallel(3, |_| holder.resolve()) {
            assert_same(&resolved?, &model(1));
        }
        options.save(&holder.resolve()?, folder.join(name))?;
        assert_same(&checkpoint::load(folder.join(name))?, &model(1));
    }
    Ok(())
}

#[test]
fn a_file_that_is_rewritten_in_place_is_refused() -> Result<()> {
    let folder = Folder::new();
    let path = &folder.join("m");
    checkpoint::save(&model(2), path)?;
    let other = fs::read(path).unwrap();
    for bytes in [&other[..], &other[..20]] {
        checkpoint::save(&model(1), path)?;
        // So that the next write changes the time, however coarse the clock is.
        let file = File::options().write(true).open(path).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH).unwrap();

        let opened = checkpoint::open(path)?;
        fs::write(path, bytes).unwrap();
        assert!(message(opened.get("a")).contains("written to since it was opened"));
    }
    Ok(())
}

#[test]
fn readers_see_all_of_one_checkpoint_or_all_of_the_next() -> Result<()> {
    let (folder, holder) = (Folder::new(), &SupplierHolder::new(ConcurrentHolder::new()));
    let versions = &[model(1), one("z", scalar(2))];
    checkpoint::save(&versions[0], folder.join("0"))?;
    checkpoint::save(&versions[1], folder.join("1"))?;
    let opened = [
        checkpoint::open(folder.join("0"))?,
        checkpoint::open(folder.join("1"))?,
    ];
    opened[0].supply(holder);

    let reader = |_| {
        || {
            let seen = holder.resolve()?;
            assert!(
                versions
                    .iter()
                    .any(|version| version.iter().eq(seen.iter())),
                "{seen:?}"
            );
            Ok(())
        }
    };
    while_repeating(2, reader, || {
        for _ in 0..200 {
            holder.restore(&opened[1].load()?)?;
            opened[0].supply(holder);
        }
        Ok(())
    })
}
