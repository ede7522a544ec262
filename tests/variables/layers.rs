//! Proxies over proxies.

use std::sync::Arc;

use tensorhold::ndarray::Array1;
use tensorhold::{Error, Result, Tensor, Variable, VariableProxy, Variables};

use crate::common::scalar;
use crate::fixtures::{assert_coherent, named, space_and_proxy, value};

#[test]
fn the_highest_layer_with_an_address_or_a_name_decides() -> Result<()> {
    let (bottom, middle) = space_and_proxy();
    let middle = Arc::new(middle);
    let top = VariableProxy::new(middle.clone());
    bottom.put(1, named("x", 1))?;
    middle.put(2, named("x", 2))?;
    top.put(2, scalar(3))?;
    let found = [value(&*bottom, "x"), value(&*middle, "x"), value(&top, "x")];
    assert_eq!(found, [Some(1), Some(2), Some(3)]);

    top.put(2, named("y", 4))?;
    assert!(!top.contains("x"));
    assert_eq!(top.get(1)?.name(), None);
    top.remove(2)?;
    assert_eq!(value(&top, "x"), Some(2));
    assert!(matches!(
        top.remove(2),
        Err(Error::NotLocal {
            name: None,
            address: Some((2, 0)),
            ..
        })
    ));
    assert!(
        matches!(top.get("z"), Err(Error::NoSuchVariable { name: Some(name), .. }) if name == "z")
    );
    Ok(())
}

#[test]
fn keys_lists_and_counts_agree_after_any_writes_to_any_layer() -> Result<()> {
    const NAMES: [&str; 4] = ["a", "b", "c", ""];
    let mut state = 1_u64;
    let mut below = |bound: usize| {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (state >> 33) as usize % bound
    };
    let mut layers = vec![Arc::new(VariableProxy::default())];
    for backing in 0..2 {
        layers.push(Arc::new(VariableProxy::new(layers[backing].clone())));
    }
    for step in 0..1000 {
        let (depth, id, name) = (below(3), below(4) as i64 - 2, NAMES[below(4)]);
        let variable = Variable::new(Tensor::from(Array1::<u8>::zeros(step % 50))).named(name);
        let lower = || Vec::from_iter(layers[..depth].iter().map(|layer| layer.variables()));
        let before = lower();
        let outcome = match below(4) {
            0 => layers[depth].put(id, variable),
            1 => layers[depth].replace(variable.at(id, 0)),
            2 => layers[depth].remove(id),
            _ => layers[depth].remove(name),
        };
        if !matches!(outcome, Err(Error::NotLocal { .. })) {
            outcome?;
        }
        assert_eq!(lower(), before);
        for layer in &layers[depth..] {
            assert_coherent(&**layer, &NAMES);
        }
    }
    Ok(())
}

#[test]
fn a_chain_of_five_thousand_is_read_counted_cloned_and_dropped() -> Result<()> {
    let (space, mut top) = space_and_proxy();
    space.put(-1, named("weight", 7))?;
    space.put(0, named("depth", 0))?;
    for depth in 1..5000 {
        top.put(0, scalar(depth))?;
        top = VariableProxy::new(Arc::new(top));
    }
    assert_eq!(
        [value(&top, "weight"), value(&top, "depth")],
        [Some(7), Some(4999)]
    );
    assert_eq!(top.layer_usage().len(), 5001);
    assert_coherent(&top.clone(), &["weight", "depth"]);
    Ok(())
}
