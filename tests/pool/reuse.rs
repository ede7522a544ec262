//! What `take` hands out.

use tensorhold::half::{bf16, f16};
use tensorhold::ndarray::{Array2, ArrayD, Axis};
use tensorhold::{BufferPool, Element, Result, Tensor};

use crate::common::message;
use crate::support::{contents, stock};

#[test]
fn the_everyday_calls_take_an_array_and_give_a_tensor() -> Result<()> {
    let pool = BufferPool::default();
    let array = pool.take::<f32>(&[2, 3])?;
    assert_eq!(array, ArrayD::<f32>::zeros(vec![2, 3]));
    let tensor = Tensor::from(array);
    pool.give(tensor);
    assert_eq!(contents(&pool), (24, 1));
    Ok(())
}

#[test]
fn a_buffer_of_any_fixed_size_type_comes_back_zeroed() -> Result<()> {
    fn check<T: Element>(dirt: T) -> Result<()> {
        let pool = BufferPool::default();
        for shape in [&[][..], &[1], &[3, 5]] {
            let mut first = pool.take::<T>(shape)?;
            first.fill(dirt.clone());
            let memory = first.as_ptr();
            assert!(pool.give(first.into()));
            let (hits, second) = (pool.stats().hits, pool.take::<T>(shape)?);
            assert_eq!((second.as_ptr(), pool.stats().hits), (memory, hits + 1));
            assert_eq!(second, ArrayD::default(shape));
        }
        Ok(())
    }
    check(-1_i64)?;
    check(u8::MAX)?;
    check(true)?;
    check(f16::NAN)?;
    check(bf16::NAN)?;
    check(f64::NAN)
}

#[test]
fn a_reused_array_has_the_shape_asked_for_and_its_whole_buffer() -> Result<()> {
    let pool = BufferPool::default();
    for shape in [&[5, 10][..], &[50], &[2, 5, 5]] {
        let memory = stock(&pool, &[5, 10]);
        let array = pool.take::<f32>(shape)?;
        assert_eq!((array.shape(), array.as_ptr()), (shape, memory));
        let (buffer, offset) = array.into_raw_vec_and_offset();
        assert_eq!((buffer.len(), offset), (50, Some(0)));
    }
    Ok(())
}

#[test]
fn two_buffers_of_one_size_are_both_reused() -> Result<()> {
    let pool = BufferPool::default();
    let arrays = [pool.take::<f32>(&[4, 8])?, pool.take::<f32>(&[4, 8])?];
    for (array, value) in arrays.into_iter().zip([1.0, 2.0]) {
        assert!(pool.give((array + value).into()));
    }
    assert_eq!(contents(&pool), (256, 2));
    let (a, b) = (pool.take::<f32>(&[4, 8])?, pool.take::<f32>(&[4, 8])?);
    assert_eq!(contents(&pool), (0, 0));
    assert_ne!(a.as_ptr(), b.as_ptr());
    assert_eq!([a, b], [(); 2].map(|()| ArrayD::<f32>::zeros(vec![4, 8])));
    Ok(())
}

#[test]
fn another_type_or_size_is_a_miss() -> Result<()> {
    let pool = BufferPool::default();
    stock(&pool, &[8]);
    pool.take::<i32>(&[8])?;
    pool.take::<f32>(&[7])?;
    pool.take::<f32>(&[9])?;
    assert_eq!((contents(&pool), pool.stats().misses), ((32, 1), 3));
    Ok(())
}

#[test]
fn a_transposed_and_reversed_array_comes_back_in_row_major_order() -> Result<()> {
    let mut twisted = Array2::<f32>::ones((2, 3)).reversed_axes();
    twisted.invert_axis(Axis(0));
    let pool = BufferPool::default();
    assert!(pool.give(twisted.into()));
    let array = pool.take::<f32>(&[3, 2])?;
    assert_eq!(array.as_slice(), Some(&[0.0; 6][..]));
    assert_eq!(pool.stats().hits, 1);
    Ok(())
}

#[test]
fn text_and_empty_arrays_can_be_taken() -> Result<()> {
    let pool = BufferPool::default();
    assert_eq!(pool.take::<String>(&[2])?.as_slice().unwrap(), ["", ""]);
    assert_eq!(pool.take::<f32>(&[1 << 20, 0])?.shape(), [1 << 20, 0]);
    Ok(())
}

#[test]
fn a_shape_too_large_to_address_is_an_error() {
    let (pool, max) = (BufferPool::default(), usize::MAX);
    for shape in [&[max][..], &[max / 8 + 1], &[max, max, 0], &[0, max]] {
        assert!(message(pool.take::<f32>(shape)).contains("too large"));
    }
}

#[test]
#[cfg(target_pointer_width = "64")]
fn a_take_that_cannot_allocate_changes_nothing() {
    let pool = BufferPool::default();
    let before = pool.stats();
    let refusal = message(pool.take::<u8>(&[1 << 62]));
    assert!(refusal.starts_with("cannot get memory for [4611686018427387904] of u8"));
    assert_eq!(pool.stats(), before);
}

#[test]
fn a_pool_describes_its_budget_and_contents() {
    let pool = BufferPool::new(100);
    assert!(pool.give(Array2::<u8>::zeros((2, 3)).into()));
    let described = format!("{pool:?}");
    assert!(described.contains("budget: 100") && described.contains("bytes: 6"));
}
