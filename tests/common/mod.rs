//! Helpers that the test binaries share.

#![allow(dead_code)] // Each binary uses some of them.

use std::fmt::Debug;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use tensorhold::ndarray::arr0;
use tensorhold::{Result, Tensor};

/// A tensor that holds one number.
pub fn scalar(number: i64) -> Tensor {
    Tensor::from(arr0(number))
}

/// The number in a [`scalar`].
pub fn number(tensor: &Tensor) -> i64 {
    tensor.view::<i64>().expect("a scalar holds an i64")[[]]
}

/// A step for `update` that adds one to a [`scalar`].
pub fn increment(old: &Tensor) -> Result<Tensor> {
    Ok(scalar(number(old) + 1))
}

/// What the error in `result` says.
#[track_caller]
pub fn message<T: Debug>(result: Result<T>) -> String {
    result.expect_err("the call should be refused").to_string()
}

/// Runs `work` on `threads` threads that start together, and returns their results in order.
pub fn in_parallel<T: Send>(threads: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (start, work) = (&Barrier::new(threads), &work);
    thread::scope(|scope| {
        let spawn = |index| {
            scope.spawn(move || {
                start.wait();
                work(index)
            })
        };
        let running: Vec<_> = (0..threads).map(spawn).collect();
        running.into_iter().map(|t| t.join().unwrap()).collect()
    })
}

/// Runs `work` while each of `threads` threads repeats the step that `make_step` gives it. Every
/// thread takes at least one step.
pub fn while_repeating<T, S: FnMut() -> Result<()>>(
    threads: usize,
    make_step: impl Fn(usize) -> S + Sync,
    work: impl FnOnce() -> T,
) -> T {
    /// Stops the threads even if `work` panics.
    struct Stop<'a>(&'a AtomicBool);

    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::SeqCst);
        }
    }

    let (start, stopped) = (&Barrier::new(threads + 1), &AtomicBool::new(false));
    let make_step = &make_step;
    thread::scope(|scope| {
        for index in 0..threads {
            scope.spawn(move || {
                start.wait();
                let mut step = make_step(index);
                step().unwrap();
                while !stopped.load(Ordering::SeqCst) {
                    step().unwrap();
                }
            });
        }
        let _stop = Stop(stopped);
        start.wait();
        work()
    })
}
