//! How `Interrupt` ends a process. The test runs itself again as the process that gets the signals.

#![cfg(target_os = "linux")]

use std::env;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level::raise;
use tensorhold::checkpoint::Interrupt;

const SIGNALS: &str = "TENSORHOLD_TEST_SIGNALS";
const TEST: &str = "a_process_ends_by_its_signal_or_as_process_1_with_128_more";

/// Runs a command as process 1 of a new namespace, as a container does.
const AS_PROCESS_1: [&str; 5] = ["unshare", "--user", "--map-root-user", "--pid", "--fork"];

fn get_signals(signals: &str) -> ! {
    let interrupt = Interrupt::listen().unwrap();
    for signal in signals.split(' ') {
        raise(signal.parse().unwrap()).unwrap();
    }
    Interrupt::exit(interrupt.caught().unwrap())
}

fn status_after(launcher: &[&str], signals: &[i32]) -> ExitStatus {
    let signals = Vec::from_iter(signals.iter().map(i32::to_string)).join(" ");
    let mut command = Command::new("env");
    command.args(launcher).arg(env::current_exe().unwrap());
    command.args(["--exact", TEST]).env(SIGNALS, signals);
    command.output().unwrap().status
}

#[test]
fn a_process_ends_by_its_signal_or_as_process_1_with_128_more() {
    if let Ok(signals) = env::var(SIGNALS) {
        get_signals(&signals);
    }
    let probe = Command::new("env").args(AS_PROCESS_1).arg("true").output();
    let has_namespaces = probe.unwrap().status.success();
    if !has_namespaces {
        eprintln!("`unshare` is missing or not allowed here, so process 1 is not tested");
    }
    for (signals, last) in [
        (&[SIGINT][..], SIGINT),
        (&[SIGTERM, SIGTERM], SIGTERM),
        // The second Ctrl-C ends it before the third signal comes.
        (&[SIGINT, SIGINT, SIGTERM], SIGINT),
    ] {
        assert_eq!(status_after(&[], signals).signal(), Some(last));
        if has_namespaces {
            assert_eq!(
                status_after(&AS_PROCESS_1, signals).code(),
                Some(128 + last)
            );
        }
    }
}
