//! The example, run as a user runs it. All but the last test download MiniLM, or find it cached.

use std::process::Command;

use crate::assert_refused;

/// What the program printed: its output if it succeeded, and otherwise its errors.
fn hot_swap(arguments: &[&str]) -> Result<String, String> {
    let mut program = Command::new(env!("CARGO_BIN_EXE_hot_swap"));
    let output = program.args(arguments).output().unwrap();
    if output.status.success() {
        Ok(String::from_utf8(output.stdout).unwrap())
    } else {
        Err(String::from_utf8(output.stderr).unwrap())
    }
}

#[test]
fn one_thread_and_one_swap_are_enough_to_see_both_sets_of_weights() {
    let report = hot_swap(&["--threads=1", "--swaps=1"]).unwrap();
    for line in [
        "104 tensors survive",
        "only the 12 tensors",
        "none is a mixture",
    ] {
        assert!(report.contains(line), "{report}");
    }
}

#[test]
fn replacing_tensors_one_by_one_is_caught() {
    assert_refused(hot_swap(&["--one-by-one"]), &["a mixture"]);
}

#[test]
fn a_folder_without_a_model_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().to_str().unwrap();
    assert_refused(hot_swap(&[folder]), &[folder, "config.json"]);
}
