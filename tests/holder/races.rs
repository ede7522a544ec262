//! Real threads against each other. Every assertion holds under any schedule.

use tensorhold::ndarray::{Array, Array2, Ix1, Ix2};
use tensorhold::{ConcurrentHolder, Error, Holder, Result, SupplierHolder};

use crate::common::{in_parallel, increment, number, scalar, while_repeating};
use crate::fixtures::{contents, holder_of, listing};

const WRITES: i64 = 2000;

/// Repeats `check` on two threads while `write` runs for each number from 1 to [`WRITES`].
fn check_during<T>(
    check: impl Fn() -> Result<()> + Sync,
    mut write: impl FnMut(i64) -> Result<T>,
) -> Result<()> {
    let writes = || (1..=WRITES).try_for_each(|n| write(n).map(drop));
    while_repeating(2, |_| &check, writes)
}

/// Scattered numbers between -0.5 and 0.5.
fn noise(seed: usize, count: usize) -> Array<f32, Ix1> {
    Array::from_shape_fn(count, |i| ((seed * 1000 + i) as f32).sin() / 2.0)
}

fn forward(holder: &ConcurrentHolder, input: &Array2<f32>) -> Result<Array2<f32>> {
    (0..3).try_fold(input.clone(), |x, layer| {
        let (w, b) = (
            holder.get_on(0, &format!("w{layer}"))?,
            holder.get(&format!("b{layer}"))?,
        );
        let w = w.view::<f32>()?.into_dimensionality::<Ix2>().unwrap();
        let b = b.view::<f32>()?.into_dimensionality::<Ix1>().unwrap();
        Ok((x.dot(&w) + b).mapv_into(f32::tanh))
    })
}

#[test]
fn four_threads_run_a_network_and_match_the_single_threaded_output() -> Result<()> {
    let matrix = |seed, rows| {
        noise(seed, rows * 10)
            .into_shape_with_order((rows, 10))
            .unwrap()
    };
    let reference = ConcurrentHolder::new();
    for layer in 0..3 {
        reference.set(&format!("w{layer}"), matrix(layer, 10).into())?;
        reference.set(&format!("b{layer}"), noise(3 + layer, 10).into())?;
    }
    let inputs = [1, 2, 3, 4].map(|rows| matrix(6 + rows, rows));
    let expected = inputs.each_ref().map(|x| forward(&reference, x).unwrap());

    let holder = ConcurrentHolder::new(); // Its first uploads are left to the threads.
    holder.init_from(&reference)?;
    let matches = in_parallel(4, |thread| {
        let outputs = (0..1000).map(|_| forward(&holder, &inputs[thread]).unwrap());
        outputs.filter(|output| *output == expected[thread]).count()
    });
    assert_eq!(matches, [1000; 4]);
    Ok(())
}

#[test]
fn a_get_that_races_a_remove_gives_the_value_or_nothing() -> Result<()> {
    let holder = holder_of(&[("stays", 1)]);
    let check = || {
        assert!(holder.try_get("w")?.is_none_or(|w| w == scalar(7)));
        match holder.get_on(0, "w") {
            Ok(replica) => assert_eq!(*replica, scalar(7)),
            Err(error) => assert!(matches!(error, Error::NotFound { .. })),
        }
        assert_eq!(holder.get("stays")?, scalar(1));
        Ok(())
    };
    check_during(check, |_| {
        holder.set("w", scalar(7)).and(holder.remove("w"))
    })
}

#[test]
fn every_set_that_races_removes_is_displaced_exactly_once() -> Result<()> {
    let holder = ConcurrentHolder::new();
    let displaced = in_parallel(4, |thread| {
        let write = |n| match thread {
            0 => holder.set("w", scalar(n)),
            1 => holder.set("w", scalar(WRITES + n)),
            _ => holder.remove("w"),
        };
        Vec::from_iter((0..WRITES).filter_map(|n| write(n).unwrap()))
    });

    let tensors = displaced.into_iter().flatten().chain(holder.remove("w")?);
    let mut numbers: Vec<_> = tensors.map(|tensor| number(&tensor)).collect();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..2 * WRITES));
    Ok(())
}

#[test]
fn a_tensor_under_rename_always_has_exactly_one_name() -> Result<()> {
    let holder = holder_of(&[("0", 7)]);
    let check = || {
        assert_eq!((holder.len(), holder.names().len()), (1, 1));
        Ok(())
    };
    check_during(check, |n| {
        holder.rename(&(n - 1).to_string(), &n.to_string())
    })?;
    assert_eq!(contents(&holder), format!("{WRITES}=7"));
    Ok(())
}

#[test]
fn init_from_is_never_seen_half_done() -> Result<()> {
    let sources = [
        holder_of(&[("a", 1), ("b", 1)]),
        holder_of(&[("b", 2), ("c", 2)]),
    ];
    let holder = holder_of(&[("a", 1), ("b", 1)]);
    let check = || {
        assert!(holder.contains("b"));
        assert!(["a=1 b=1", "b=2 c=2"].contains(&&*listing(&holder.snapshot())));
        Ok(())
    };
    check_during(check, |n| holder.init_from(&sources[n as usize % 2]))
}

#[test]
fn a_name_never_vanishes_while_its_supplier_is_installed() -> Result<()> {
    let holder = SupplierHolder::new(holder_of(&[("w", 1)]));
    let stored = holder.resolve()?;
    let check = || {
        assert_eq!((holder.get("w")?, holder.len()), (scalar(1), 1));
        Ok(())
    };
    check_during(check, |_| {
        holder.set_supplier("w", || Ok(scalar(1)));
        holder.restore(&stored)
    })
}

#[test]
fn no_write_slips_past_a_supplier() -> Result<()> {
    let holder = SupplierHolder::new(ConcurrentHolder::new());
    let overwrite = || {
        let single = holder.set("w", scalar(0)).map(drop);
        for result in [single, holder.set_all([("w", scalar(0))])] {
            assert!(matches!(result, Ok(()) | Err(Error::Supplied { .. })));
        }
        Ok(())
    };
    check_during(overwrite, |n| {
        holder.set_supplier("w", move || Ok(scalar(n)));
        assert_eq!(holder.get("w")?, scalar(n));
        assert_eq!(holder.remove("w")?, None);
        Ok(())
    })
}

#[test]
fn racing_set_if_absent_has_one_winner_and_the_rest_get_its_tensor() -> Result<()> {
    let holder = ConcurrentHolder::new();
    let names = Vec::from_iter((0..500).map(|n| n.to_string()));
    let outcomes = in_parallel(4, |thread| {
        let claim = |name: &String| holder.set_if_absent(name, scalar(thread as i64)).unwrap();
        Vec::from_iter(names.iter().map(claim))
    });
    for (thread, outcomes) in (0..).zip(outcomes) {
        for (name, outcome) in names.iter().zip(outcomes) {
            let kept = holder.get(name)?;
            assert_eq!(outcome, (number(&kept) != thread).then_some(kept));
        }
    }
    Ok(())
}

#[test]
fn racing_updates_of_one_name_and_of_several_each_count_once() {
    let holder = holder_of(&[("a", 0), ("b", 0)]);
    in_parallel(4, |thread| {
        for _ in 0..500 {
            let both = |old: &[_]| old.iter().map(increment).collect();
            match thread {
                0 => drop(holder.update("a", increment).unwrap()),
                _ => drop(holder.update_all(&["a", "b"], both).unwrap()),
            }
        }
    });
    assert_eq!(contents(&holder), "a=2000 b=1500");
}

#[test]
fn a_reader_sees_whole_batches_and_never_goes_back() -> Result<()> {
    let holder = &holder_of(&[("w", 0), ("b", 0)]);
    let watch = |_| {
        let mut reader = holder.reader();
        move || {
            let earlier = number(&holder.get("w")?);
            let current = reader.current();
            assert_eq!(current.get("w")?, current.get("b")?);
            assert!((earlier..=number(&holder.get("b")?)).contains(&number(current.get("w")?)));
            Ok(())
        }
    };
    let batch = |n| holder.set_all([("w", scalar(n)), ("b", scalar(n))]);
    while_repeating(2, watch, || (1..=WRITES).try_for_each(batch))
}

#[test]
fn large_batches_finish_against_busy_writers_and_undo_none_of_their_writes() -> Result<()> {
    let holder = &ConcurrentHolder::new();
    let busy = |thread| {
        let (name, mut last) = (format!("busy{thread}"), None);
        move || {
            let next = scalar(last.as_ref().map_or(0, number) + 1);
            assert_eq!(holder.set(&name, next.clone())?, last.replace(next));
            Ok(())
        }
    };
    let names = Vec::from_iter((0..1000).map(|n| n.to_string()));
    while_repeating(2, busy, || {
        (0..20).try_for_each(|round| {
            holder.set_all(names.iter().map(|name| (name, scalar(round))))?;
            let snapshot = holder.snapshot();
            assert!(
                names
                    .iter()
                    .all(|name| snapshot.try_get(name).map(number) == Some(round))
            );
            Ok(())
        })
    })
}

/// A long name's text is freed with its entry, so the sanitizers see a get that reads it uncounted.
#[test]
fn a_get_of_a_long_name_never_goes_back_in_time() -> Result<()> {
    let (holder, name) = (ConcurrentHolder::new(), &"layer.".repeat(20));
    holder.set(name, scalar(0))?;
    let check = || {
        assert!(number(&holder.get(name)?) <= number(&holder.get(name)?));
        Ok(())
    };
    check_during(check, |n| holder.set(name, scalar(n)))
}
