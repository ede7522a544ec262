//! The harness fails what it should.

use tensorhold::ndarray::Array2;
use tensorhold::{AveragingProxy, ConcurrentHolder, Holder};
use tensorhold_loom_tests::{Model, Threads};

use crate::{holder_with, set_w, value};

/// Gives 1 or 2.
fn set_against_get(threads: &Threads) -> i32 {
    let get = |holder: &ConcurrentHolder| value(&holder.get("w").unwrap());
    threads.race(&holder_with(&[]), set_w, get).1
}

#[test]
#[should_panic = "gave [2]"]
fn a_forbidden_outcome_fails() {
    Model::bounded(2, 2).check([1], set_against_get);
}

#[test]
#[should_panic = "never gave [3]"]
fn an_outcome_that_is_never_seen_fails() {
    Model::bounded(2, 2).check([1, 2, 3], set_against_get);
}

#[test]
#[should_panic = "leak of a"]
fn a_leak_fails() {
    Model::unbounded(1).check([()], |_| std::mem::forget(ConcurrentHolder::new()));
}

#[test]
#[should_panic = "the closure failed"]
fn a_panic_unwinds_through_the_holder_without_an_abort() {
    Model::unbounded(1).check([()], |_| {
        let holder = holder_with(&[]);
        holder.get_on(0, "w").unwrap();
        drop(holder.update("w", |_| panic!("the closure failed")));
    });
}

#[test]
#[should_panic = "the rival failed"]
fn a_panic_unwinds_the_other_thread_without_an_abort() {
    Model::unbounded(2).check([()], |threads| {
        let table = AveragingProxy::new(Array2::<f32>::zeros((1, 1)));
        let _open_while_the_rival_fails = table.writer(0).unwrap();
        threads
            .race(&holder_with(&[]), set_w, |_| panic!("the rival failed"))
            .1
    });
}
