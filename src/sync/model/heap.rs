//! The table of an execution's blocks, and the watch on plain memory.
//!
//! A freed block keeps its memory until the execution ends. Its address is then never reused, and
//! a late access fails an assertion instead of corrupting the test.

#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ptr::{self, NonNull};

use super::execution::{current, unless_unwinding, unwinding};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Live,
    Retired,
    Freed,
}

struct Block {
    memory: NonNull<u8>,
    layout: Layout,
    type_name: &'static str,
    state: State,
}

/// Every block that [`allocate`] has made in one execution, by address.
#[derive(Default)]
pub(super) struct Heap(RefCell<BTreeMap<usize, Block>>);

impl Heap {
    pub(super) fn retire(&self, address: usize) {
        self.advance(address, State::Live, State::Retired);
    }

    pub(super) fn free(&self, address: usize) {
        self.advance(address, State::Retired, State::Freed);
    }

    fn advance(&self, address: usize, from: State, to: State) {
        let mut blocks = self.0.borrow_mut();
        let block = blocks.get_mut(&address).expect("free of an unknown block");
        assert_eq!(block.state, from, "double free of a {}", block.type_name);
        block.state = to;
    }

    pub(super) fn assert_no_leak(&self) {
        for block in self.0.borrow().values() {
            assert_eq!(block.state, State::Freed, "leak of a {}", block.type_name);
        }
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        for block in self.0.get_mut().values() {
            if block.state == State::Freed {
                // SAFETY: the memory is a box with this layout, and the execution that had
                // already given it up is over.
                unsafe { alloc::dealloc(block.memory.as_ptr(), block.layout) };
            }
        }
    }
}

pub(crate) fn allocate<T>(make: impl FnOnce() -> T) -> NonNull<T> {
    const { assert!(size_of::<T>() > 0, "a block needs an address of its own") };
    let memory = NonNull::from(Box::leak(Box::new(make())));
    let block = Block {
        memory: memory.cast(),
        layout: Layout::new::<T>(),
        type_name: std::any::type_name::<T>(),
        state: State::Live,
    };
    let heap = &current().heap;
    heap.0.borrow_mut().insert(memory.addr().get(), block);
    memory
}

/// Fails the model if `field` lies in a block that has been freed.
pub(super) fn assert_not_freed<T>(field: &T) {
    let (address, execution) = (ptr::from_ref(field).addr(), current());
    let blocks = execution.heap.0.borrow();
    if let Some((start, block)) = blocks.range(..=address).next_back() {
        let freed = address < start + block.layout.size() && block.state == State::Freed;
        let name = block.type_name;
        assert!(!freed || unwinding(), "access after free of a {name}");
    }
}

/// Stands for plain memory: loom fails the model if a write to it races with another access.
/// Making one counts as a write.
pub(crate) struct Witness(Option<loom::cell::UnsafeCell<()>>);

// SAFETY: the cell holds no data, and its pointer is never followed.
unsafe impl Sync for Witness {}

impl Witness {
    pub(crate) fn new() -> Self {
        Self(unless_unwinding(|| loom::cell::UnsafeCell::new(())))
    }

    #[track_caller]
    pub(crate) fn read(&self) {
        if let Some(cell) = self.0.as_ref().filter(|_| !unwinding()) {
            cell.with(|_| ());
            assert_not_freed(self);
        }
    }

    #[track_caller]
    pub(crate) fn write(&self) {
        if let Some(cell) = self.0.as_ref().filter(|_| !unwinding()) {
            cell.with_mut(|_| ());
            assert_not_freed(self);
        }
    }
}
