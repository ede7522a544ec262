//! What went wrong, before it is known which file to name.

use std::io;
use std::path::Path;

use crate::error::Error;

pub(crate) type Fallible<T> = Result<T, Fault>;

#[derive(Debug)]
pub(crate) enum Fault {
    Io(io::Error),
    /// A cause, in words that follow "cannot load FILE: ".
    Refused(String),
    /// What the allocator refused, in words that come before " of FILE".
    Memory(String),
    Limit {
        option: &'static str,
        needed: u64,
        limit: u64,
    },
    /// An error that goes to the caller as it is.
    Complete(Error),
}

/// Returns a [`Fault::Refused`] with a formatted cause.
macro_rules! refuse {
    ($($cause:tt)*) => {
        return Err($crate::checkpoint::fault::Fault::Refused(format!($($cause)*)))
    };
}
pub(crate) use refuse;

impl Fault {
    pub(crate) fn check_limit(option: &'static str, needed: u64, limit: u64) -> Fallible<()> {
        if needed <= limit {
            return Ok(());
        }
        Err(Self::Limit {
            option,
            needed,
            limit,
        })
    }

    /// Says which tensor a cause is about.
    pub(crate) fn in_tensor(self, name: &str) -> Self {
        match self {
            Self::Refused(cause) => Self::Refused(format!("tensor `{name}`: {cause}")),
            Self::Memory(what) => Self::Memory(format!("{what} of tensor `{name}`")),
            other => other,
        }
    }

    /// Says which file of a load a cause is about, since it may be a shard.
    pub(crate) fn in_file(self, path: &Path) -> Self {
        Self::Complete(self.loading(path))
    }

    pub(crate) fn loading(self, path: &Path) -> Error {
        self.into_error("load", path)
    }

    pub(crate) fn saving(self, path: &Path) -> Error {
        self.into_error("save", path)
    }

    fn into_error(self, action: &'static str, path: &Path) -> Error {
        let path = path.to_owned();
        match self {
            Self::Io(cause) if cause.kind() == io::ErrorKind::StaleNetworkFileHandle => {
                let advice =
                    "another machine replaced or removed a file that was in use; try again";
                let cause = io::Error::new(cause.kind(), format!("{advice} ({cause})"));
                Error::Io {
                    action,
                    path,
                    cause,
                }
            }
            Self::Io(cause) => Error::Io {
                action,
                path,
                cause,
            },
            Self::Refused(reason) => Error::Checkpoint {
                action,
                path,
                reason,
            },
            Self::Limit {
                option,
                needed,
                limit,
            } => Error::CheckpointLimit {
                path,
                option,
                needed,
                limit,
            },
            Self::Memory(what) => Error::out_of_memory(&format!("{what} of `{}`", path.display())),
            Self::Complete(error) => error,
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Complete(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_handle_is_explained_and_keeps_its_kind() {
        let stale = io::ErrorKind::StaleNetworkFileHandle;
        let error = Fault::Io(stale.into()).loading(Path::new("m"));
        assert!(error.to_string().contains("another machine replaced"));
        assert!(matches!(error, Error::Io { cause, .. } if cause.kind() == stale));
    }
}
