//! Names that are bound to functions.

use std::sync::{Arc, Barrier};

use tensorhold::{Error, Holder, Result, SupplierHolder, Tensor};

use crate::common::{in_parallel, increment, message, number, scalar};
use crate::fixtures::{Calls, contents, holder_of, listing};

fn overlay_of(numbers: &[(&str, i64)]) -> Arc<SupplierHolder> {
    Arc::new(SupplierHolder::new(holder_of(numbers)))
}

/// A supplier that runs `body` on the holder.
fn calling_back(
    holder: &Arc<SupplierHolder>,
    body: impl Fn(&SupplierHolder) -> Result<Tensor> + Send + Sync + 'static,
) -> impl Fn() -> Result<Tensor> + Send + Sync + 'static {
    let holder = Arc::downgrade(holder);
    move || body(&holder.upgrade().unwrap())
}

#[test]
fn a_constant_folded_out_of_a_duplicate_stays_readable_in_the_original() -> Result<()> {
    let (constants, variables) = (holder_of(&[("c", 1)]), holder_of(&[("variable", 1)]));
    let (folded, duplicate_variables) = (holder_of(&[]), holder_of(&[]));
    folded.init_from(&constants)?;
    duplicate_variables.init_from(&variables)?;

    folded.set("add", increment(&folded.get("c")?)?)?;
    let c = folded.remove("c")?.unwrap();
    let constants = SupplierHolder::new(constants);
    constants.set_supplier("c", move || Ok(c.clone()));

    assert_eq!(contents(&folded), "add=2");
    assert_eq!(contents(&constants), "c=1");
    let original = number(&variables.get("variable")?) - (number(&constants.get("c")?) + 1);
    let optimized = number(&duplicate_variables.get("variable")?) - number(&folded.get("add")?);
    assert_eq!((original, optimized), (-1, -1));
    Ok(())
}

#[test]
fn a_supplier_runs_on_every_get_and_on_nothing_else() -> Result<()> {
    let (holder, calls) = (overlay_of(&[("v", 7)]), Calls::default());
    assert_eq!(holder.set_supplier("v", calls.supplier()), Some(scalar(7)));
    holder.rename("v", "w")?;
    holder.init_from(&*holder)?;
    assert!(holder.contains("w") && holder.is_supplied("w") && !holder.is_supplied("v"));
    assert_eq!((holder.len(), holder.names()), (1, vec!["w".into()]));
    assert_eq!(calls.count(), 0);

    assert_eq!(holder.get("w")?, scalar(0));
    assert_eq!(holder.try_get("w")?, Some(scalar(1)));
    assert_eq!(*holder.get_on(0, "w")?, scalar(2));
    Ok(())
}

#[test]
fn storing_over_a_supplier_is_refused_until_it_is_removed() -> Result<()> {
    let holder = overlay_of(&[("b", 1)]);
    holder.set_supplier("w", || Ok(scalar(2)));
    for said in [
        message(holder.set("w", scalar(0))),
        message(holder.set_if_absent("w", scalar(0))),
        message(holder.set_all([("b", scalar(0)), ("w", scalar(0))])),
        message(holder.update("w", increment)),
        message(holder.update_all(&["b", "w"], |_| Ok(vec![scalar(0); 2]))),
    ] {
        assert_eq!(
            said,
            "`w` is bound to a supplier; remove it before storing a tensor there"
        );
    }
    assert_eq!(contents(&*holder), "b=1 w=2");

    holder.remove("w")?;
    holder.set_all([("b", scalar(3)), ("w", scalar(4))])?;
    assert_eq!(contents(&*holder), "b=3 w=4");
    Ok(())
}

#[test]
fn a_rename_leaves_one_binding_and_nothing_hidden_under_it() -> Result<()> {
    for (from, to, result) in [("s", "t", "t=2"), ("t", "s", "s=1")] {
        let holder = overlay_of(&[("t", 1)]);
        holder.set_supplier("s", || Ok(scalar(2)));
        holder.rename(from, to)?;
        assert_eq!(contents(&*holder), result);
        holder.remove(to)?;
        assert_eq!(contents(&*holder), "");
    }
    Ok(())
}

#[test]
fn init_from_replaces_suppliers_too() -> Result<()> {
    let holder = overlay_of(&[]);
    holder.set_supplier("w", || Ok(scalar(0)));
    holder.set_supplier("gone", || Ok(scalar(0)));
    holder.init_from(&holder_of(&[("w", 1)]))?;
    assert_eq!(contents(&*holder), "w=1");
    assert!(!holder.is_supplied("w"));
    Ok(())
}

#[test]
fn init_from_runs_each_supplier_of_its_source_once_in_name_order() -> Result<()> {
    let (holder, source, calls) = (holder_of(&[]), overlay_of(&[]), Calls::default());
    for name in ["c", "a", "d", "b"] {
        source.set_supplier(name, calls.supplier());
    }
    holder.init_from(&*source)?;
    assert_eq!(contents(&holder), "a=0 b=1 c=2 d=3");
    assert_eq!(calls.count(), 4);
    Ok(())
}

#[test]
fn resolve_fixes_the_bindings_before_any_supplier_runs() -> Result<()> {
    let holder = overlay_of(&[("z", 1)]);
    holder.set_supplier("a", calling_back(&holder, |h| h.update("z", increment)));
    assert_eq!(listing(&holder.resolve()?), "a=2 z=1");
    assert_eq!(holder.get("z")?, scalar(2));
    Ok(())
}

#[test]
fn a_failing_supplier_changes_nothing_and_is_removed_without_running() -> Result<()> {
    let (holder, target, calls) = (
        overlay_of(&[("b", 1)]),
        holder_of(&[("t", 0)]),
        Calls::default(),
    );
    let counter = calls.supplier();
    holder.set_supplier("w", move || counter().and(Err(Error::other("no file"))));

    assert_eq!(message(holder.try_get("w")), "no file");
    assert_eq!(message(target.init_from(&*holder)), "no file");
    assert_eq!(contents(&target), "t=0");
    assert!(holder.is_supplied("w"));

    assert_eq!(holder.remove("w")?, None);
    assert_eq!((contents(&*holder), calls.count()), ("b=1".into(), 2));
    Ok(())
}

#[test]
fn a_cached_supplier_keeps_its_first_success_with_its_replicas() -> Result<()> {
    let (holder, calls) = (overlay_of(&[]), Calls::default());
    holder.set_cached_supplier("w", move || match calls.record() {
        0 => Err(Error::other("not yet")),
        earlier => Ok(scalar(earlier as i64)),
    });
    assert_eq!(message(holder.get("w")), "not yet");

    let replica = holder.get_on(0, "w")?;
    holder.rename("w", "v")?;
    assert_eq!(contents(&*holder), "v=1");
    assert!(Arc::ptr_eq(&replica, &holder.get_on(0, "v")?));
    Ok(())
}

#[test]
fn racing_readers_of_a_cached_supplier_get_one_tensor() -> Result<()> {
    let (holder, all_running) = (overlay_of(&[]), Barrier::new(4));
    holder.set_cached_supplier("w", move || {
        all_running.wait();
        Ok(scalar(1))
    });
    let ids = in_parallel(4, |_| holder.get("w").unwrap().id());
    assert_eq!(ids, [holder.get("w")?.id(); 4]);
    Ok(())
}

#[test]
fn a_supplier_may_replace_itself() -> Result<()> {
    let holder = overlay_of(&[("b", 1)]);
    let materialize = calling_back(&holder, |holder| {
        holder.rename("b", "w")?;
        holder.update("w", increment)
    });
    holder.set_supplier("w", materialize);
    assert_eq!(holder.get("w")?, scalar(2));
    assert_eq!(contents(&*holder), "w=2");
    Ok(())
}

#[test]
fn a_cycle_is_an_error_and_works_once_it_is_broken() -> Result<()> {
    let holder = overlay_of(&[]);
    holder.set_supplier("a", calling_back(&holder, |holder| holder.get("b")));
    holder.set_cached_supplier("b", calling_back(&holder, |holder| holder.get("a")));
    assert_eq!(
        message(holder.get("a")),
        "cannot supply `a`: suppliers have nested more than 128 deep, as in a cycle"
    );

    holder.set_supplier("a", || Ok(scalar(1)));
    assert_eq!(holder.get("b")?, scalar(1));
    Ok(())
}

#[test]
fn a_cycle_that_retries_at_every_level_ends() {
    let holder = overlay_of(&[]);
    let retrying = calling_back(&holder, |h| h.get("w").or_else(|_| h.get("w")));
    holder.set_supplier("w", retrying);
    assert!(matches!(holder.get("w"), Err(Error::SupplierCycle { .. })));
}

#[test]
fn suppliers_nest_exactly_as_deep_as_documented() -> Result<()> {
    let holder = overlay_of(&[("0", 0)]);
    for level in 1..=129 {
        let below = (level - 1).to_string();
        let supplier = calling_back(&holder, move |holder| increment(&holder.get(&below)?));
        holder.set_supplier(&level.to_string(), supplier);
    }
    assert!(matches!(
        holder.get("129"),
        Err(Error::SupplierCycle { .. })
    ));
    assert_eq!(holder.get("128")?, scalar(128));
    Ok(())
}
