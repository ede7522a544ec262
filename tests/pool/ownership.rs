//! The pool takes back only memory that nothing else refers to.

use tensorhold::ndarray::{Array2, s};
use tensorhold::{AveragingProxy, BufferPool, ConcurrentHolder, Holder, Result, Tensor};

use crate::support::{contents, floats};

/// Offers a tensor of ones that is held elsewhere, and checks that the next taker gets other memory.
#[track_caller]
fn assert_refused(pool: &BufferPool, tensor: Tensor) -> Result<()> {
    let (shape, memory) = (tensor.shape().to_vec(), tensor.view::<f32>()?.as_ptr());
    assert!(!pool.give(tensor));
    assert_eq!(contents(pool), (0, 0));
    assert_ne!(pool.take::<f32>(&shape)?.as_ptr(), memory);
    Ok(())
}

#[test]
fn a_tensor_that_a_caller_still_has_is_not_handed_out() -> Result<()> {
    let (pool, kept) = (BufferPool::default(), floats(&[4]));
    assert_refused(&pool, kept.clone())?;
    assert_refused(&pool, kept.clone())?;
    assert_eq!(kept, floats(&[4]));
    assert!(pool.give(kept));
    assert_eq!(contents(&pool), (16, 1));
    Ok(())
}

#[test]
fn a_tensor_that_a_holder_or_its_snapshot_still_has_is_not_handed_out() -> Result<()> {
    let (pool, holder) = (BufferPool::default(), ConcurrentHolder::new());
    holder.set("w", floats(&[4]))?;
    assert_refused(&pool, holder.get("w")?)?;

    let (snapshot, last) = (holder.snapshot(), holder.get("w")?);
    holder.remove("w")?;
    assert_refused(&pool, last.clone())?;
    assert_eq!(snapshot.get("w")?, &floats(&[4]));
    drop(snapshot);
    assert!(pool.give(last));
    Ok(())
}

#[test]
fn a_version_that_a_table_still_has_is_not_handed_out() -> Result<()> {
    let table = AveragingProxy::new(Array2::<f32>::ones((2, 2)));
    assert_refused(&BufferPool::default(), table.snapshot().into())?;
    assert_eq!(table.snapshot().view().sum(), 4.0);
    Ok(())
}

#[test]
fn a_slice_of_a_larger_allocation_is_not_kept() -> Result<()> {
    let pool = BufferPool::default();
    for rows in [s![..5, ..], s![5.., ..], s![..;2, ..]] {
        let slice = Array2::<f32>::ones((10, 10)).slice_move(rows);
        assert!(!pool.give(slice.into()));
        assert_eq!(contents(&pool), (0, 0));
        let (buffer, _) = pool.take::<f32>(&[5, 10])?.into_raw_vec_and_offset();
        assert_eq!(buffer, [0.0; 50]);
    }
    Ok(())
}

#[test]
fn recycling_a_tensor_made_from_a_view_leaves_the_parent_unharmed() -> Result<()> {
    let (pool, parent) = (BufferPool::default(), Array2::<f32>::ones((10, 10)));
    assert!(pool.give(parent.slice(s![..5, ..]).into()));
    pool.take::<f32>(&[5, 10])?.fill(7.0);
    assert_eq!(parent.sum(), 100.0);
    Ok(())
}

#[test]
fn recycled_memory_makes_a_tensor_with_a_new_id() -> Result<()> {
    let (pool, tensor) = (BufferPool::default(), floats(&[4]));
    let old = tensor.id();
    assert!(pool.give(tensor));
    assert_ne!(Tensor::from(pool.take::<f32>(&[4])?).id(), old);
    Ok(())
}
