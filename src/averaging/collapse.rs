//! Turns the committed copies into a version. The protocol is argued in [`state`](super::state).

use std::mem::ManuallyDrop;

use super::order::Slab;
use super::plan::{Collapsed, Plan};
use super::state::State;
use super::{AveragingProxy, Float, TableSnapshot};
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::sync::Arc;

impl<T: Float> AveragingProxy<T> {
    /// Combines each row's committed copies in key order, consumes them, and publishes one new
    /// version. Returns whether this call published one: false if nothing was pending, or if a
    /// racing collapse published it first.
    ///
    /// On return, every commit that ended before the call is in the table. A commit that overlaps
    /// the call is either in it too, or stays pending as if made after it.
    ///
    /// This runs on the caller's thread, and its cost follows the rows copied since the collapse
    /// before last, whose buffer it reuses. It copies the whole table if that version is still
    /// held, or its buffer went to a racing or refused call, and in a table's first collapse.
    ///
    /// # Errors
    ///
    /// [`Error::NotFinite`] or [`Error::NormLimit`] if a new row would be so. Its copies and all
    /// others stay pending, until mended or [discarded](Self::discard_pending). A call that met
    /// another collapse in progress may have published that one's version first.
    /// [`Error::Exhausted`] if there is no memory for a copy of the table.
    ///
    /// # Panics
    ///
    /// Passes on a panic of a custom rule. The copies stay pending, as after an error.
    #[doc(alias = "collapseWrites")]
    pub fn collapse(&self) -> Result<bool> {
        let mut state = self.state.load();
        // Stopping here, rather than at a collapse of our own, keeps a thread that is always
        // overtaken from chasing later commits for ever.
        let goal = state.collapses_when_drained();
        let mut published = false;
        while state.copies() > 0 && state.collapses < goal {
            if let Some(sealed) = self.sealed(state) {
                published |= self.publish_sealed(sealed)?;
            }
            state = self.state.load();
        }
        Ok(published)
    }

    /// `state` with a seal, which is installed if it has none. `None` if that lost a race.
    fn sealed(&self, state: Arc<State<T>>) -> Option<Arc<State<T>>> {
        if state.is_sealed() {
            return Some(state);
        }
        let mut sealed = State::clone(&state);
        sealed.seal();
        let installed = self.state.replace(&state, sealed.clone());
        installed.then(|| Arc::new(sealed))
    }

    /// Computes and publishes what `state` has sealed. False if another thread got there first,
    /// or changed the input.
    fn publish_sealed(&self, state: Arc<State<T>>) -> Result<bool> {
        let (seal, current) = (Seal::new(self, &state), state.version.clone());
        let slabs: Vec<_> = (state.sealed.iter())
            .map(|(key, copies)| (key, copies.settled(&current).flatten()))
            .collect();
        drop(state);

        // Settling may have pushed a copy past the limits that its commit checked.
        let checked =
            (slabs.iter()).try_for_each(|(key, slab)| self.limits.check_copies(*key, slab));
        let borrowed: Vec<_> = slabs.iter().map(|(_, copies)| copies.slab()).collect();
        let collapsed = checked.and_then(|()| self.compute(&current, &borrowed, false));

        let decided = seal.end(|state| match &collapsed {
            Ok(collapsed) => state.publish(collapsed.version.clone()),
            Err(_) => state.unseal(),
        });
        if !decided {
            return Ok(false);
        }
        collapsed?;
        self.spare.put(current);
        for (key, slab) in slabs {
            if let Ok(slab) = Arc::try_unwrap(slab) {
                self.recycle(key, slab);
            }
        }
        Ok(true)
    }

    /// The successor of `current`, given `slabs` of checked copies in key order.
    pub(super) fn compute(
        &self,
        current: &TableSnapshot<T>,
        slabs: &[Slab<'_, T>],
        parallel: bool,
    ) -> Result<Collapsed<T>> {
        let mut order = self.order.take().unwrap_or_default();
        let plan = self.plan(current, slabs, parallel);
        let collapsed = plan.run(self.spare.take(), &mut order);
        self.order.put(order);
        collapsed
    }

    pub(super) fn plan<'a>(
        &'a self,
        current: &'a TableSnapshot<T>,
        slabs: &'a [Slab<'a, T>],
        parallel: bool,
    ) -> Plan<'a, T> {
        Plan {
            current,
            slabs,
            rule: &self.rule,
            limits: self.limits,
            parallel,
        }
    }
}

/// The seal that a collapse is working on. Dropping it unseals, so that a rule that panics does not
/// leave its input fixed, for every later collapse to meet again.
struct Seal<'table, T: Float> {
    table: &'table AveragingProxy<T>,
    generation: u64,
}

impl<'table, T: Float> Seal<'table, T> {
    fn new(table: &'table AveragingProxy<T>, state: &State<T>) -> Self {
        let generation = state.generation;
        Self { table, generation }
    }

    /// Ends the seal by `ending`. False if the input has changed, and then nothing is done.
    fn end(self, ending: impl Fn(&mut State<T>)) -> bool {
        ManuallyDrop::new(self).if_standing(ending)
    }

    fn if_standing(&self, change: impl Fn(&mut State<T>)) -> bool {
        let changed = self.table.try_transition(|state| {
            let stands = state.generation == self.generation;
            stands.then(|| change(state)).ok_or(())
        });
        changed.is_ok()
    }
}

impl<T: Float> Drop for Seal<'_, T> {
    fn drop(&mut self) {
        self.if_standing(State::unseal);
    }
}
