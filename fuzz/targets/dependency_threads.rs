//! Three real threads on one dependency map. What they see, and what is left, must come from some
//! interleaving of the reference model's steps, one for each member of a group.

#![no_main]

use std::sync::{Barrier, LazyLock};
use std::thread;

use arbitrary::Unstructured;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tensorhold_fuzz::operations;
use tensorhold_reference::dependency::{BEFORE_HASHING, Model, Op, Real, Setup};
use tensorhold_reference::{Answer, Outcome, Reference, Subject, allowed_outcomes};

/// Starting a thread under the sanitizer costs far more than a run does.
static THREADS: LazyLock<ThreadPool> = LazyLock::new(|| {
    let builder = ThreadPoolBuilder::new().num_threads(3);
    builder
        .start_handler(|_| BEFORE_HASHING.set(thread::yield_now))
        .build()
        .unwrap()
});

fn race(real: &Real, programs: &[Vec<Op>; 3]) -> Vec<Vec<Answer>> {
    let start = Barrier::new(programs.len());
    THREADS.broadcast(|thread| {
        start.wait();
        programs[thread.index()]
            .iter()
            .map(|op| real.apply(op))
            .collect()
    })
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut bytes = Unstructured::new(bytes);
    let Ok((setup, (a, b, c))) = bytes.arbitrary::<(Setup, ([Op; 2], [Op; 2], Op))>() else {
        return;
    };
    // Operations on the whole map promise nothing exact while an `add` overlaps them.
    let programs = [&a[..], &b, &[c]]
        .map(|ops| Vec::from_iter(ops.iter().filter(|op| op.group().is_some()).cloned()));

    let (real, mut model) = (Real::new(&setup), Model::new(&setup));
    for op in operations(&mut bytes) {
        assert_eq!(real.apply(&op), model.apply(&op), "{op:?}");
    }
    let queries = Model::inspection();
    let seen = Outcome {
        answers: race(&real, &programs),
        afterwards: queries.iter().map(|op| real.apply(op)).collect(),
    };
    let allowed = allowed_outcomes(&model, &programs, &queries);
    assert!(
        allowed.contains(&seen),
        "{programs:?} from {model:?} gave {seen:?}"
    );
    real.finish();
});
