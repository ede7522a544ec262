//! Checkpoints against a full disk and a counted heap. Both are properties of the whole process,
//! so these tests have a binary of their own and take turns.

#![allow(unsafe_code)]

#[path = "checkpoint/support.rs"]
mod support;

use std::sync::Mutex;

use peak_alloc::PeakAlloc;
use support::{Folder, entry, npy, one, safetensors_file};
use tensorhold::checkpoint::{self, Options};
use tensorhold::ndarray::{Array1, Array2};
use tensorhold::{Error, Result};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;
static TURN: Mutex<()> = Mutex::new(());

const MB: usize = 1_000_000;

/// The result of `work`, and the most that it added to the heap.
fn measured<T>(work: impl FnOnce() -> T) -> (T, usize) {
    HEAP.reset_peak_usage();
    let before = HEAP.current_usage();
    (work(), HEAP.peak_usage().saturating_sub(before))
}

#[test]
fn neither_a_save_nor_a_load_makes_a_second_copy() -> Result<()> {
    let _turn = TURN.lock();
    let folder = Folder::new();
    let transposed = one("w", Array2::<u64>::zeros((2000, 2000)).reversed_axes());
    for name in ["m.safetensors", "m.index.json", "m.npz", "m.npy"] {
        let (saved, peak) = measured(|| checkpoint::save(&transposed, folder.join(name)));
        assert!(saved.is_ok() && peak < 8 * MB, "{name}: {peak}");
        let (loaded, peak) = measured(|| checkpoint::load(folder.join(name)));
        assert!(loaded?.len() == 1 && peak < 33 * MB, "{name}: {peak}");
    }
    Ok(())
}

#[test]
fn a_refusal_comes_before_the_allocation() -> Result<()> {
    let _turn = TURN.lock();
    let folder = Folder::new();
    let zeros = one("w", Array1::<u8>::zeros(8 * MB));
    Options::new()
        .compress(true)
        .save(&zeros, folder.join("zeros.npz"))?;
    let files = [
        folder.join("zeros.npz"),
        folder.write(
            "a",
            safetensors_file(&entry("U8", "[900000000]", "[0,900000000]"), &[]),
        ),
        folder.write("b", npy("'|u1'", "(900000000,)", &[])),
        folder.write("c", b"\x93NUMPY\x02\0\xff\xff\xff\xff{"),
        folder.write("d", [&90_000_000_u64.to_le_bytes()[..], b"{"].concat()),
    ];
    for file in files {
        let (loaded, peak) = measured(|| Options::new().max_bytes(MB as u64).load(&file));
        assert!(loaded.is_err() && peak < 2 * MB, "{file:?}: {peak}");
    }
    Ok(())
}

/// Runs `work` while the system refuses to make any file longer than `bytes`.
#[cfg(unix)]
fn with_room_for<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    let mut usual = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the pointer is to a live value, and ignoring a signal installs no handler.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_FSIZE, &mut usual), 0);
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
    let limit = |rlim_cur| {
        // SAFETY: the pointer is to a live value.
        let status =
            unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur, ..usual }) };
        assert_eq!(status, 0);
    };
    // The limit also binds the test harness's own output, if that goes to a file.
    let _quiet = std::io::stdout().lock();
    limit(bytes as _);
    let result = work();
    limit(usual.rlim_cur);
    result
}

#[cfg(unix)]
#[test]
fn a_disk_that_fills_at_any_byte_leaves_the_old_checkpoint_and_no_litter() -> Result<()> {
    let _turn = TURN.lock();
    let single = ("m.npy", Options::new());
    for (name, options) in support::kinds().into_iter().chain([single]) {
        let model = |step| match name {
            "m.npy" => one("m", support::model(step).get("a").unwrap().clone()),
            _ => support::model(step),
        };
        let (folder, new) = (Folder::new(), model(2));
        options.save(&model(1), folder.join(name))?;
        let before = folder.contents();
        for room in 0.. {
            match with_room_for(room, || options.save(&new, folder.join(name))) {
                Err(Error::Io { cause, .. }) => {
                    assert_eq!(cause.kind(), std::io::ErrorKind::FileTooLarge)
                }
                finished => {
                    finished?;
                    assert_eq!(folder.contents().values().map(Vec::len).max(), Some(room));
                    break;
                }
            }
            assert_eq!(folder.contents(), before, "{name} with room for {room}");
        }
        support::assert_same(&checkpoint::load(folder.join(name))?, &new);
    }
    Ok(())
}
