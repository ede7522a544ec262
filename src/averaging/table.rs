//! What writers, collapses and rounds can do to a table: read its settings, and change its state.

use std::convert::Infallible;

use super::limits::Limits;
use super::rule::Combine;
use super::spares::Spares;
use super::state::State;
use super::version::{Buffers, CatchUp, TableSnapshot};
use crate::error::Result;
use crate::rows::Float;
use crate::sync::{Arc, ArcCell, OnceSlot, SchedulingPoint};

/// The inside of an [`AveragingProxy`](crate::AveragingProxy).
pub(crate) struct Table<T: Float> {
    state: ArcCell<State<T>>,
    point: SchedulingPoint,
    width: usize,
    rule: Combine<T>,
    limits: Limits,
    spares: Spares<T>,
    buffers: std::sync::Arc<Buffers>,
    catch_up: CatchUp<T>,
    /// Present if the first version came from no table, and filled once its rows have been checked.
    checked: Option<OnceSlot<()>>,
}

impl<T: Float> Table<T> {
    pub(super) fn new((first, buffers): (TableSnapshot<T>, std::sync::Arc<Buffers>)) -> Self {
        Self {
            width: first.ncols(),
            checked: first.is_foreign().then(OnceSlot::empty),
            state: ArcCell::new(State::new(first)),
            point: SchedulingPoint::new(),
            rule: Combine::Mean,
            limits: Limits::NONE,
            spares: Spares::new(),
            buffers,
            catch_up: CatchUp::new(),
        }
    }

    pub(crate) fn width(&self) -> usize {
        self.width
    }

    pub(crate) fn rule(&self) -> &Combine<T> {
        &self.rule
    }

    pub(super) fn set_rule(&mut self, rule: Combine<T>) {
        self.rule = rule;
    }

    pub(crate) fn limits(&self) -> Limits {
        self.limits
    }

    pub(super) fn limits_mut(&mut self) -> &mut Limits {
        &mut self.limits
    }

    pub(crate) fn spares(&self) -> &Spares<T> {
        &self.spares
    }

    pub(super) fn buffers(&self) -> &std::sync::Arc<Buffers> {
        &self.buffers
    }

    pub(super) fn catch_up(&self) -> &CatchUp<T> {
        &self.catch_up
    }

    /// Checks every row against the limits.
    pub(super) fn check_rows(&self) -> Result<()> {
        let version = self.read(|state| state.version.clone());
        let mut rows = (0..version.nrows()).take_while(|_| self.width > 0);
        rows.try_for_each(|row| self.limits.check_row(row, None, version.existing_row(row)))
    }

    /// Checks the rows of a table that was built from loaded values, until that has passed once.
    pub(super) fn check_loaded_rows(&self) -> Result<()> {
        let check = |checked: &OnceSlot<()>| checked.get_or_try_fill(|| self.check_rows()).copied();
        self.checked.as_ref().map_or(Ok(()), check)
    }

    /// Shows the current state to a brief `look`.
    pub(super) fn read<R>(&self, look: impl FnOnce(&State<T>) -> R) -> R {
        self.point.reach();
        self.state.read(look)
    }

    pub(super) fn load(&self) -> Arc<State<T>> {
        self.point.reach();
        self.state.load()
    }

    /// Installs `next` if the state is still `current`, and says whether it did.
    pub(super) fn replace(&self, current: &Arc<State<T>>, next: State<T>) -> bool {
        self.state.replace(current, next)
    }

    /// Lets `change` edit the current state and installs the result, trying again on a newer
    /// state if another change came first. An error installs nothing.
    pub(super) fn try_transition<R, E>(
        &self,
        change: impl FnMut(&mut State<T>) -> Result<R, E>,
    ) -> Result<R, E> {
        self.state.try_edit(&self.point, change)
    }

    pub(super) fn transition(&self, mut change: impl FnMut(&mut State<T>)) {
        let Ok(()) = self.try_transition(|state| {
            change(state);
            Ok::<_, Infallible>(())
        });
    }
}
