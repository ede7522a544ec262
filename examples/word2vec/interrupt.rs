//! Turns Ctrl-C and SIGTERM into a request to stop, which training reads between rounds.

use std::ffi::c_int;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

pub type Signal = c_int;

/// Starts catching the signals, and returns a function that tells which one has come, if any.
///
/// A second Ctrl-C ends the process at once. A second SIGTERM does not: `timeout` sends two.
pub fn listen() -> io::Result<impl Fn() -> Option<Signal>> {
    // Actions run in the order given, so the first Ctrl-C arms the exit for the second.
    let pressed = Arc::new(AtomicBool::new(false));
    flag::register_conditional_default(SIGINT, Arc::clone(&pressed))?;
    flag::register(SIGINT, pressed)?;

    let caught = Arc::new(AtomicUsize::new(0));
    for signal in [SIGINT, SIGTERM] {
        flag::register_usize(signal, Arc::clone(&caught), signal as usize)?;
    }
    // ORDERING: Relaxed, since the number is the whole message.
    Ok(move || Some(caught.load(Ordering::Relaxed) as Signal).filter(|&signal| signal != 0))
}
