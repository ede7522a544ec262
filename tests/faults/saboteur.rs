//! Counts the callbacks and the values that a container is given, and spoils one callback.

use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, MutexGuard};

use tensorhold::{Device, Error, Result, Tensor};

use crate::common::number;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Callback {
    /// Returns a `Result`.
    Fallible,
    Infallible,
    Destructor,
}

pub enum Fault {
    Panic,
    /// Returns an error, if the callback can.
    Fail,
    Run(Box<dyn FnOnce() + Send>),
}

#[derive(Default)]
struct State {
    /// A fault, and how many callbacks pass before it.
    armed: Option<(usize, Fault)>,
    struck: Option<Callback>,
    /// How often each token has been dropped.
    drops: Vec<usize>,
}

/// Clones share their state.
#[derive(Clone, Default)]
pub struct Saboteur(Arc<Mutex<State>>);

impl Saboteur {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn arm(&self, callbacks_before: usize, fault: Fault) {
        self.state().armed = Some((callbacks_before, fault));
    }

    /// Returns the kind of callback that was spoiled, if the count was reached.
    pub fn disarm(&self) -> Option<Callback> {
        let mut state = self.state();
        state.armed = None;
        state.struck.take()
    }

    fn strike(&self, callback: Callback) -> Result<()> {
        let mut state = self.state();
        let Some((_, fault)) = state.armed.take_if(|(before, _)| *before == 0) else {
            state.armed.iter_mut().for_each(|(before, _)| *before -= 1);
            return Ok(());
        };
        state.struck = Some(callback);
        drop(state);
        match fault {
            Fault::Panic => resume_unwind(Box::new("sabotage")),
            Fault::Fail => return Err(Error::other("sabotage")),
            Fault::Run(call) => call(),
        }
        Ok(())
    }

    /// Marks a callback that can return an error.
    pub fn fallible(&self) -> Result<()> {
        self.strike(Callback::Fallible)
    }

    pub fn infallible(&self) {
        let _ = self.strike(Callback::Infallible);
    }

    pub fn token(&self) -> Token {
        let mut state = self.state();
        state.drops.push(0);
        Token {
            saboteur: self.clone(),
            serial: state.drops.len() - 1,
        }
    }

    pub fn device(&self) -> Counting {
        Counting(self.token())
    }

    /// How many tokens exist. Checks that none was dropped twice.
    #[track_caller]
    pub fn alive(&self) -> usize {
        let drops = self.state().drops.clone();
        assert!(
            drops.iter().all(|&drops| drops <= 1),
            "dropped twice: {drops:?}"
        );
        drops.iter().filter(|&&drops| drops == 0).count()
    }
}

/// A counted value whose destructor is a callback.
pub struct Token {
    saboteur: Saboteur,
    serial: usize,
}

impl Token {
    /// In a closure, this captures the whole token.
    pub fn saboteur(&self) -> &Saboteur {
        &self.saboteur
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        self.saboteur.state().drops[self.serial] += 1;
        let _ = self.saboteur.strike(Callback::Destructor);
    }
}

/// A device that is a token, and whose replica of a scalar is its number and a token.
pub struct Counting(Token);

impl Device for Counting {
    type Replica = (i64, Token);

    fn upload(&self, tensor: &Tensor) -> Result<Self::Replica> {
        self.0.saboteur.fallible()?;
        Ok((number(tensor), self.0.saboteur.token()))
    }
}
