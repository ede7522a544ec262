//! Checkpoints against a full disk, a counted heap, few file descriptors and locks that exclude
//! nobody. All are properties of the whole process, so these tests have a binary of their own and
//! take turns.

#![allow(unsafe_code)]

#[path = "common/mod.rs"]
mod common;
#[cfg(target_os = "linux")]
#[path = "checkpoint/local_locks.rs"]
mod local_locks;
#[cfg(target_os = "linux")]
#[path = "store_folder/run.rs"]
mod run;
#[cfg(target_os = "linux")]
#[path = "store_folder/resources.rs"]
mod store_resources;
#[path = "checkpoint/support.rs"]
mod support;

use std::sync::Mutex;

use peak_alloc::PeakAlloc;
use support::{Folder, entry, npy, one, safetensors_file};
use tensorhold::Result;
use tensorhold::checkpoint::{self, Options};
use tensorhold::ndarray::{Array1, Array2};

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

#[test]
fn a_header_of_many_axes_or_keys_is_refused_within_its_own_size() {
    let _turn = TURN.lock();
    let folder = Folder::new();
    let axes = "1,".repeat(MB);
    let keys = String::from_iter((0..200_000).map(|key| format!(r#""{key}":"","#)));
    let array = format!("{{'descr': '|u1', 'fortran_order': False, 'shape': ({axes})}}");
    let files = [
        (
            support::zip_file(&[("w.npy", &support::npy_file(2, &array, &[0]))]),
            "npy header has",
        ),
        (
            safetensors_file(&entry("U8", &format!("[{axes}1]"), "[0,1]"), &[0]),
            "max_axes",
        ),
        (
            safetensors_file(&format!(r#"{{"__metadata__":{{{keys}"":""}}}}"#), &[]),
            "max_metadata_keys",
        ),
        (
            safetensors_file(&format!(r#"{{{keys}"":""}}"#), &[]),
            "max_tensors",
        ),
        (
            format!(r#"{{"weight_map":{{{keys}"":""}}}}"#).into(),
            "max_tensors",
        ),
        (
            format!(r#"{{"weight_map":{{}},"metadata":{{{keys}"":""}}}}"#).into(),
            "max_metadata_keys",
        ),
    ];
    let options = Options::new()
        .max_tensors(100_000)
        .max_metadata_keys(100_000);
    for (bytes, cause) in files {
        let path = folder.write("m", &bytes);
        let (said, peak) = measured(|| common::message(options.open(path)));
        assert!(
            said.contains(cause) && peak < bytes.len() + MB / 2,
            "{said}: {peak}"
        );
    }
}

#[cfg(unix)]
#[test]
fn a_model_may_have_more_shards_than_the_process_may_open() -> Result<()> {
    let _turn = TURN.lock();
    let (folder, options) = (Folder::new(), Options::new().shard_bytes(1));
    let model = |step: i64| {
        (0..80)
            .map(|name| (name.to_string(), common::scalar(name + step)))
            .collect()
    };
    with_limit(libc::RLIMIT_NOFILE as _, 64, || {
        options.save(&model(0), folder.join(support::INDEX))?;
        let opened = checkpoint::open(folder.path())?;
        support::assert_same(&opened.load()?, &model(0));

        options.save(&model(1), folder.join(support::INDEX))?;
        assert!(common::message(opened.get("7")).ends_with("open it again"));
        support::assert_same(&checkpoint::load(folder.path())?, &model(1));
        Ok(())
    })
}

/// Runs `work` while the system refuses to make any file longer than `bytes`.
#[cfg(unix)]
fn with_room_for<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    with_limit(libc::RLIMIT_FSIZE as _, bytes, work)
}

#[cfg(unix)]
fn with_limit<T>(resource: usize, most: usize, work: impl FnOnce() -> T) -> T {
    let mut usual = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the pointer is to a live value, and ignoring a signal installs no handler.
    unsafe {
        assert_eq!(libc::getrlimit(resource as _, &mut usual), 0);
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
    let limit = |rlim_cur| {
        // SAFETY: the pointer is to a live value.
        let status = unsafe { libc::setrlimit(resource as _, &libc::rlimit { rlim_cur, ..usual }) };
        assert_eq!(status, 0);
    };
    // The limit also binds the test harness's own output, if that goes to a file.
    let _quiet = std::io::stdout().lock();
    limit(most as _);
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
                Err(tensorhold::Error::Io { cause, .. }) => {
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
