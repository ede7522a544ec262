//! Variables, and the rules of a single layer.

use tensorhold::ndarray::array;
use tensorhold::{
    ConcurrentHolder, Holder, Result, Tensor, TensorList, Variable, VariableSpace, Variables,
};

use crate::common::{message, scalar};
use crate::fixtures::{assert_coherent, counts, ids, is_last_handle, named, square, value};

#[test]
fn a_cloned_variable_outlives_its_source() -> Result<()> {
    let source = Variable::new(square(5, 1.0)).named("alpha").at(119, 0);
    let clone = source.clone();
    drop(source);
    assert_eq!(
        (clone.address(), clone.name()),
        (Some((119, 0)), Some("alpha"))
    );

    let space = VariableSpace::new();
    space.put_output(clone.clone())?;
    space.put(
        119,
        Tensor::from(&clone.tensor().unwrap().view::<f32>()? * 2.0),
    )?;
    assert_eq!(space.get("alpha")?.tensor(), Some(&square(5, 2.0)));
    assert_eq!(clone.tensor(), Some(&square(5, 1.0)));
    Ok(())
}

#[test]
fn the_very_tensors_come_back_and_go_with_the_space() -> Result<()> {
    let (space, a, b) = (VariableSpace::new(), square(5, 1.0), square(3, 2.0));
    space.put(1, a.clone())?;
    space.put(2, b.clone())?;
    assert_eq!(space.get(1)?.tensor().map(Tensor::id), Some(a.id()));
    assert_eq!(space.get(2)?.tensor().map(Tensor::id), Some(b.id()));
    drop(space);
    assert!(is_last_handle(a) && is_last_handle(b));
    Ok(())
}

#[test]
fn bytes_are_counted_by_the_sign_of_the_id() -> Result<()> {
    let space = VariableSpace::new();
    space.put(-1, square(5, 0.0))?;
    space.put(2, square(3, 0.0))?;
    assert_eq!(counts(space.usage()), [1, 100, 1, 36]);
    assert_eq!((space.usage().entries(), space.usage().bytes()), (2, 136));
    assert!(space.contains_external(-1) && !space.contains_external(2));
    Ok(())
}

#[test]
fn id_pair_and_name_give_one_variable() -> Result<()> {
    let space = VariableSpace::new();
    space.put(1, Variable::new(square(3, 1.0)).named("myvar"))?;
    assert!(space.contains(1) && space.contains((1, 0)) && space.contains("myvar"));
    assert_eq!(space.get(1)?, space.get((1, 0))?);
    assert_eq!(space.get(1)?, space.get("myvar")?);
    Ok(())
}

#[test]
fn the_last_put_wins_under_every_key_and_frees_the_old_value() -> Result<()> {
    for id in [1, 0, -1] {
        let (space, first) = (VariableSpace::new(), scalar(1));
        space.put(id, Variable::new(first.clone()).named("x"))?;
        let under_all_keys = || {
            [
                value(&space, id),
                value(&space, (id, 0)),
                value(&space, "x"),
            ]
        };
        space.put(id, scalar(2))?;
        assert!(is_last_handle(first));
        assert_eq!(under_all_keys(), [Some(2); 3]);
        space.put((id, 0), scalar(3))?;
        assert_eq!(under_all_keys(), [Some(3); 3]);
        assert_eq!(space.put("x", scalar(4))?, Some(named("x", 3).at(id, 0)));
        assert_eq!((under_all_keys(), space.len()), ([Some(4); 3], 1));
    }
    Ok(())
}

#[test]
fn a_name_used_twice_goes_to_the_later_variable() -> Result<()> {
    let space = VariableSpace::new();
    space.put(1, named("x", 1))?;
    space.put(2, named("x", 2))?;
    assert_eq!((value(&space, "x"), space.get(1)?.name()), (Some(2), None));
    space.remove(1)?;
    assert_eq!(value(&space, "x"), Some(2));
    space.put(2, named("y", 3))?;
    assert!(!space.contains("x"));
    Ok(())
}

#[test]
fn every_output_and_every_kind_of_content_is_counted_once() -> Result<()> {
    let (space, list) = (VariableSpace::new(), TensorList::new());
    list.write(4, square(2, 0.0))?;
    space.put((0, 0), named("counted once", 1))?;
    space.put((0, 1), Variable::default())?;
    space.put((0, 2), list)?;
    space.put((-1, 7), Tensor::from(array!["né".to_owned()]))?;
    assert_eq!(counts(space.usage()), [1, 3, 3, 24]);
    assert_eq!(ids(&space.external_variables()), [-1]);
    assert_coherent(&space, &["counted once"]);
    Ok(())
}

#[test]
fn the_index_counts_for_negative_ids_too() -> Result<()> {
    let space = VariableSpace::new();
    space.put((-1, 1), scalar(1))?;
    assert!(!space.contains(-1) && space.get(-1).is_err());
    space.put((-1, 0), scalar(0))?;
    let found = [0, 1, 2].map(|index| value(&space, (-1, index)));
    assert_eq!(found, [Some(0), Some(1), None]);
    Ok(())
}

#[test]
fn a_put_in_a_clone_or_its_source_leaves_the_other_alone() -> Result<()> {
    let space = VariableSpace::new();
    space.put(1, square(3, 1.0))?;
    let clone = space.clone();
    assert_eq!(clone.get((1, 0))?, space.get(1)?);
    clone.put(1, square(3, 2.0))?;
    space.put(2, scalar(0))?;
    assert_eq!(space.get(1)?.tensor(), Some(&square(3, 1.0)));
    assert_eq!(clone.get(1)?.tensor(), Some(&square(3, 2.0)));
    assert!(!clone.contains(2));
    Ok(())
}

#[test]
fn a_clone_answers_every_query_as_its_source_does() -> Result<()> {
    let (space, list) = (VariableSpace::new(), TensorList::new());
    list.write(0, scalar(5))?;
    space.put(-1, Variable::placeholder().named("input"))?;
    space.put((1, 1), list.clone())?;
    space.stash().store(1, "mean", scalar(6));
    space.flow_path().update_node(1, |node| node.branch = 2);

    let clone = space.clone();
    assert_eq!(clone.variables(), space.variables());
    assert_eq!(counts(clone.usage()), [1, 0, 1, 8]);
    assert_eq!(clone.placeholders(), [space.get("input")?]);
    assert_eq!(clone.get((1, 1))?.list(), Some(list));

    space.stash().clear();
    space.flow_path().update_node(1, |node| node.branch = 3);
    assert_eq!(clone.stash().get(1, "mean"), Some(scalar(6)));
    assert_eq!(clone.flow_path().node(1).branch, 2);
    Ok(())
}

#[test]
fn remove_takes_away_every_key_and_the_value() -> Result<()> {
    let space = VariableSpace::new();
    space.put((2, 3), named("x", 1))?;
    let removed = space.remove("x")?.and_then(Variable::into_tensor);
    assert!(is_last_handle(removed.unwrap()));
    assert!(!space.contains((2, 3)) && !space.contains("x") && space.is_empty());
    assert_eq!(
        (space.remove((2, 3))?, counts(space.usage())),
        (None, [0; 4])
    );
    Ok(())
}

#[test]
fn replace_goes_by_name_and_then_by_address() -> Result<()> {
    let space = VariableSpace::new();
    space.put((1, 2), named("known", 1))?;
    space.replace(named("known", 2).at(9, 0))?;
    space.replace(named("new", 3).at(8, 0))?;
    space.replace(named("homeless", 4))?;
    let found = [(1, 2), (9, 0), (8, 0)].map(|address| value(&space, address));
    assert_eq!(found, [Some(2), None, Some(3)]);
    assert!(space.contains_external("homeless"));
    Ok(())
}

#[test]
fn variables_are_listed_internal_first_in_the_order_first_put() -> Result<()> {
    let space = VariableSpace::new();
    let order: Vec<i64> = (0..100).map(|n| n * 37 % 100 - 50).collect();
    for &id in &order {
        space.put(id, Variable::placeholder())?;
    }
    for id in -50..50 {
        space.put(id, scalar(id))?;
    }
    let (external, internal): (Vec<i64>, Vec<i64>) = order.iter().partition(|&&id| id < 0);
    assert_eq!(ids(&space.placeholders()), order);
    assert_eq!(ids(&space.external_variables()), external);
    assert_eq!(ids(&space.variables()), [internal, external].concat());
    Ok(())
}

#[test]
fn refusals_say_what_is_wrong_and_change_nothing() {
    let space = VariableSpace::new();
    assert_eq!(message(space.get(7)), "there is no variable (7, 0)");
    assert_eq!(message(space.get("w")), "there is no variable `w`");
    assert!(message(space.put("", scalar(1))).contains("it is empty"));
    assert!(message(space.put_output(named("x", 1))).contains("no address"));
    assert!(message(space.replace(named("", 1))).contains("no address"));
    assert!(space.is_empty());
}

#[test]
fn a_list_in_a_variable_does_not_change() -> Result<()> {
    let space = VariableSpace::new();
    space.put(1, TensorList::new())?;
    space.get(1)?.list().unwrap().write(0, scalar(1))?;
    assert_eq!(space.get(1)?.list(), Some(TensorList::new()));
    Ok(())
}

#[test]
fn a_tracked_list_lives_as_long_as_its_space() {
    let space = VariableSpace::new();
    let list = std::sync::Arc::downgrade(&space.track_list(TensorList::new()));
    assert!(list.upgrade().is_some());
    drop(space);
    assert!(list.upgrade().is_none());
}

#[test]
fn a_space_from_a_snapshot_shares_that_version_in_the_order_of_names() -> Result<()> {
    let holder = ConcurrentHolder::new();
    for n in (1..=40).rev() {
        holder.set(&format!("w{n:02}"), scalar(n))?;
    }
    let snapshot = holder.snapshot();
    holder.set("w01", scalar(0))?;

    let space = VariableSpace::from(&snapshot);
    let expected = (1..=40).map(|n| named(&format!("w{n:02}"), n).at(-n, 0));
    assert_eq!(space.variables(), Vec::from_iter(expected));
    let shared = space.get("w01")?.tensor().map(Tensor::id);
    assert_eq!(shared, Some(snapshot.get("w01")?.id()));
    Ok(())
}

#[test]
fn a_new_name_never_takes_an_address_in_use() -> Result<()> {
    let (space, tensor) = (VariableSpace::new(), scalar(1));
    space.put("first", tensor.clone())?;
    let (first, _) = space.get("first")?.address().unwrap();
    for id in first + 1..first + 1000 {
        space.put(id, Variable::default())?;
    }
    assert_eq!((space.put("second", tensor)?, space.len()), (None, 1001));
    Ok(())
}
