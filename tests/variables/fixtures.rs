//! Small variables, and questions that many tests ask of a space or a proxy.

use std::sync::Arc;

use tensorhold::ndarray::Array2;
use tensorhold::{
    BufferPool, Tensor, Usage, Variable, VariableKey, VariableProxy, VariableSpace, Variables,
};

use crate::common::{number, scalar};

/// A square `f32` matrix full of `value`.
pub fn square(side: usize, value: f32) -> Tensor {
    Tensor::from(Array2::from_elem((side, side), value))
}

/// A variable that holds one number. An empty name means none.
pub fn named(name: &str, value: i64) -> Variable {
    Variable::new(scalar(value)).named(name)
}

/// An empty space, and a proxy over it.
pub fn space_and_proxy() -> (Arc<VariableSpace>, VariableProxy) {
    let space = Arc::new(VariableSpace::new());
    (space.clone(), VariableProxy::new(space))
}

/// The number in the variable with this key.
pub fn value<'k>(variables: &impl Variables, key: impl Into<VariableKey<'k>>) -> Option<i64> {
    variables.try_get(key)?.tensor().map(number)
}

pub fn ids(variables: &[Variable]) -> Vec<i64> {
    variables.iter().map(|v| v.address().unwrap().0).collect()
}

/// External entries and bytes, then internal ones.
pub fn counts(usage: Usage) -> [usize; 4] {
    [
        usage.external_entries,
        usage.external_bytes,
        usage.internal_entries,
        usage.internal_bytes,
    ]
}

/// Whether nothing else refers to `tensor`: a pool takes only the last handle.
pub fn is_last_handle(tensor: Tensor) -> bool {
    BufferPool::default().give(tensor)
}

/// Checks that the list, the counts and every key tell one story, and that each of `names` finds
/// a listed variable or nothing.
#[track_caller]
pub fn assert_coherent(variables: &impl Variables, names: &[&str]) {
    let (listed, mut expected) = (variables.variables(), [0; 4]);
    for variable in &listed {
        let found = variables.try_get(variable.address().unwrap());
        assert_eq!(found.as_ref(), Some(variable));
        let side = if variable.is_external() { 0 } else { 2 };
        expected[side] += 1;
        expected[side + 1] += variable.nbytes();
    }
    for &name in names {
        let bearers = listed.iter().filter(|v| v.name() == Some(name)).cloned();
        let found = Vec::from_iter(variables.try_get(name));
        assert_eq!(Vec::from_iter(bearers), found);
    }
    assert_eq!(counts(variables.usage()), expected);
    assert_eq!(variables.len(), listed.len());
    assert_eq!(variables.is_empty(), listed.is_empty());
}
