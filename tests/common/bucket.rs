//! Makes each folder whose path has `/bucket` in it keep the rules of a mounted bucket, for all of this program.
//!
//! It takes the place of some of the C library's functions, and has the stricter rule of mountpoint-s3 and gcsfuse:
//!
//! - A file is written once, from front to back, and not after a sync.
//! - It appears when it is closed, unless another has taken its name meanwhile.
//! - There are no renames, locks or permissions, and a folder cannot be synced.
//! - Each thread is a mount, which remembers what it learnt of a name, even that it is missing, until it lists the folder.

#![allow(unsafe_code, dead_code)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_long, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use libc::{AT_FDCWD, syscall};

/// How many calls this has refused, and how many times it has listed a folder.
pub static REFUSALS: AtomicUsize = AtomicUsize::new(0);
pub static LISTINGS: AtomicUsize = AtomicUsize::new(0);
/// Whether a file that is closed replaces one that has taken its name, as with mountpoint-s3.
pub static LAST_CLOSE_WINS: AtomicBool = AtomicBool::new(false);

/// For each descriptor that is being written, the file's name and whether it has been synced.
static UPLOADS: Mutex<BTreeMap<c_int, (CString, bool)>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// What this mount remembers of each name.
    static KNOWN: RefCell<BTreeMap<CString, Option<libc::statx>>> = const { RefCell::new(BTreeMap::new()) };
    /// Runs once, just before this thread closes a file whose name has this text.
    #[allow(clippy::type_complexity)]
    pub static BEFORE_CLOSING: RefCell<Option<(&'static str, Box<dyn FnOnce()>)>> = const { RefCell::new(None) };
}

/// # Safety
///
/// `path` is null or a C string that outlives the result.
unsafe fn in_bucket<'a>(path: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?;
    path.to_bytes()
        .windows(7)
        .any(|part| part == b"/bucket")
        .then_some(path)
}

fn as_path(path: &CStr) -> &Path {
    std::ffi::OsStr::from_bytes(path.to_bytes()).as_ref()
}

fn fail(code: c_int) -> c_int {
    // SAFETY: the pointer is to this thread's `errno`.
    unsafe { *libc::__errno_location() = code };
    -1
}

fn refuse(code: c_int) -> c_int {
    REFUSALS.fetch_add(1, SeqCst);
    fail(code)
}

fn forget(path: &CStr) {
    KNOWN.with_borrow_mut(|known| known.remove(path));
}

/// Whether the descriptor has been synced, if it is being written.
fn upload(file: c_int) -> Option<bool> {
    UPLOADS
        .lock()
        .unwrap()
        .get(&file)
        .map(|&(_, is_synced)| is_synced)
}

/// Defines functions of the C library. Each body has the right to do what that function's caller allows.
macro_rules! replace {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller's arguments go to the system call that they were meant for, and any others are
            // descriptors and C strings of our own.
            unsafe { $body }
        }
    )*};
}

replace! {
    fn open64(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
        let open = |path: *const c_char, flags: c_int| syscall(libc::SYS_openat, AT_FDCWD, path, flags, mode) as c_int;
        let Some(name) = in_bucket(path).filter(|_| flags & libc::O_ACCMODE != libc::O_RDONLY) else {
            return open(path, flags);
        };
        if libc::access(path, libc::F_OK) == 0 {
            return if flags & libc::O_EXCL != 0 { fail(libc::EEXIST) } else { refuse(libc::EPERM) };
        } else if flags & libc::O_APPEND != 0 {
            return refuse(libc::EINVAL);
        }
        let folder = CString::new(as_path(name).parent().unwrap().as_os_str().as_bytes()).unwrap();
        let file = open(folder.as_ptr(), libc::O_TMPFILE | libc::O_WRONLY | libc::O_CLOEXEC);
        UPLOADS.lock().unwrap().extend((file >= 0).then(|| (file, (name.into(), false))));
        file
    }

    fn write(file: c_int, bytes: *const c_void, len: usize) -> isize {
        match upload(file) {
            Some(true) => refuse(libc::EBADF) as isize,
            _ => syscall(libc::SYS_write, file, bytes, len) as isize,
        }
    }

    fn lseek64(file: c_int, offset: c_long, whence: c_int) -> c_long {
        match upload(file) {
            Some(_) => refuse(libc::EINVAL).into(),
            None => syscall(libc::SYS_lseek, file, offset, whence),
        }
    }

    fn fsync(file: c_int) -> c_int {
        UPLOADS.lock().unwrap().entry(file).and_modify(|(_, is_synced)| *is_synced = true);
        let target = std::fs::read_link(format!("/proc/self/fd/{file}")).unwrap_or_default();
        match target.to_string_lossy().contains("/bucket") {
            true if upload(file).is_none() => fail(libc::EINVAL),
            true => 0,
            false => syscall(libc::SYS_fsync, file) as c_int,
        }
    }

    fn fdatasync(file: c_int) -> c_int {
        fsync(file)
    }

    fn close(file: c_int) -> c_int {
        let Some((name, _)) = ({ UPLOADS.lock().unwrap().remove(&file) }) else {
            return syscall(libc::SYS_close, file) as c_int;
        };
        let hook = BEFORE_CLOSING.with_borrow_mut(|hook| hook.take_if(|(text, _)| name.to_string_lossy().contains(*text)));
        hook.into_iter().for_each(|(_, hook)| hook());
        forget(&name);
        if LAST_CLOSE_WINS.load(SeqCst) {
            unlink(name.as_ptr());
        }
        let unnamed = CString::new(format!("/proc/self/fd/{file}")).unwrap();
        let linked = libc::linkat(AT_FDCWD, unnamed.as_ptr(), AT_FDCWD, name.as_ptr(), libc::AT_SYMLINK_FOLLOW);
        let code = *libc::__errno_location();
        syscall(libc::SYS_close, file);
        if linked == 0 { 0 } else { fail(if code == libc::EEXIST { libc::ESTALE } else { code }) }
    }

    fn rename(from: *const c_char, to: *const c_char) -> c_int {
        match in_bucket(from) {
            Some(_) => refuse(libc::ENOSYS),
            None => libc::renameat(AT_FDCWD, from, AT_FDCWD, to),
        }
    }

    fn unlink(path: *const c_char) -> c_int {
        in_bucket(path).into_iter().for_each(forget);
        libc::unlinkat(AT_FDCWD, path, 0)
    }

    fn mkdir(path: *const c_char, mode: c_uint) -> c_int {
        in_bucket(path).into_iter().for_each(forget);
        libc::mkdirat(AT_FDCWD, path, mode)
    }

    fn fchmod(file: c_int, mode: c_uint) -> c_int {
        if upload(file).is_some() { fail(libc::EPERM) } else { syscall(libc::SYS_fchmod, file, mode) as c_int }
    }

    fn flock(file: c_int, operation: c_int) -> c_int {
        if upload(file).is_some() { refuse(libc::ENOLCK) } else { syscall(libc::SYS_flock, file, operation) as c_int }
    }

    fn statx(folder: c_int, path: *const c_char, flags: c_int, mask: c_uint, out: *mut libc::statx) -> c_int {
        let ask = || syscall(libc::SYS_statx, folder, path, flags, mask, out) as c_int;
        let Some(name) = in_bucket(path) else { return ask() };
        match KNOWN.with_borrow_mut(|known| *known.entry(name.into()).or_insert_with(|| (ask() == 0).then(|| *out))) {
            Some(known) => {
                *out = known;
                0
            }
            None => fail(libc::ENOENT),
        }
    }

    fn opendir(path: *const c_char) -> *mut libc::DIR {
        if let Some(folder) = in_bucket(path) {
            LISTINGS.fetch_add(1, SeqCst);
            // A listing shows which names there are, but not that a file has been replaced.
            KNOWN.with_borrow_mut(|known| {
                known.retain(|name, known| {
                    as_path(name).parent() != Some(as_path(folder)) || known.is_some() == (libc::access(name.as_ptr(), libc::F_OK) == 0)
                });
            });
        }
        let folder = libc::openat(AT_FDCWD, path, libc::O_RDONLY | libc::O_DIRECTORY | libc::O_CLOEXEC);
        if folder < 0 { std::ptr::null_mut() } else { libc::fdopendir(folder) }
    }
}
