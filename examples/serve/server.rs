//! Runs the request threads beside the trainer, and measures them.

use std::panic::resume_unwind;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tensorhold::{ConcurrentHolder, PoolStats};

use crate::HEAP;
use crate::graph::{self, Answer, Memory};
use crate::model::Model;
use crate::settings::Settings;
use crate::trainer::Trainer;

pub struct Served {
    pub answers: Vec<Answer>,
    pub recycled: u64,
    pub published: u64,
    /// The loss of the first training step and of the last.
    pub losses: (f32, f32),
    pub elapsed: Duration,
    /// The most heap in use at once, apart from `answers`.
    pub peak_bytes: usize,
    pub pool: PoolStats,
}

pub fn serve(settings: &Settings) -> Result<Served> {
    let mut answers = vec![Answer::default(); settings.requests];
    HEAP.reset_peak_usage();
    let baseline = HEAP.current_usage();

    let (holder, memory) = (
        &ConcurrentHolder::new(),
        &Memory::new(settings.pool_kib << 10),
    );
    let mut trainer = Trainer::new(settings.width);
    trainer.publish(holder)?;

    let start = Instant::now();
    let (recycled, losses) = thread::scope(|scope| {
        // The trainer stops when `serving` is dropped, which an error or a panic also does.
        let (serving, stopped) = mpsc::channel();
        let training = scope.spawn(|| train(&mut trainer, holder, stopped));

        let share = settings.requests.div_ceil(settings.threads);
        let threads: Vec<_> = ((0..).step_by(share).zip(answers.chunks_mut(share)))
            .map(|(first, answers)| scope.spawn(move || respond(first, answers, holder, memory)))
            .collect();
        let recycled = threads.into_iter().map(join).sum::<Result<u64>>()?;
        drop(serving);
        anyhow::Ok((recycled, join(training)?))
    })?;
    ensure!(memory.waiting.is_empty(), "a tensor is still waited for");

    Ok(Served {
        answers,
        recycled,
        published: trainer.version + 1,
        losses,
        elapsed: start.elapsed(),
        peak_bytes: HEAP.peak_usage().saturating_sub(baseline),
        pool: memory.pool.stats(),
    })
}

fn train(
    trainer: &mut Trainer,
    holder: &ConcurrentHolder,
    stopped: Receiver<()>,
) -> Result<(f32, f32)> {
    let mut first = None;
    loop {
        let loss = trainer.step();
        ensure!(loss.is_finite(), "training diverged");
        trainer.publish(holder)?;
        let first = *first.get_or_insert(loss);
        if stopped.try_recv() == Err(TryRecvError::Disconnected) {
            return Ok((first, loss));
        }
    }
}

/// Answers requests from number `first` on, each with the newest version. Returns the number of
/// tensors recycled.
fn respond(
    first: u64,
    answers: &mut [Answer],
    holder: &ConcurrentHolder,
    memory: &Memory,
) -> Result<u64> {
    let mut reader = holder.reader();
    let mut model = Model::new(reader.current())?;
    let mut total = 0;
    for (request, slot) in (first..).zip(answers) {
        model.follow(reader.current())?;
        let (answer, recycled) = graph::answer(request, &model, memory)?;
        *slot = answer;
        total += recycled;
    }
    Ok(total)
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}
