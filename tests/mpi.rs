//! The `mpi` feature between real processes. `checks/mpi/run` starts this on several ranks.

#![allow(unsafe_code)]

#[path = "store_ranks/job.rs"]
#[allow(dead_code)]
mod job;

use std::panic::{AssertUnwindSafe, catch_unwind};

use rsmpi::traits::{AsRaw, Communicator as _};
use rsmpi::{Threading, ffi, topology::Color};
use tensorhold::embedding::EmbeddingStore;
use tensorhold::mpi::Communicator;
use tensorhold::ndarray::Array2;
use tensorhold::{AveragingProxy, Combine, Error, Result, Round, Writer};

fn table() -> AveragingProxy {
    AveragingProxy::new(Array2::ones((1000, 20))).with_rule(Combine::AdaSum)
}

fn train(worker: usize, [table]: &mut [Writer<'_>; 1]) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(worker as u64);
    for _ in 0..300 {
        let row = table.writeable(random.usize(..1000))?;
        row.iter_mut()
            .for_each(|value| *value *= random.f32() + 0.5);
    }
    Ok(())
}

fn rounds_give_the_bits_of_one_process(ranks: &mut Communicator, round: &Round) -> Result<()> {
    let (alone, shared) = (table(), table());
    for _ in 0..3 {
        round.run([&alone], train)?;
        let outcome = round.run_across(ranks, [&shared], train)?;
        assert_eq!(outcome.results.len(), ranks.local_workers(round).len());
        assert_eq!(shared.snapshot().view(), alone.snapshot().view());
    }
    Ok(())
}

fn a_failing_worker_stops_every_rank_and_changes_nothing(ranks: &mut Communicator, round: &Round) {
    let (table, last) = (table(), round.workers() - 1);
    for panics in [false, true] {
        let work = |worker, writers: &mut [Writer<'_>; 1]| match train(worker, writers) {
            _ if worker == last && panics => std::panic::resume_unwind(Box::new(())),
            _ if worker == last => Err(Error::other("the loss diverged")),
            trained => trained,
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| round.run_across(ranks, [&table], work)));
        let told = outcome.ok().map(|outcome| outcome.unwrap_err().to_string());
        let reason = if panics {
            "it panicked"
        } else {
            "the loss diverged"
        };
        let expected = match ranks.local_workers(round).contains(&last) {
            true => (!panics).then(|| reason.to_owned()),
            false => Some(format!("rank {} failed: {reason}", ranks.size() - 1)),
        };
        assert_eq!(told, expected);
        assert!(
            table
                .snapshot()
                .as_slice()
                .iter()
                .all(|&value| value == 1.0)
        );
    }
}

fn other_starting_values_are_refused(ranks: &mut Communicator, round: &Round) {
    let table = AveragingProxy::new(Array2::from_elem((1000, 20), ranks.rank() as f32));
    let refusal = round.run_across(ranks, [&table], train).unwrap_err();
    assert!(
        refusal
            .to_string()
            .contains("rank 1 has values with the digest"),
        "{refusal}"
    );
}

fn a_store_has_its_share_of_one_process(ranks: &mut Communicator) -> Result<EmbeddingStore> {
    let (store, (reports, mut rows)) = (job::JOB.on_a_rank(ranks)?, job::JOB.alone(8)?);
    assert_eq!(job::JOB.go_to(8, &store, ranks)?, reports);
    rows.retain(|(_, id), _| store.snapshot().rank_of(*id) == ranks.rank());
    assert!(!rows.is_empty() && job::rows(&store.snapshot()) == rows);
    Ok(store)
}

/// The message travels in three pieces.
fn a_long_message_arrives_whole(ranks: &mut Communicator) -> Result<()> {
    let pattern = Vec::from_iter(0..251);
    let repeats = 600_000;
    let ours = pattern.repeat(if ranks.rank() == 0 { repeats } else { 1 });
    let all = ranks.all_gather(&ours)?;
    assert_eq!((all[0].len(), &all[1]), (251 * repeats, &pattern));
    assert!(all[0].chunks(251).all(|chunk| chunk == pattern));
    Ok(())
}

fn main() -> Result<()> {
    // SAFETY: the handle is not looked at, since MPI is not running.
    assert!(unsafe { Communicator::from_handle(0) }.is_err());
    let (universe, _) = rsmpi::initialize_with_threading(Threading::Funneled).unwrap();
    assert!(Communicator::world().is_err());
    // SAFETY: the communicators are alive or null, and the universe outlives ours on this thread.
    let ours = |theirs| unsafe { Communicator::from_handle(ffi::RSMPI_Comm_c2f(theirs)) };
    // SAFETY: the constant never changes.
    assert!(ours(unsafe { ffi::RSMPI_COMM_NULL }).is_err());

    let (world, round) = (universe.world(), Round::new(8)?.with_threads(2)?);
    let mut all = ours(world.as_raw())?;
    a_failing_worker_stops_every_rank_and_changes_nothing(&mut all, &round);
    other_starting_values_are_refused(&mut all, &round);
    rounds_give_the_bits_of_one_process(&mut all, &round)?;
    a_long_message_arrives_whole(&mut all)?;
    let store = a_store_has_its_share_of_one_process(&mut all)?;

    // Two groups train at once, in different ways.
    let half = world
        .split_by_color(Color::with_value(world.rank() % 2))
        .unwrap();
    let other_round = Round::new(3 + all.rank() % 2)?;
    rounds_give_the_bits_of_one_process(&mut ours(half.as_raw())?, &other_round)?;

    if all.rank() != 1 {
        let stepped = store.step_across(&mut all, None).map(drop);
        for outcome in [
            stepped,
            round.run_across(&mut all, [&table()], train).map(drop),
        ] {
            assert_eq!(
                outcome.unwrap_err().to_string(),
                "rank 1 failed: it has dropped its communicator"
            );
        }
    }
    println!("rank {} passed", all.rank());
    Ok(())
}
