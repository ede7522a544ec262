//! Binding, moving and unbinding names, on one thread.

use tensorhold::ndarray::array;
use tensorhold::{ConcurrentHolder, Error, Holder, Result, Tensor};

use crate::common::{increment, message, scalar};
use crate::fixtures::{contents, holder_of};

#[test]
fn set_and_remove_return_the_very_tensor_they_displace() -> Result<()> {
    let holder = ConcurrentHolder::new();
    let (first, reshaped) = (scalar(1), Tensor::from(array![[true, false]]));

    assert_eq!(holder.set("w", first.clone())?, None);
    assert_eq!(holder.get("w")?.id(), first.id());
    assert_eq!(holder.set("w", reshaped.clone())?.unwrap().id(), first.id());
    assert_eq!(holder.len(), 1);
    assert_eq!(holder.remove("w")?.unwrap().id(), reshaped.id());
    assert!(holder.is_empty());
    Ok(())
}

#[test]
fn an_unbound_name_is_nothing_or_an_error_that_names_it() -> Result<()> {
    let holder = holder_of(&[("w", 1)]);
    assert!(!holder.contains("v"));
    assert_eq!((holder.try_get("v")?, holder.remove("v")?), (None, None));
    assert!(matches!(holder.get("v"), Err(Error::NotFound { name, .. }) if name == "v"));

    for said in [
        message(holder.get("v")),
        message(holder.get_on(0, "v")),
        message(holder.update("v", increment)),
        message(holder.update_all(&["w", "v"], |old| Ok(old.to_vec()))),
        message(holder.snapshot().get("v")),
        message(holder.snapshot().get_on(0, "v")),
        message(holder.reader().get("v")),
    ] {
        assert_eq!(said, "no tensor is named `v`");
    }
    assert_eq!(contents(&holder), "w=1");
    Ok(())
}

#[test]
fn any_text_is_a_name_and_names_come_sorted() -> Result<()> {
    let mut names = ["重み", "w", "", "W", "w\0", "w "]
        .map(String::from)
        .to_vec();
    names.extend((0..500).map(|layer| format!("layer.{layer}")));
    let holder = ConcurrentHolder::new();
    for name in &names {
        holder.set(name, scalar(0))?;
    }

    names.sort();
    assert_eq!(holder.names(), names);
    assert!(holder.snapshot().iter().map(|(name, _)| name).eq(&names));
    Ok(())
}

#[test]
fn set_if_absent_keeps_and_returns_what_is_there() -> Result<()> {
    let holder = ConcurrentHolder::new();
    assert_eq!(holder.set_if_absent("w", scalar(1))?, None);
    assert_eq!(holder.set_if_absent("w", scalar(2))?, Some(scalar(1)));
    assert_eq!(contents(&holder), "w=1");
    Ok(())
}

#[test]
fn set_all_spares_other_names_and_the_last_of_a_repeated_name_wins() -> Result<()> {
    let holder = holder_of(&[("a", 1), ("b", 2)]);
    holder.set_all([("b", scalar(3)), ("c", scalar(4)), ("b", scalar(5))])?;
    holder.set_all(Vec::<(String, Tensor)>::new())?;
    assert_eq!(contents(&holder), "a=1 b=5 c=4");
    Ok(())
}

#[test]
fn rename_moves_the_tensor_over_its_target() -> Result<()> {
    let holder = holder_of(&[("a", 1), ("b", 2)]);
    let id = holder.get("a")?.id();
    holder.rename("a", "a")?;
    assert_eq!(contents(&holder), "a=1 b=2");
    holder.rename("a", "b")?;
    assert_eq!(contents(&holder), "b=1");
    assert_eq!(holder.get("b")?.id(), id);
    Ok(())
}

#[test]
fn renaming_an_unbound_name_is_an_error_and_changes_nothing() {
    let holder = holder_of(&[("b", 2)]);
    for target in ["a", "b", "c"] {
        assert_eq!(
            message(holder.rename("a", target)),
            "no tensor is named `a`"
        );
    }
    assert_eq!(contents(&holder), "b=2");
}

#[test]
fn init_from_shares_the_tensors_and_then_the_holders_are_independent() -> Result<()> {
    let (holder, source) = (holder_of(&[("old", 0)]), holder_of(&[("a", 1), ("b", 2)]));
    holder.init_from(&source)?;
    assert_eq!(holder.get("a")?.id(), source.get("a")?.id());

    holder.update("a", increment)?;
    source.remove("b")?;
    assert_eq!(contents(&holder), "a=2 b=2");
    assert_eq!(contents(&source), "a=1");
    Ok(())
}

#[test]
fn init_from_itself_keeps_tensors_and_replicas() -> Result<()> {
    let holder = holder_of(&[("w", 1)]);
    let replica = holder.get_on(0, "w")?;
    holder.init_from(&holder)?;
    assert_eq!(contents(&holder), "w=1");
    assert_eq!(holder.get_on(0, "w")?.id(), replica.id());
    Ok(())
}

#[test]
fn names_of_every_length_are_told_apart() -> Result<()> {
    let (holder, name) = (ConcurrentHolder::new(), |length: i64| {
        "w".repeat(length as usize)
    });
    (0..130).try_for_each(|length| holder.set(&name(length), scalar(length)).map(drop))?;
    let mut reader = holder.reader();
    for length in 0..130 {
        assert_eq!(holder.get(&name(length))?, scalar(length));
        assert_eq!(*reader.get(&name(length))?, scalar(length));
    }
    assert_eq!(holder.names(), Vec::from_iter((0..130).map(name)));
    Ok(())
}
