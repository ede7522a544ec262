//! What the pool keeps, what it evicts, and its counters.

use tensorhold::ndarray::{Array1, arr1};
use tensorhold::{BufferPool, Result, Tensor};

use crate::support::{contents, floats, stock};

#[test]
fn a_full_pool_frees_one_old_buffer_for_each_new_one() -> Result<()> {
    for further in 0..=10 {
        let pool = BufferPool::new(1000);
        let mut given: Vec<_> = (0..10).map(|_| stock(&pool, &[25])).collect();
        assert_eq!(contents(&pool), (1000, 10));
        for n in 1..=further {
            given.push(stock(&pool, &[25]));
            assert_eq!(contents(&pool), (1000, 10));
            assert_eq!(pool.stats().evictions, n as u64);
        }
        for (n, &memory) in (1..=10).zip(&given[further..]) {
            assert_eq!(pool.take::<f32>(&[25])?.as_ptr(), memory);
            assert_eq!(contents(&pool), (1000 - 100 * n, 10 - n));
        }
    }
    Ok(())
}

#[test]
fn the_oldest_of_any_type_go_until_the_new_buffer_fits() -> Result<()> {
    let pool = BufferPool::new(100);
    assert!(pool.give(Array1::<u8>::ones(30).into()));
    assert!(pool.give(Array1::<i64>::ones(5).into()));
    let youngest = stock(&pool, &[5]);
    stock(&pool, &[15]);
    assert_eq!((contents(&pool), pool.stats().evictions), ((80, 2), 2));
    assert_eq!(pool.take::<f32>(&[5])?.as_ptr(), youngest);
    Ok(())
}

#[test]
fn a_tensor_above_the_budget_is_freed_and_evicts_nothing() {
    let pool = BufferPool::new(100);
    stock(&pool, &[25]);
    let before = pool.stats();
    assert!(!pool.give(floats(&[26])));
    assert_eq!(pool.stats(), before);
}

#[test]
fn the_smallest_and_largest_budgets_work() {
    assert!(!BufferPool::new(0).give(floats(&[1])));
    let unlimited = BufferPool::new(usize::MAX);
    stock(&unlimited, &[1]);
    stock(&unlimited, &[2]);
    assert_eq!(contents(&unlimited), (12, 2));
    assert_eq!(unlimited.budget(), usize::MAX);
}

#[test]
fn text_and_empty_tensors_are_not_kept_and_take_no_place_in_the_order() {
    let pool = BufferPool::new(100);
    assert!(!pool.give(Tensor::from(arr1(&[String::from("secret")]))));
    assert!(!pool.give(floats(&[3, 0])));
    assert_eq!(contents(&pool), (0, 0));
    stock(&pool, &[25]);
    stock(&pool, &[25]);
    assert_eq!((contents(&pool), pool.stats().evictions), ((100, 1), 1));
}

#[test]
fn clear_frees_every_buffer_and_the_whole_budget_is_usable_again() -> Result<()> {
    let pool = BufferPool::new(100);
    stock(&pool, &[10]);
    stock(&pool, &[15]);
    pool.clear();
    assert_eq!(contents(&pool), (0, 0));
    pool.take::<f32>(&[10])?;
    stock(&pool, &[25]);
    let stats = pool.stats();
    assert_eq!((stats.hits, stats.misses, stats.evictions), (0, 1, 0));
    Ok(())
}

#[test]
fn a_reused_buffer_leaves_the_order_and_comes_back_as_the_youngest() -> Result<()> {
    let pool = BufferPool::new(100);
    let reused = stock(&pool, &[10]);
    stock(&pool, &[15]);
    assert!(pool.give(pool.take::<f32>(&[10])?.into()));
    assert_eq!(contents(&pool), (100, 2));
    stock(&pool, &[1]);
    assert_eq!(contents(&pool), (44, 2));
    assert_eq!(pool.take::<f32>(&[10])?.as_ptr(), reused);
    Ok(())
}

#[test]
fn spare_capacity_is_not_kept_outside_the_budget() -> Result<()> {
    let mut roomy = Vec::with_capacity(10_000);
    roomy.extend([1.0_f32; 4]);
    let pool = BufferPool::new(16);
    assert!(pool.give(Array1::from(roomy).into()));
    let (buffer, _) = pool.take::<f32>(&[4])?.into_raw_vec_and_offset();
    assert_eq!((pool.stats().hits, buffer.capacity()), (1, 4));
    Ok(())
}
