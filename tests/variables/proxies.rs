//! One proxy over a space.

use tensorhold::ndarray::array;
use tensorhold::{Error, Result, Tensor, Variable, VariableProxy, Variables};

use crate::common::scalar;
use crate::fixtures::{
    assert_coherent, counts, ids, is_last_handle, named, space_and_proxy, value,
};

#[test]
fn the_backing_shows_through_with_its_later_changes() -> Result<()> {
    let (space, early) = space_and_proxy();
    space.put(119, scalar(1))?;
    let late = VariableProxy::new(space.clone());
    assert!(space.contains(119) && early.contains(119) && late.contains(119));
    space.remove(119)?;
    assert!(early.is_empty() && late.is_empty());
    Ok(())
}

#[test]
fn a_put_stays_in_the_proxy() -> Result<()> {
    let (space, proxy) = space_and_proxy();
    assert!(!space.contains(119) && !proxy.contains(119));
    proxy.put(119, scalar(1))?;
    assert!(proxy.contains(119) && !space.contains(119));
    Ok(())
}

#[test]
fn a_put_hides_the_backings_variable() -> Result<()> {
    let (space, proxy) = space_and_proxy();
    let x = Tensor::from(array![[1, 2], [3, 4]]);
    let y = Tensor::from(array![[4, 2], [3, 1]]);
    space.put(119, x.clone())?;
    assert_eq!(proxy.put(119, y.clone())?, None);
    assert_eq!(space.get(119)?.tensor().map(Tensor::id), Some(x.id()));
    assert_eq!(proxy.get(119)?.tensor().map(Tensor::id), Some(y.id()));
    Ok(())
}

#[test]
fn a_clone_has_the_same_backing_and_its_own_layer() -> Result<()> {
    let (space, proxy) = space_and_proxy();
    space.put(118, scalar(1))?;
    proxy.put(119, scalar(2))?;
    let clone = proxy.clone();
    assert_eq!(ids(&clone.variables()), [118, 119]);
    clone.remove(119)?;
    space.put(117, scalar(3))?;
    assert_eq!(ids(&clone.variables()), [118, 117]);
    drop(clone);
    assert_eq!(ids(&proxy.variables()), [118, 117, 119]);
    Ok(())
}

#[test]
fn two_proxies_put_the_same_id_and_each_reads_its_own() -> Result<()> {
    let (space, first) = space_and_proxy();
    let second = VariableProxy::new(space.clone());
    first.put(1, scalar(10))?;
    second.put(1, scalar(20))?;
    let found = [value(&first, 1), value(&second, 1), value(&*space, 1)];
    assert_eq!(found, [Some(10), Some(20), None]);
    Ok(())
}

#[test]
fn remove_uncovers_the_backings_variable_and_goes_no_further() -> Result<()> {
    let (space, proxy) = space_and_proxy();
    space.put(1, named("x", 1))?;
    proxy.put(1, scalar(2))?;
    assert_eq!(proxy.remove("x")?, Some(named("x", 2).at(1, 0)));
    assert!(matches!(proxy.remove(1), Err(Error::NotLocal { .. })));
    assert!(matches!(proxy.remove("x"), Err(Error::NotLocal { .. })));
    assert_eq!(proxy.remove(2)?, None);
    assert_eq!([value(&proxy, 1), value(&proxy, "x")], [Some(1); 2]);
    Ok(())
}

#[test]
fn a_proxy_keeps_its_backings_variables_alive() -> Result<()> {
    let ((space, proxy), weight) = (space_and_proxy(), scalar(1));
    space.put(-1, weight.clone())?;
    drop(space);
    assert_eq!(value(&proxy, -1), Some(1));
    drop(proxy);
    assert!(is_last_handle(weight));
    Ok(())
}

#[test]
fn a_proxy_keeps_nothing_that_its_backing_has_replaced() -> Result<()> {
    let ((space, proxy), old) = (space_and_proxy(), scalar(1));
    space.put("w", old.clone())?;
    assert_eq!(value(&proxy, "w"), Some(1));
    space.put("w", scalar(2))?;
    assert!(is_last_handle(old));
    Ok(())
}

#[test]
fn a_default_proxy_has_an_empty_backing() -> Result<()> {
    let proxy = VariableProxy::default();
    assert!(proxy.is_empty() && proxy.get(1).is_err());
    proxy.put(1, scalar(1))?;
    assert_eq!(value(&proxy, 1), Some(1));
    Ok(())
}

#[test]
fn a_hidden_variable_counts_only_in_its_layer() -> Result<()> {
    let (space, proxy) = space_and_proxy();
    space.put(-1, scalar(1))?;
    space.put(1, scalar(2))?;
    proxy.put(-1, Tensor::from(array![1_u8, 2, 3]))?;
    assert_eq!(ids(&proxy.variables()), [1, -1]);
    assert_eq!(counts(proxy.usage()), [1, 3, 1, 8]);
    let layers = Vec::from_iter(proxy.layer_usage().into_iter().map(counts));
    assert_eq!(layers, [[1, 3, 0, 0], [1, 8, 1, 8]]);
    Ok(())
}

#[test]
fn a_name_follows_an_unnamed_put_and_no_write_reaches_the_backing() -> Result<()> {
    let (space, proxy) = space_and_proxy();
    space.put(1, named("x", 1))?;
    space.put(2, named("y", 2))?;
    let before = space.variables();

    proxy.put(1, scalar(10))?;
    assert_eq!(proxy.get("x")?, named("x", 10).at(1, 0));
    proxy.replace(named("y", 20).at(9, 0))?;
    assert_eq!((value(&proxy, 2), value(&proxy, 9)), (Some(20), None));
    proxy.put_output(named("x", 30).at(3, 0))?;
    assert_eq!((value(&proxy, "x"), proxy.get(1)?.name()), (Some(30), None));

    assert_coherent(&proxy, &["x", "y"]);
    assert_eq!(space.variables(), before);
    Ok(())
}

#[test]
fn a_hidden_name_comes_back_when_the_proxys_variable_loses_its_own() -> Result<()> {
    let (space, proxy) = space_and_proxy();
    space.put(1, named("old", 1))?;
    proxy.put(1, named("new", 2))?;
    assert!(!proxy.contains("old"));
    proxy.put(2, named("new", 3))?;
    assert_eq!(proxy.get("old")?, named("old", 2).at(1, 0));
    Ok(())
}

#[test]
fn placeholders_and_external_variables_come_from_both_layers() -> Result<()> {
    let (space, proxy) = space_and_proxy();
    space.put(-1, Variable::placeholder())?;
    proxy.put(-2, Variable::placeholder().named("local"))?;
    proxy.put(-1, scalar(1))?;
    assert_eq!(ids(&proxy.placeholders()), [-1, -2]);
    assert_eq!(ids(&proxy.external_variables()), [-1, -2]);
    assert!(proxy.contains_external("local") && proxy.contains_external(-1));
    assert_eq!((value(&proxy, -1), value(&*space, -1)), (Some(1), None));
    Ok(())
}

#[test]
fn the_stash_flow_path_and_workspace_are_the_proxys_own() {
    let (space, proxy) = space_and_proxy();
    space.stash().store(1, "mean", scalar(1));
    space
        .flow_path()
        .update_node(1, |node| node.executed = true);
    assert!(space.workspace().give(scalar(1)));
    assert!(proxy.stash().is_empty() && !proxy.flow_path().node(1).executed);
    assert_eq!(proxy.workspace().stats().buffers, 0);
}
