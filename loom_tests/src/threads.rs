//! The threads of one execution.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use loom::thread::JoinHandle;
use tensorhold::model;

/// Starts a model's threads. The model's body is thread 0, and must join the others.
#[derive(Clone, Debug)]
pub struct Threads {
    count: Rc<Cell<usize>>,
}

impl Threads {
    pub(crate) fn new() -> Self {
        let count = Rc::new(Cell::new(1));
        Self { count }
    }

    pub(crate) fn count(&self) -> usize {
        self.count.get()
    }

    /// Runs `work` on a new thread, which gets the next number.
    pub fn spawn<R: Send + 'static>(
        &self,
        work: impl FnOnce() -> R + Send + 'static,
    ) -> JoinHandle<R> {
        let number = self.count.replace(self.count() + 1);
        loom::thread::spawn(move || {
            model::enter_thread(number);
            work()
        })
    }

    /// Like [`spawn`](Self::spawn), with a stack that is large enough to read and write files.
    pub fn spawn_large<R: Send + 'static>(
        &self,
        work: impl FnOnce() -> R + Send + 'static,
    ) -> JoinHandle<R> {
        let number = self.count.replace(self.count() + 1);
        let thread = loom::thread::Builder::new()
            .stack_size(1 << 17)
            .spawn(move || {
                model::enter_thread(number);
                work()
            });
        thread.expect("loom starts any thread")
    }

    /// Runs `work` on this thread and on a new one, and waits for both. Loom has no scoped threads.
    #[allow(unsafe_code)]
    pub fn side_by_side(&self, work: &(dyn Fn() + Sync)) {
        // SAFETY: the new thread is joined before the borrow ends. If this one panics first, the execution is over,
        // and loom lets no other thread go on.
        let theirs: &'static (dyn Fn() + Sync) = unsafe { std::mem::transmute(work) };
        let helper = self.spawn(theirs);
        work();
        helper.join().unwrap();
    }

    /// Runs `first` on this thread against `second` on a new one, and returns both results.
    ///
    /// Loom starts with `first`. Make that the writer: after a thread that only loads, plain loads
    /// can hide the conflict from loom.
    pub fn race<S: Send + Sync + 'static, A, B: Send + 'static>(
        &self,
        shared: &Arc<S>,
        first: impl FnOnce(&S) -> A,
        second: impl FnOnce(&S) -> B + Send + 'static,
    ) -> (A, B) {
        // Loom does not see this `Arc`, so it adds no ordering and no interleavings.
        let theirs = shared.clone();
        let rival = self.spawn(move || second(&theirs));
        (first(shared), rival.join().unwrap())
    }
}
