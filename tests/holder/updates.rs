//! Read-modify-write. A step that writes to the holder stands for a rival at the worst moment.

use tensorhold::{Error, Holder, Result, Tensor};

use crate::common::{increment, message, number, scalar};
use crate::fixtures::{contents, holder_of};

#[test]
fn updating_one_name_of_a_shared_tensor_leaves_the_other() -> Result<()> {
    let (holder, tied) = (holder_of(&[]), scalar(1));
    holder.set_all([("input", tied.clone()), ("output", tied.clone())])?;
    let replicas = [holder.get_on(0, "input")?, holder.get_on(0, "output")?];

    assert_eq!(holder.update("input", increment)?, scalar(2));

    assert_eq!(contents(&holder), "input=2 output=1");
    assert_eq!(holder.get("output")?.id(), tied.id());
    assert_eq!(holder.get_on(0, "output")?.id(), replicas[1].id());
    assert_eq!((number(&tied), number(&replicas[0])), (1, 1));
    Ok(())
}

#[test]
fn update_reruns_only_when_its_own_name_changed() -> Result<()> {
    for (rival, runs, result) in [("b", &[1][..], "b=10 w=2"), ("w", &[1, 10], "b=0 w=11")] {
        let (holder, mut seen) = (holder_of(&[("w", 1), ("b", 0)]), Vec::new());
        holder.update("w", |old| {
            if seen.is_empty() {
                holder.set(rival, scalar(10))?;
            }
            seen.push(number(old));
            increment(old)
        })?;
        assert_eq!(seen, runs);
        assert_eq!(contents(&holder), result);
    }
    Ok(())
}

#[test]
fn update_does_not_bring_back_a_name_removed_meanwhile() {
    let holder = holder_of(&[("w", 1)]);
    let result = holder.update("w", |old| holder.remove("w").and(increment(old)));
    assert_eq!(message(result), "no tensor is named `w`");
    assert!(holder.is_empty());
}

#[test]
fn the_error_of_a_step_comes_back_as_it_is() {
    let holder = holder_of(&[("w", 1)]);
    let result = holder.update("w", |_| Err(Error::other(std::fmt::Error)));
    assert!(matches!(result, Err(Error::Other(cause)) if cause.is::<std::fmt::Error>()));
    let result = holder.update_all(&["w"], |_| Err(Error::other("diverged")));
    assert_eq!(message(result), "diverged");
    assert_eq!(contents(&holder), "w=1");
}

#[test]
fn update_all_reruns_only_when_one_of_its_names_changed() -> Result<()> {
    for (rival, runs, result) in [
        ("c", vec![[2, 1]], "a=2 b=3 c=10"),
        ("a", vec![[2, 1], [2, 10]], "a=11 b=3 c=0"),
    ] {
        let (holder, mut seen) = (holder_of(&[("a", 1), ("b", 2), ("c", 0)]), Vec::new());
        let new = holder.update_all(&["b", "a"], |old| {
            if seen.is_empty() {
                holder.set(rival, scalar(10))?;
            }
            seen.push([number(&old[0]), number(&old[1])]);
            old.iter().map(increment).collect()
        })?;
        assert_eq!(seen, runs);
        assert_eq!(contents(&holder), result);
        assert_eq!(new, [holder.get("b")?, holder.get("a")?]);
    }
    Ok(())
}

#[test]
fn update_all_refuses_a_repeated_name_and_a_wrong_count() {
    let holder = holder_of(&[("a", 1), ("b", 2)]);
    let one_tensor = |_: &[Tensor]| Ok(vec![scalar(0)]);
    assert_eq!(
        message(holder.update_all(&["a", "b", "a"], one_tensor)),
        "invalid names: `a` comes twice"
    );
    assert_eq!(
        message(holder.update_all(&["a", "b"], one_tensor)),
        "invalid result of the update: expected 2 tensors, got 1"
    );
    assert_eq!(contents(&holder), "a=1 b=2");
}
