//! The state of one execution.
//!
//! Loom runs all of a model's threads on one real thread, and switches between them only inside
//! its own operations. This state is therefore plain cells in a real thread-local: loom does not
//! see it, so it adds neither ordering nor interleavings. No cell stays borrowed across a step.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::rc::Rc;

use super::heap::Heap;
use super::reclaim::{Garbage, Reclaimer, Reclamation};

/// How atomic loads are modelled. The first finds faults that the others miss, and they find faults
/// that it misses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loads {
    /// As they are, so that they may be stale. Loom remembers only the last access to an atomic,
    /// so a thread's own load can hide a rival's, and interleavings are skipped.
    Plain,
    /// As a compare-exchange that fails, which conflicts with every access but is never stale.
    Exchange,
    /// The same, on the thread's own copy of the atomic. A write changes all copies in one step, so a load
    /// conflicts with every write and with no other load.
    OwnCopy,
}

/// One way to run a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mode {
    /// What frees memory.
    pub reclaimer: Reclaimer,
    /// How loads are modelled.
    pub loads: Loads,
}

type StepHook = Rc<dyn Fn(usize)>;

pub(super) struct Execution {
    pub(super) loads: Loads,
    pub(super) heap: Rc<Heap>,
    pub(super) reclamation: Reclamation,
    /// What the `Never` reclaimer frees when the execution ends.
    pub(super) unfreed: RefCell<Vec<Garbage>>,
    pub(super) threads: usize,
    /// The thread that is inside [`as_only_writer`], and the number of calls of that so far.
    only_writer: Cell<Option<usize>>,
    turns: Cell<u64>,
    last_id: Cell<u64>,
    hook: RefCell<Option<StepHook>>,
    unwound: Cell<bool>,
}

std::thread_local! {
    /// A failed execution is leaked, since its loom objects cannot be dropped outside loom.
    static CURRENT: RefCell<Option<ManuallyDrop<Rc<Execution>>>> = const { RefCell::new(None) };
}

loom::thread_local! {
    static THREAD: Cell<Option<usize>> = Cell::new(None);
}

/// Runs `body` as thread 0 of one execution of a loom model with `threads` threads in all.
///
/// # Panics
///
/// If `body` leaks a block. It must join its threads and drop every value of this crate.
pub fn execute<R>(mode: Mode, threads: usize, body: impl FnOnce() -> R) -> R {
    let heap = Rc::new(Heap::default());
    let execution = Rc::new(Execution {
        loads: mode.loads,
        heap: heap.clone(),
        reclamation: Reclamation::new(mode.reclaimer, threads),
        unfreed: RefCell::default(),
        threads,
        only_writer: Cell::new(None),
        turns: Cell::new(0),
        last_id: Cell::new(0),
        hook: RefCell::new(None),
        unwound: Cell::new(false),
    });
    CURRENT.set(Some(ManuallyDrop::new(execution)));
    enter_thread(0);

    let outcome = body();

    assert!(!current().unwound.get(), "a model must not catch a panic");
    // The epoch's collector goes with the execution, and frees what it still holds.
    drop(CURRENT.take().map(ManuallyDrop::into_inner));
    heap.assert_no_leak();
    outcome
}

/// Gives a newly spawned thread its number, which no other thread of the execution has.
///
/// # Panics
///
/// If the execution was started with too few threads.
pub fn enter_thread(number: usize) {
    let threads = current().threads;
    assert!(number < threads, "the model declares {threads} threads");
    THREAD.with(|thread| thread.set(Some(number)));
}

/// For the rest of this execution, calls `hook` with a thread's number before each of its
/// synchronisation steps. The hook may block on loom's primitives, which freezes the thread there.
pub fn set_step_hook(hook: impl Fn(usize) + 'static) {
    current().hook.replace(Some(Rc::new(hook)));
}

pub(super) fn current() -> Rc<Execution> {
    let execution = CURRENT.with_borrow(|current| current.as_deref().cloned());
    execution.expect("a build with `tensorhold_model` runs only inside `model::execute`")
}

pub(super) fn thread() -> usize {
    let number = THREAD.with(Cell::get);
    number.expect("a model's threads call `model::enter_thread` first")
}

/// Whether the model has failed, and destructors are running.
pub(super) fn unwinding() -> bool {
    let unwinding = std::thread::panicking();
    if unwinding {
        current().unwound.set(true);
    }
    unwinding
}

/// Makes a call into loom, unless the model has failed.
pub(super) fn unless_unwinding<R>(call: impl FnOnce() -> R) -> Option<R> {
    (!unwinding()).then(call)
}

/// Comes before every operation on an atomic, an `Arc` or an `ArcCell`, and before every pin,
/// unpin and retirement.
pub(super) fn step() {
    let hook = current().hook.borrow().clone();
    if let Some(hook) = hook.filter(|_| !unwinding()) {
        hook(thread());
    }
}

/// Runs `work`, whose loads of atomics get the newest value and are hidden from loom. No other thread
/// stores to those atomics meanwhile, so the loads conflict with nothing.
pub(crate) fn as_only_writer<R>(work: impl FnOnce() -> R) -> R {
    let rival = current().only_writer.replace(Some(thread()));
    assert_eq!(rival, None, "two threads are the only writer");
    current().turns.update(|turns| turns + 1);
    let outcome = work();
    current().only_writer.set(None);
    outcome
}

/// Which call of [`as_only_writer`] this thread is inside, if any.
pub(super) fn only_writers_turn() -> Option<u64> {
    let execution = current();
    let is_ours =
        (execution.only_writer.get()).is_some_and(|only| unless_unwinding(thread) == Some(only));
    is_ours.then(|| execution.turns.get())
}

/// Joins `operation` to this thread's last one. For a conflict with it, loom preempts before that one.
pub(super) fn without_preemption<R>(operation: impl FnOnce() -> R) -> R {
    loom::stop_exploring();
    let outcome = operation();
    loom::explore();
    outcome
}

/// Counts from 1 in each execution, so that an execution can be replayed.
pub(crate) fn unique_id() -> u64 {
    let last_id = &current().last_id;
    last_id.update(|id| id + 1);
    last_id.get()
}
