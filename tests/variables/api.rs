//! The everyday calls, as a user writes them.

use std::sync::Arc;

use tensorhold::{
    BufferPool, FlowPath, Result, Stash, Tensor, TensorList, Variable, VariableProxy,
    VariableSpace, Variables,
};

use crate::common::{number, scalar};
use crate::fixtures::value;

#[test]
fn everyday_calls_need_no_annotations() -> Result<()> {
    let space = Arc::new(VariableSpace::new());
    let tensor = scalar(1);
    space.put(-1, tensor)?;
    let tensor = scalar(2);
    space.put((2, 3), Variable::new(tensor).named("alpha"))?;
    assert_eq!(space.get("alpha")?.tensor(), Some(&scalar(2)));
    assert!(!space.contains(2));
    space.remove((2, 3))?;
    assert_eq!(space.len(), 1);

    let tensor = scalar(3);
    space.stash().store(1, "mean", tensor);
    let mean: Option<Tensor> = space.stash().get(1, "mean");
    assert_eq!(mean.as_ref().map(number), Some(3));

    let proxy = VariableProxy::new(space.clone());
    let pool = proxy.workspace();
    let array = pool.take::<f32>(&[2, 3])?;
    let tensor = Tensor::from(array);
    pool.give(tensor);
    assert_eq!(pool.stats().bytes, 24);
    assert_eq!(value(&VariableProxy::new(Arc::new(proxy)), -1), Some(1));
    Ok(())
}

#[test]
fn every_type_can_be_shared_between_threads() {
    fn shared<T: Send + Sync + Clone + Default + std::fmt::Debug + 'static>() {}
    shared::<(VariableSpace, VariableProxy, Variable)>();
    shared::<(Stash, FlowPath, TensorList)>();
}

#[test]
fn proxies_can_recycle_through_one_workspace() -> Result<()> {
    let pool = Arc::new(BufferPool::new(1024));
    for _ in 0..3 {
        let request = VariableProxy::default().with_workspace(pool.clone());
        request.put("hidden", Tensor::from(pool.take::<f32>(&[8])?))?;
        let hidden = request.remove("hidden")?.and_then(Variable::into_tensor);
        assert!(request.workspace().give(hidden.unwrap()));
    }
    assert_eq!((pool.stats().misses, pool.stats().hits), (1, 2));
    Ok(())
}
