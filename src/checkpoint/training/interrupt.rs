//! Turns Ctrl-C and SIGTERM into a request to stop.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

/// Turns Ctrl-C and SIGTERM into a request that a trainer reads between steps, so that it can save first.
///
/// A second Ctrl-C ends the process at once. A second SIGTERM does not: `timeout` sends two.
///
/// ```
/// use tensorhold::checkpoint::Interrupt;
///
/// let interrupt = Interrupt::listen()?;
/// for _step in 0..100 {
///     if let Some(signal) = interrupt.caught() {
///         // Save here.
///         Interrupt::exit(signal);
///     }
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Interrupt(Arc<AtomicUsize>);

impl Interrupt {
    /// Catches both signals for the rest of the process, even once this is dropped. So it is for a
    /// program's `main`, and not for a library.
    ///
    /// # Errors
    ///
    /// If the system refuses a handler.
    pub fn listen() -> io::Result<Self> {
        // Actions run in the order given, so the first Ctrl-C arms the exit for the second.
        let pressed = Arc::new(AtomicBool::new(false));
        if is_process_1() {
            flag::register_conditional_shutdown(SIGINT, status_of(SIGINT), Arc::clone(&pressed))?;
        } else {
            flag::register_conditional_default(SIGINT, Arc::clone(&pressed))?;
        }
        flag::register(SIGINT, pressed)?;

        let caught = Arc::new(AtomicUsize::new(0));
        for signal in [SIGINT, SIGTERM] {
            flag::register_usize(signal, Arc::clone(&caught), signal as usize)?;
        }
        Ok(Self(caught))
    }

    /// The number of the last signal that has come, if any has.
    pub fn caught(&self) -> Option<i32> {
        // ORDERING: Relaxed, since the number is the whole message.
        Some(self.0.load(Ordering::Relaxed) as i32).filter(|&signal| signal != 0)
    }

    /// Ends the process as `signal` would have, which tells a calling script to stop too. No destructor runs.
    ///
    /// Where the signal cannot end it, as in a container's process 1, it exits with 128 plus the signal. A shell
    /// reports the same number either way.
    pub fn exit(signal: i32) -> ! {
        if !is_process_1() {
            // It returns only for a signal that does not end a process.
            let _ = low_level::emulate_default_handler(signal);
        }
        low_level::exit(status_of(signal))
    }
}

/// The kernel drops every signal that process 1 sends to itself and does not handle, even that of `abort`.
fn is_process_1() -> bool {
    std::process::id() == 1
}

/// The status that a shell reports for a process that `signal` ended. It is never that of success.
fn status_of(signal: i32) -> i32 {
    128 + (signal & 127)
}
