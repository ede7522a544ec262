//! Threads that embed from a holder, and one that replaces its weights.
//!
//! The embedding threads never wait, so writes land in the middle of their work. The writer paces
//! itself instead: after each write, it waits for an embedding that each thread began later. Thus
//! every thread meets every state of the holder, however the threads are scheduled.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, ScopedJoinHandle};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, TensorId};
use candle_nn::VarBuilder;
use tensorhold::candle_0_11::{Cast, var_builder};
use tensorhold::{ConcurrentHolder, Holder, Replication};

use crate::Settings;
use crate::embedder::{Embedder, Embedding, SENTENCES};
use crate::weights::Weights;

struct Service<'a> {
    embedder: &'a Embedder,
    holder: ConcurrentHolder<Cast>,
    /// How many writes have returned. Only the pacing needs it.
    writes: AtomicUsize,
}

struct Answer {
    thread: usize,
    /// How many writes had returned before the thread took its snapshot.
    writes: usize,
    sentence: usize,
    embedding: Result<Embedding>,
}

/// Swaps the `changed` tensors between `sets`, and returns how many embeddings each set gave.
pub fn run(
    settings: &Settings,
    embedder: &Embedder,
    sets: &[Weights; 2],
    changed: &BTreeSet<String>,
) -> Result<[usize; 2]> {
    let mut pairs = sets[0].expected.iter().zip(&sets[1].expected);
    ensure!(
        pairs.all(|(a, b)| a != b),
        "the two sets of weights cannot be told apart"
    );

    // Eager, so that the writer converts the tensors and no request has to.
    let cpu = Cast::new(DType::F32, &Device::Cpu);
    let holder = ConcurrentHolder::with_devices([cpu], Replication::Eager);
    holder.restore(&sets[0].tensors)?;
    let writes = AtomicUsize::new(0);
    let service = &Service {
        embedder,
        holder,
        writes,
    };

    thread::scope(|scope| {
        let (sender, answers) = mpsc::channel();
        let spawn = move |thread| {
            let sender = sender.clone();
            scope.spawn(move || service.serve(thread, &sender))
        };
        let threads = (0..settings.threads.get()).map(spawn).collect();
        // Dropping the audit, on any way out, stops the threads.
        let mut audit = Audit {
            sets,
            answers,
            threads,
            counts: [0; 2],
        };
        audit.await_answers(0)?;

        for swap in 1..=settings.swaps.get() {
            let before = service.replica_ids()?;
            let next = sets[swap % 2].tensors.iter();
            let next = next.filter(|(name, _)| changed.contains(*name));
            let next = next.map(|(name, tensor)| (name, tensor.clone()));
            if settings.one_by_one {
                for (name, tensor) in next {
                    service.holder.set(name, tensor)?;
                    audit.await_answers(service.count_write())?;
                }
            } else {
                service.holder.set_all(next)?;
                audit.await_answers(service.count_write())?;
            }

            let mut converted = service.replica_ids()?;
            converted.retain(|name, id| before[name] != *id);
            let converted = converted.keys();
            ensure!(
                converted.clone().eq(changed),
                "swap {swap} converted {converted:?}"
            );
        }
        ensure!(
            !audit.counts.contains(&0),
            "one set of weights was never used"
        );
        Ok(audit.counts)
    })
}

impl Service<'_> {
    /// The weights of this instant.
    fn weights(&self) -> VarBuilder<'static> {
        var_builder(&self.holder.snapshot(), 0, DType::F32, &Device::Cpu)
    }

    /// Embeds the sentences in turn until nobody listens.
    fn serve(&self, thread: usize, answers: &Sender<Answer>) {
        for sentence in (0..SENTENCES.len()).cycle().skip(thread) {
            // ORDERING: Acquire pairs with `count_write`, so the snapshot has the writes counted.
            let writes = self.writes.load(Ordering::Acquire);
            let embedding = self.embedder.embed(self.weights(), sentence);
            let answer = Answer {
                thread,
                writes,
                sentence,
                embedding,
            };
            if answers.send(answer).is_err() {
                return;
            }
        }
    }

    /// Returns the new count.
    fn count_write(&self) -> usize {
        // ORDERING: Release pairs with the load in `serve`.
        self.writes.fetch_add(1, Ordering::Release) + 1
    }

    /// The identity of each candle tensor that a model would get now. A conversion makes a new one.
    fn replica_ids(&self) -> Result<BTreeMap<String, TensorId>> {
        let weights = self.weights();
        let identify = |name: String| {
            let is_float = self.holder.get_on(0, &name)?.dtype().is_float();
            // BERT's one other tensor is its table of positions.
            let dtype = if is_float { DType::F32 } else { DType::I64 };
            let id = weights.get_unchecked_dtype(&name, dtype)?.id();
            Ok((name, id))
        };
        self.holder.names().into_iter().map(identify).collect()
    }
}

struct Audit<'a, 'scope> {
    sets: &'a [Weights; 2],
    answers: Receiver<Answer>,
    threads: Vec<ScopedJoinHandle<'scope, ()>>,
    counts: [usize; 2],
}

impl Audit<'_, '_> {
    /// Checks answers until each thread has given one that it began after `writes` writes.
    fn await_answers(&mut self, writes: usize) -> Result<()> {
        let mut awaited: BTreeSet<usize> = (0..self.threads.len()).collect();
        while !awaited.is_empty() {
            let stopped = self.threads.iter().any(ScopedJoinHandle::is_finished);
            ensure!(!stopped, "a thread has panicked");
            let answer = self.answers.recv()?;
            if answer.writes == writes {
                awaited.remove(&answer.thread);
            }
            self.check(answer)?;
        }
        Ok(())
    }

    fn check(&mut self, answer: Answer) -> Result<()> {
        let (sentence, embedding) = (answer.sentence, answer.embedding?);
        let gives = |set: &Weights| set.expected[sentence] == embedding;
        let set = self.sets.iter().position(gives).with_context(|| {
            let sentence = SENTENCES[sentence];
            format!("a mixture: neither set of weights gives this embedding of {sentence:?}")
        })?;
        self.counts[set] += 1;
        Ok(())
    }
}
